"""How `StreamTrainer` has a model keep a row's documents apart, and checks that it does.

The check runs a batch with two documents in each row, and then the same batch with the first documents
of its last two rows swapped. Both batches have the same shape and the same tokens, and the last document
has the same tokens ahead of it. So a model that keeps documents apart does the same arithmetic for that
document both times, even if it routes tokens to experts, and no tolerance for its dtype is needed.

Weights that start at zero hide a leak until they have moved, so the check comes again as training goes on.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from shardfeed.clients._training.losses import (
    IGNORED,
    TARGET_KEYS,
    logits_in,
    loss_in,
    probing,
)
from shardfeed.clients._training.tracing import outputs_within, same_randomness
from shardfeed.clients.batch import Batch
from shardfeed.clients.documents import cu_seqlens
from shardfeed.protocol.errors import UsageError

_FIRSTS = [1, 2, 3], [7, 8, 9]
"""Each is repeated to fill its row."""
_SECOND, _LAST = [4, 6, 4, 6, 5], [4, 5, 6, 5, 4]
"""They differ, or else a loss over all rows would be the same for both batches under any model."""
_REPEATS = 3
"""Some GPU kernels add in an order that changes from call to call. Repeats show how much that does."""
_NOISE_MARGIN = 2
_MOST_NOISE = 0.05
"""As a share of the largest result. More than this is no rounding, and could hide a leak."""
_ROUNDING = 8 * torch.finfo(torch.float32).eps
_STEPS_GROWTH = 4
_MIXES = (
    "The {} has documents=True, and {} lets documents see each other: changing one changed the next "
    "one's logits. {} Or leave documents=True out."
)
_FOR_TRAINING = (
    "Use a model that masks attention by position_ids, as Llama does, and have a compute_loss of "
    "your own pass all its inputs on."
)
_FOR_EVALUATION = (
    "An evaluation calls the model without compute_loss, so build the mask from position_ids inside "
    "the model's forward, as Llama does."
)


class Packing:
    def __init__(self, model: Any, takes: Callable[[str], bool]) -> None:
        self._config, self._takes = getattr(model, "config", None), takes
        self._name = type(model).__name__
        self.steps = 0
        """How many optimizer steps the model has taken here at a learning rate that is not 0."""
        self._due = {False: 0, True: 0}
        """The `steps` of the next check: of the model alone, and under a subclass's loss."""

    def keywords(self, position_ids: torch.Tensor) -> dict[str, Any]:
        """transformers goes by `position_ids` only with no `attention_mask` and no cache."""
        if not self._takes("position_ids"):
            raise UsageError(
                "The stream has documents=True, and the model's forward takes no position_ids, so it "
                "cannot keep documents apart. Add that parameter, or leave documents=True out."
            )
        keywords: dict[str, Any] = {"position_ids": position_ids}
        if self._takes("use_cache"):
            keywords["use_cache"] = False
        if "flash" in str(getattr(self._config, "_attn_implementation", "")):
            bounds = torch.from_numpy(cu_seqlens(keywords))
            longest, bounds = int(bounds.diff().max()), bounds.to(position_ids.device)
            keywords |= {"cu_seq_lens_q": bounds, "cu_seq_lens_k": bounds}
            keywords |= {"max_length_q": longest, "max_length_k": longest}
        return keywords

    def check_for_training(
        self, model: Any, inputs: Batch, own_loss: Callable[..., Any] | None
    ) -> None:
        """Many models take `position_ids`, and still let one document see the last.

        `own_loss` is a subclass's `compute_loss`, which may give the model the mask that it lacks, or
        withhold its `position_ids`. If there is one, the model is checked as that calls it.
        """
        if self._mixes_if_due(model, inputs, own_loss):
            raise UsageError(_MIXES.format("stream", self._name, _FOR_TRAINING))

    def check_for_evaluation(self, model: Any, inputs: Batch) -> None:
        if self._mixes_if_due(model, inputs, None):
            raise UsageError(_MIXES.format("evaluation stream", self._name, _FOR_EVALUATION))

    def _mixes_if_due(self, model: Any, inputs: Batch, own_loss: Callable[..., Any] | None) -> bool:
        if "position_ids" not in inputs or self.steps < self._due[bool(own_loss)]:
            return False
        if inputs["position_ids"].shape[1] == 1:  # a row has no room for two documents
            return False
        probes = [self._probe(firsts, inputs) for firsts in (_FIRSTS, _FIRSTS[::-1])]
        results = None
        with probing(model):
            if own_loss:
                results = _Results.of(model, functools.partial(outputs_within, own_loss), probes)
            if results is None or (results.is_noisy and not results.differ):
                results = _Results.of(model, self._forward, probes)
        assert results is not None
        if results.largest and not results.differ:
            self._due[bool(own_loss)] = max(1, _STEPS_GROWTH * self.steps)
        return results.differ

    def _probe(self, firsts: tuple[list[int], ...], inputs: Batch) -> Batch:
        """A batch like `inputs`, with two rows or more, whose only targets are in its last document."""
        like = inputs["position_ids"]
        rows, length = max(2, len(like)), like.shape[1]
        tail = _tail_of(length)
        heads = [(one * length)[: length - tail] for one in [*[_FIRSTS[0]] * (rows - 2), *firsts]]
        ids = like.new_tensor([head + _SECOND[:tail] for head in heads])
        ids[-1, -tail:] = like.new_tensor(_LAST[:tail])
        positions = like.new_tensor([[*range(length - tail), *range(tail)]] * rows)
        labels, scored = torch.full_like(ids, IGNORED), length - tail + 1
        labels[-1, scored:] = ids[-1, scored:]
        targets = {"labels": labels, "shift_labels": labels.roll(-1, 1)}
        return inputs.holding({"input_ids": ids, **targets, **self.keywords(positions)})

    def _forward(self, model: Any, probe: Batch) -> list[Any]:
        """A model that keeps its logits to itself is known by its loss."""
        inputs = {name: value for name, value in probe.items() if name not in TARGET_KEYS}
        try:
            if logits_in(outputs := model(**inputs)) is not None:
                return [outputs]
        except (TypeError, AttributeError):  # it needs targets
            pass
        return [model(**inputs, **{name: probe[name] for name in TARGET_KEYS if self._takes(name)})]


class _Results:
    """What the last document got in the repeats of each probe."""

    def __init__(self, before: torch.Tensor, after: torch.Tensor) -> None:
        self.largest = max(float(runs.abs().max()) for runs in (before, after))
        noise = max(float((runs - runs[0]).abs().max()) for runs in (before, after))
        change = float((before - after).abs().amax(1).min())
        self.is_noisy = noise > _MOST_NOISE * self.largest
        self.differ = change > _NOISE_MARGIN * noise + _ROUNDING * self.largest
        """Whether they differ between the probes, and not only between repeats."""

    @classmethod
    def of(
        cls, model: Any, forward: Callable[[Any, Batch], list[Any]], probes: list[Batch]
    ) -> "_Results | None":
        """None if `forward` gives no outputs, or not as many each time."""
        runs, tail = [], _tail_of(probes[0]["input_ids"].shape[1])
        for probe in probes:
            for _ in range(_REPEATS):
                with same_randomness(model):
                    parts = [_of_last_document(one, tail) for one in forward(model, _copy(probe))]
                if not parts:
                    return None
                runs.append(torch.cat(parts))
        return cls(*torch.stack(runs).chunk(2)) if len(set(map(len, runs))) == 1 else None


def _tail_of(length: int) -> int:
    """How long the second document is in a row of that length."""
    return min(len(_LAST), length - 1)


def _copy(probe: Batch) -> Batch:
    """A subclass's loss may change its inputs in place."""
    return probe.holding(
        {name: one.clone() if torch.is_tensor(one) else one for name, one in probe.items()}
    )


def _of_last_document(outputs: Any, tail: int) -> torch.Tensor:
    logits = logits_in(outputs)
    result = loss_in(outputs) if logits is None else logits[-1, -tail:]
    if result is None:
        raise UsageError(
            "The stream has documents=True, and the model gives neither logits nor a loss, so "
            "StreamTrainer cannot check that it keeps documents apart. In its forward, write: "
            'return {"logits": logits}'
        )
    return torch.nan_to_num(result.flatten().float(), 0, 0, 0).cpu()

"""How `StreamTrainer` has a model keep a row's documents apart, and checks that it does.

A model **leaks** if a document's results depend on the document before it. Many models take
`position_ids` and still leak. The check runs two probes: a batch with two documents in each row, and then
the same batch with the first documents of its last two rows swapped. Both have the same shape and the
same tokens, and the last document has the same tokens ahead of it. So a model that keeps documents apart
does the same arithmetic for that document both times, even if it routes tokens to experts, and no
tolerance for its dtype is needed.

Weights that start at zero hide a leak until they have moved, so the check comes again as training goes on.
"""

import functools
import random
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import numpy as np
import torch

from shardfeed.clients._training.losses import (
    IGNORED,
    TARGET_KEYS,
    count_targets,
    find_logits,
    find_loss,
    probing,
)
from shardfeed.clients.batch import Batch
from shardfeed.clients.documents import cu_seqlens
from shardfeed.protocol.errors import UsageError

_FIRSTS = [1, 2, 3], [7, 8, 9]
"""The tokens of the two first documents that are swapped. Each list is repeated to fill its row."""
_SECOND, _LAST = [4, 6, 4, 6, 5], [4, 5, 6, 5, 4]
"""The second document of the other rows, and that of the last row. If these were equal, a loss over all
rows would be the same for both probes under any model."""
_REPEATS = 3
"""How often each probe is run. Some GPU kernels add in an order that changes from call to call, and the
repeats measure that noise."""
_NOISE_MARGIN = 2
_MOST_NOISE = 0.05
"""The most noise that passes for rounding, as a share of the largest result. More could hide a leak."""
_ROUNDING = 8 * torch.finfo(torch.float32).eps
_STEPS_GROWTH = 4
"""The factor between the steps at which the check is repeated: after 1, 4, 16, 64 and so on."""
_LEAK_MESSAGE = (
    "The {} has documents=True or pack=True, and {} lets documents see each other: changing one changed "
    "the next one's logits. {} Or leave that setting out."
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
    """Gives one model its keywords for packed rows, and checks from time to time that it does not leak."""

    def __init__(self, model: Any, takes: Callable[[str], bool]) -> None:
        self._config, self._takes = getattr(model, "config", None), takes
        self._name = type(model).__name__
        self.steps = 0
        """How many optimizer steps the model has taken here at a learning rate that is not 0."""
        self._due = {False: 0, True: 0}
        """The value of `steps` at the next check, keyed by whether it goes through a subclass's loss."""

    def keywords(self, position_ids: torch.Tensor) -> dict[str, Any]:
        """Return the keywords that tell the model where documents begin.

        transformers masks by `position_ids` only if there is no `attention_mask` and no cache.
        """
        if not self._takes("position_ids"):
            raise UsageError(
                "The stream has documents=True or pack=True, and the model's forward takes no "
                "position_ids, so it cannot keep documents apart. Add that parameter, or leave that "
                "setting out."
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
        """Raise if a check is due, and finds that the model leaks in training.

        `own_loss` is a subclass's `compute_loss`, which may give the model the mask that it lacks, or
        withhold its `position_ids`. If there is one, the model is checked as that calls it.
        """
        if self._finds_leak_if_due(model, inputs, own_loss):
            raise UsageError(_LEAK_MESSAGE.format("stream", self._name, _FOR_TRAINING))

    def check_for_evaluation(self, model: Any, inputs: Batch) -> None:
        """Raise if a check is due, and finds that the model leaks when it is called directly."""
        if self._finds_leak_if_due(model, inputs, None):
            raise UsageError(_LEAK_MESSAGE.format("evaluation stream", self._name, _FOR_EVALUATION))

    def _finds_leak_if_due(
        self, model: Any, inputs: Batch, own_loss: Callable[..., Any] | None
    ) -> bool:
        """Run the probes if a check is due, and return whether they found a leak.

        Results that are all zero prove nothing, so the check then stays due.
        """
        if "position_ids" not in inputs or self.steps < self._due[bool(own_loss)]:
            return False
        if inputs["position_ids"].shape[1] == 1:  # a row has no room for two documents
            return False
        probes = [self._probe(firsts, inputs) for firsts in (_FIRSTS, _FIRSTS[::-1])]
        results = None
        with probing(model):
            if own_loss:
                results = _ProbeResults.of(
                    model, functools.partial(_outputs_within, own_loss), probes
                )
            if results is None or (results.is_noisy and not results.differ):
                results = _ProbeResults.of(model, self._forward, probes)
        assert results is not None
        if results.largest and not results.differ:
            self._due[bool(own_loss)] = max(1, _STEPS_GROWTH * self.steps)
        return results.differ

    def _probe(self, firsts: tuple[list[int], ...], inputs: Batch) -> Batch:
        """Return a batch like `inputs`, with two rows or more, and targets only in its last document."""
        like = inputs["position_ids"]
        rows, length = max(2, len(like)), like.shape[1]
        tail = _second_document_length(length)
        heads = [(one * length)[: length - tail] for one in [*[_FIRSTS[0]] * (rows - 2), *firsts]]
        ids = like.new_tensor([head + _SECOND[:tail] for head in heads])
        ids[-1, -tail:] = like.new_tensor(_LAST[:tail])
        positions = like.new_tensor([[*range(length - tail), *range(tail)]] * rows)
        labels, scored = torch.full_like(ids, IGNORED), length - tail + 1
        labels[-1, scored:] = ids[-1, scored:]
        targets = {"labels": labels, "shift_labels": labels.roll(-1, 1)}
        return inputs.holding({"input_ids": ids, **targets, **self.keywords(positions)})

    def _forward(self, model: Any, probe: Batch) -> list[Any]:
        """Run the model on a probe. One that gives no logits is run again with targets, for its loss."""
        inputs = {name: value for name, value in probe.items() if name not in TARGET_KEYS}
        try:
            if find_logits(outputs := model(**inputs)) is not None:
                return [outputs]
        except (TypeError, AttributeError):  # the model needs targets
            pass
        return [model(**inputs, **{name: probe[name] for name in TARGET_KEYS if self._takes(name)})]


class _ProbeResults:
    """The last document's results under the two probes, compared. Each tensor has a row for each repeat."""

    def __init__(self, before: torch.Tensor, after: torch.Tensor) -> None:
        self.largest = max(float(runs.abs().max()) for runs in (before, after))
        noise = max(float((runs - runs[0]).abs().max()) for runs in (before, after))
        change = float((before - after).abs().amax(1).min())
        self.is_noisy = noise > _MOST_NOISE * self.largest
        self.differ = change > _NOISE_MARGIN * noise + _ROUNDING * self.largest
        """Whether the results differ between the two probes by more than between repeats of one."""

    @classmethod
    def of(
        cls, model: Any, forward: Callable[[Any, Batch], list[Any]], probes: list[Batch]
    ) -> "_ProbeResults | None":
        """Run each probe repeatedly. Return None if `forward` gives no outputs, or a varying number."""
        runs, tail = [], _second_document_length(probes[0]["input_ids"].shape[1])
        for probe in probes:
            for _ in range(_REPEATS):
                with _same_randomness(model):
                    parts = [
                        _last_document_result(one, tail) for one in forward(model, _copy(probe))
                    ]
                if not parts:
                    return None
                runs.append(torch.cat(parts))
        return cls(*torch.stack(runs).chunk(2)) if len(set(map(len, runs))) == 1 else None


def _second_document_length(length: int) -> int:
    """Return the length of the second document in a probe's row of `length` tokens."""
    return min(len(_LAST), length - 1)


def _copy(probe: Batch) -> Batch:
    """Return a deep copy of a probe's tensors, since a subclass's loss may change its inputs in place."""
    return probe.holding(
        {name: one.clone() if torch.is_tensor(one) else one for name, one in probe.items()}
    )


def _last_document_result(outputs: Any, tail: int) -> torch.Tensor:
    """Return the last document's logits, or the loss if there are none, as one flat tensor."""
    logits = find_logits(outputs)
    result = find_loss(outputs) if logits is None else logits[-1, -tail:]
    if result is None:
        raise UsageError(
            "The stream has documents=True or pack=True, and the model gives neither logits nor a loss, "
            "so StreamTrainer cannot check that it keeps documents apart. In its forward, write: "
            'return {"logits": logits}'
        )
    return torch.nan_to_num(result.flatten().float(), 0, 0, 0).cpu()


@contextmanager
def _same_randomness(model: Any) -> Iterator[None]:
    """Restore the global random generators on exit.

    Every probe then gets the same random draws, and the training's own draws are not disturbed.
    """
    devices = {parameter.device for parameter in model.parameters()}
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.enter_context(torch.random.fork_rng([]))
        for device in devices:
            if hasattr(getattr(torch, device.type, None), "get_rng_state"):
                stack.enter_context(torch.random.fork_rng([device], device_type=device.type))
        yield


def _outputs_within(compute_loss: Callable[..., Any], model: Any, probe: Batch) -> list[Any]:
    """Call a subclass's `compute_loss` on a probe, and return what the model computed within it.

    That is the model's first output. If only parts of the model were called, it is their outputs, and
    failing that the loss. Outputs from before an error count, since `compute_loss` may need the gradients
    that a probe lacks.
    """
    items = count_targets(probe["shift_labels"])

    def losses() -> list[Any]:
        with suppress(Exception):  # a real fault shows in the step itself
            return [compute_loss(model, probe.holding(probe), num_items_in_batch=items)]
        return []

    outputs: list[Any] = []
    with model.register_forward_hook(lambda _model, _inputs, output: outputs.append(output)):
        losses()
    if outputs:
        return outputs[:1]
    # Hooks on the parts are the last resort, since they would make a compiled model compile again.
    with _outputs_of_parts(model, probe["input_ids"].shape) as states:
        loss = losses()
    return states or loss


@contextmanager
def _outputs_of_parts(model: Any, shape: torch.Size) -> Iterator[list[torch.Tensor]]:
    """Collect the logits or hidden states of each of the model's modules that no other one calls."""
    states: list[torch.Tensor] = []
    depth = 0

    def enter(*_: Any) -> None:
        nonlocal depth
        depth += 1

    def leave(_module: Any, _inputs: Any, output: Any) -> None:
        nonlocal depth
        depth -= 1
        items = list(output.values()) if isinstance(output, Mapping) else output
        for one in items if isinstance(items, tuple | list) else [items]:
            if not depth and torch.is_tensor(one) and one.shape[:-1] == shape:
                states.append(one)
                return

    with ExitStack() as stack:
        for module in model.modules():
            if not isinstance(module, torch.jit.ScriptModule):  # these take no hooks
                stack.enter_context(module.register_forward_pre_hook(enter))
                stack.enter_context(module.register_forward_hook(leave))
        yield states

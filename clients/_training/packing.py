"""How `StreamTrainer` has a model keep a row's documents apart, and checks that it does.

The check runs a batch of two rows with two documents each, and then the same batch with the rows' first
documents swapped. Both batches have the same shape and the same tokens, and the last document has the
same tokens ahead of it. So a model that keeps documents apart does the same arithmetic for that document
both times, even if it routes tokens to experts, and no tolerance for its dtype is needed.
"""

import functools
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import torch

from shardfeed.clients._training.losses import (
    IGNORED,
    TARGET_KEYS,
    count_of,
    logits_in,
    loss_in,
    probing,
)
from shardfeed.clients.batch import Batch
from shardfeed.clients.documents import cu_seqlens
from shardfeed.protocol.errors import UsageError

_FIRSTS, _SECOND = ([1, 2, 3], [7, 8, 9]), [4, 5, 6, 5, 4]
_REPEATS = 3
"""Some GPU kernels add in an order that changes from call to call. Repeats show how much that does."""
_NOISE_MARGIN = 2
_ROUNDING = 8 * torch.finfo(torch.float32).eps

Forward = Callable[[Batch], Any]


class Packing:
    def __init__(self, model: Any, takes: Callable[[str], bool]) -> None:
        self._config, self._takes = getattr(model, "config", None), takes
        self._name = type(model).__name__
        self._checked: set[bool] = set()
        """Holds True once the model has passed under a subclass's loss, and False once it has alone."""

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

    def check_once(
        self, model: Any, inputs: Mapping[str, Any], own_loss: Callable[..., Any] | None = None
    ) -> None:
        """Many models take `position_ids`, and still let one document see the last.

        `own_loss` is a subclass's `compute_loss`, which may give the model the mask that it lacks, or
        withhold its `position_ids`. If there is one, the model is checked as that calls it.
        """
        if "position_ids" not in inputs or bool(own_loss) in self._checked:
            return
        probes = [
            self._probe(firsts, inputs["position_ids"]) for firsts in (_FIRSTS, _FIRSTS[::-1])
        ]
        mixes = None
        with probing(model):
            if own_loss:
                with suppress(Exception):  # it may need gradients, or rows of its own length
                    mixes = _mixes(functools.partial(_outputs_within, own_loss, model), probes)
            if mixes is None:
                mixes = _mixes(functools.partial(self._forward, model), probes)
        if mixes:
            raise UsageError(
                f"The stream has documents=True, and {self._name} lets documents see each other: "
                "changing one changed the next one's logits. Use a model that masks attention by "
                "position_ids, as Llama does, and have a compute_loss of your own pass all its inputs "
                "on. Or leave documents=True out."
            )
        self._checked.add(bool(own_loss))

    def _probe(self, firsts: tuple[list[int], ...], like: torch.Tensor) -> Batch:
        """A batch whose only targets are within its last document."""
        ids = like.new_tensor([first + _SECOND for first in firsts])
        positions = like.new_tensor([[*range(len(one)), *range(len(_SECOND))] for one in firsts])
        labels, scored = torch.full_like(ids, IGNORED), len(_SECOND) - 1
        labels[-1, -scored:] = ids[-1, -scored:]
        shifted = labels.roll(-1, 1)
        return Batch(input_ids=ids, labels=labels, shift_labels=shifted, **self.keywords(positions))

    def _forward(self, model: Any, probe: Batch) -> Any:
        """A model that keeps its logits to itself is known by its loss."""
        inputs = {name: value for name, value in probe.items() if name not in TARGET_KEYS}
        try:
            if logits_in(outputs := model(**inputs)) is not None:
                return outputs
        except (TypeError, AttributeError):  # it needs targets
            pass
        return model(**inputs, **{name: probe[name] for name in TARGET_KEYS if self._takes(name)})


def _outputs_within(compute_loss: Callable[..., Any], model: Any, probe: Batch) -> Any:
    """What the model first returns to `compute_loss`, or the loss if it is not called as a whole."""
    outputs = []
    with model.register_forward_hook(lambda _model, _inputs, output: outputs.append(output)):
        loss = compute_loss(model, probe, num_items_in_batch=count_of(probe["shift_labels"]))
    return outputs[0] if outputs else loss


def _mixes(forward: Forward, probes: list[Batch]) -> bool:
    """Whether the last document's results differ between the probes, and not only between repeats."""
    before, after = (
        torch.stack([_of_last_document(forward(Batch(probe))) for _ in range(_REPEATS)])
        for probe in probes
    )
    noise = max((runs - runs[0]).abs().max() for runs in (before, after))
    change = (before - after).abs().flatten(1).amax(1).min()
    return bool(change > _NOISE_MARGIN * noise + _ROUNDING * before.abs().max())


def _of_last_document(outputs: Any) -> torch.Tensor:
    logits = logits_in(outputs)
    result = loss_in(outputs) if logits is None else logits[-1, -len(_SECOND) :]
    if result is None:
        raise UsageError(
            "The stream has documents=True, and the model gives neither logits nor a loss, so "
            "StreamTrainer cannot check that it keeps documents apart. In its forward, write: "
            'return {"logits": logits}'
        )
    return torch.nan_to_num(result.flatten().float(), 0, 0, 0)

"""How `StreamTrainer` gives a batch to a model, and gets a loss for the right targets.

Models differ in what they do with `labels`: most shift them by one, and some do not. Those that take
`shift_labels` leave no doubt, and keep their own additions to the loss. The rest are scored here.
"""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.nn.functional import cross_entropy

from shardfeed.clients.batch import Batch
from shardfeed.protocol.errors import UsageError

IGNORED = -100
_TARGET_KEYS = "labels", "shift_labels"


def causal_inputs(batch: Batch) -> dict[str, torch.Tensor]:
    """`labels` follow transformers' convention: they are the inputs, for the model to shift."""
    tokens = batch["tokens"]
    scored = tokens.clone()
    if "mask" in batch:
        scored[:, 1:].masked_fill_(~batch["mask"], IGNORED)
    return {
        "input_ids": tokens[:, :-1].contiguous(),
        "labels": scored[:, :-1].contiguous(),
        "shift_labels": scored[:, 1:].contiguous(),
        "weight": batch["weight"],
    }


class CausalLoss:
    def __init__(self, takes: Callable[[str], bool], smoothing: float) -> None:
        self._smoothing = smoothing
        self._is_the_models: bool | None = None
        """Whether the model's own loss is used. None until the first batch has shown it."""
        if smoothing or not all(map(takes, _TARGET_KEYS)):
            self._is_the_models = False

    def __call__(self, model: Any, inputs: Mapping[str, Any]) -> tuple[torch.Tensor, Any]:
        """The mean over the targets, and the model's outputs."""
        if self._is_the_models is None:
            # With every label ignored, a model that passes over `shift_labels` gives 0 or NaN.
            outputs = model(**{**inputs, "labels": torch.full_like(inputs["labels"], IGNORED)})
            loss = _loss_in(outputs)
            self._is_the_models = loss is not None and bool((loss.abs() > 0).all())
        else:
            outputs = model(**(inputs if self._is_the_models else _without_targets(inputs)))
        if self._is_the_models:
            return _loss_in(outputs), outputs
        return _losses(logits_in(outputs), inputs["shift_labels"], self._smoothing).mean(), outputs


def target_losses(model: Any, inputs: Mapping[str, Any]) -> tuple[torch.Tensor, torch.Tensor]:
    """The plain cross-entropy of each target, which is 0 where it is ignored; and the logits."""
    logits = logits_in(model(**_without_targets(inputs)))
    return _losses(logits, inputs["shift_labels"]), logits


def keywords_of(model: Any) -> Callable[[str], bool]:
    """Tells whether the model's `forward` takes a name. Ask before anything wraps the model."""
    parameters = inspect.signature(model.forward).parameters
    takes_all = any(one.kind == one.VAR_KEYWORD for one in parameters.values())
    return lambda name: takes_all or name in parameters


def _without_targets(inputs: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in inputs.items() if name not in _TARGET_KEYS}


def _losses(logits: torch.Tensor, targets: torch.Tensor, smoothing: float = 0) -> torch.Tensor:
    flat = logits.flatten(0, 1).float(), targets.to(logits.device).flatten()
    losses = cross_entropy(*flat, ignore_index=IGNORED, reduction="none", label_smoothing=smoothing)
    return losses.view_as(targets)


def _loss_in(outputs: Any) -> Any:
    if isinstance(outputs, Mapping):
        return outputs.get("loss")
    return next((one for one in _tensors_in(outputs) if one.dim() <= 1), None)


def logits_in(outputs: Any) -> torch.Tensor:
    found = [outputs.get("logits")] if isinstance(outputs, Mapping) else outputs
    for logits in _tensors_in(found):
        if logits.dim() == 3:
            return logits
    raise UsageError(
        "The model gives no logits, which StreamTrainer needs to score it. In its forward, write: "
        'return {"logits": logits}'
    )


def _tensors_in(outputs: Any) -> list[torch.Tensor]:
    items = outputs if isinstance(outputs, tuple | list) else [outputs]
    return [one for one in items if isinstance(one, torch.Tensor)]

"""How `StreamTrainer` gives a batch to a model, and gets a loss for the right targets.

Models differ in what they do with `labels`: most shift them by one, and some do not. Those that take
`shift_labels` leave no doubt, and keep their own additions to the loss. The rest are scored here.
Under prompt tuning a model puts learnt tokens before its input, whose logits have no target.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch.nn.functional import cross_entropy, pad

from shardfeed.clients.batch import Batch
from shardfeed.protocol.errors import UsageError

IGNORED = -100
TARGET_KEYS = "labels", "shift_labels"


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
        if smoothing or not all(map(takes, TARGET_KEYS)):
            self._is_the_models = False
        self._prompt_length: int | None = None if takes("shift_labels") else 0

    def align_targets(self, model: Any, inputs: dict[str, Any]) -> None:
        """A model with a learnt prompt pads `labels` to match it, and leaves `shift_labels` alone."""
        if self._prompt_length is None:
            self._prompt_length = _prompt_length(model, inputs)
        if self._prompt_length:
            padding = self._prompt_length, 0
            inputs["shift_labels"] = pad(inputs["shift_labels"], padding, value=IGNORED)

    def __call__(self, model: Any, inputs: Mapping[str, Any]) -> tuple[torch.Tensor, Any]:
        """The mean over the targets, and the model's outputs."""
        if self._is_the_models is None:
            # With every label ignored, a model that passes over `shift_labels` gives 0 or NaN.
            outputs = model(**{**inputs, "labels": torch.full_like(inputs["labels"], IGNORED)})
            loss = loss_in(outputs)
            self._is_the_models = loss is not None and bool((loss.abs() > 0).all())
        else:
            outputs = model(**(inputs if self._is_the_models else _without_targets(inputs)))
        if self._is_the_models:
            return loss_in(outputs), outputs
        targets = inputs["shift_labels"]
        losses = _losses(_logits_for(targets, outputs), targets, self._smoothing)
        return losses.sum() / count_of(targets).to(losses.device), outputs


def count_of(targets: torch.Tensor) -> torch.Tensor:
    return (targets != IGNORED).sum()


@contextmanager
def probing(model: Any) -> Iterator[None]:
    """A forward pass within this has no dropout, keeps no gradient, and leaves the model as it was."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for module, was_training in modes:
            module.training = was_training


def target_losses(model: Any, inputs: Mapping[str, Any]) -> tuple[torch.Tensor, torch.Tensor]:
    """The plain cross-entropy of each target, which is 0 where it is ignored; and the logits."""
    logits = _logits_for(inputs["shift_labels"], model(**_without_targets(inputs)))
    return _losses(logits, inputs["shift_labels"]), logits


def keywords_of(model: Any) -> Callable[[str], bool]:
    """Tells whether the model's `forward` takes a name. Ask before anything wraps the model."""
    parameters = inspect.signature(model.forward).parameters
    takes_all = any(one.kind == one.VAR_KEYWORD for one in parameters.values())
    return lambda name: takes_all or name in parameters


def _prompt_length(model: Any, inputs: Mapping[str, Any]) -> int:
    """How many more logits than inputs a row has."""
    ids = inputs["input_ids"][:1, :2]
    try:
        with probing(model):
            logits = logits_in(model(input_ids=ids))
    except Exception:  # the model needs more inputs; a real fault shows in the step itself
        return 0
    return 0 if logits is None else max(0, logits.shape[1] - ids.shape[1])


def _without_targets(inputs: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in inputs.items() if name not in TARGET_KEYS}


def _losses(logits: torch.Tensor, targets: torch.Tensor, smoothing: float = 0) -> torch.Tensor:
    flat = logits.flatten(0, 1).float(), targets.to(logits.device).flatten()
    losses = cross_entropy(*flat, ignore_index=IGNORED, reduction="none", label_smoothing=smoothing)
    return losses.view_as(targets)


def loss_in(outputs: Any) -> Any:
    if isinstance(outputs, Mapping):
        return outputs.get("loss")
    return next((one for one in _tensors_in(outputs) if one.dim() <= 1), None)


def logits_in(outputs: Any) -> torch.Tensor | None:
    found = [outputs.get("logits")] if isinstance(outputs, Mapping) else outputs
    return next((one for one in _tensors_in(found) if one.dim() == 3), None)


def _logits_for(targets: torch.Tensor, outputs: Any) -> torch.Tensor:
    """The logits of a row's last positions, one for each target."""
    logits = logits_in(outputs)
    if logits is None or logits.shape[1] < targets.shape[1]:
        raise UsageError(
            "The model does not give logits for each input, which StreamTrainer needs to score it. "
            'In its forward, write: return {"logits": logits}'
        )
    return logits[:, -targets.shape[1] :]


def _tensors_in(outputs: Any) -> list[torch.Tensor]:
    items = outputs if isinstance(outputs, tuple | list) else [outputs]
    return [one for one in items if isinstance(one, torch.Tensor)]

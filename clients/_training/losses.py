"""How `StreamTrainer` gives a batch to a model, and gets a loss for the right targets.

Models differ in what they do with `labels`: most shift them by one, and some do not. A model that takes
`shift_labels` leaves no doubt, so its own loss is used, with whatever it adds to that. For any other
model, the loss is computed here from the logits.

Under prompt tuning a model puts learnt tokens before its input, and their logits have no target.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch.nn.functional import cross_entropy, pad

from shardfeed.clients.batch import Batch
from shardfeed.clients.stream import Stream
from shardfeed.clients.torch import Loader
from shardfeed.protocol.errors import UsageError

IGNORED = -100
TARGET_KEYS = "labels", "shift_labels"


PackingKeywords = Callable[[torch.Tensor], dict[str, Any]]


class ValidationInputs(Batch):
    row_sources: list[str]
    """The name of each row's source. This is an attribute, since every key is passed to the model."""


class ModelLoader(Loader):
    """A loader that turns token batches into a causal model's keywords, and leaves other batches alone."""

    def __init__(self, device: torch.device, packing: PackingKeywords, stream: Stream) -> None:
        super().__init__(stream, device)
        self._packing = packing

    def convert(self, batch: Batch) -> Batch:
        tensors = super().convert(batch)
        if "tokens" not in tensors:
            return tensors
        inputs: dict[str, Any] = causal_inputs(tensors)
        if "position_ids" in tensors:
            inputs |= self._packing(tensors["position_ids"])
        if not self.stream.settings.is_validation:
            return tensors.holding(inputs)
        validation = ValidationInputs.of(inputs, batch.info, batch.position)
        validation.row_sources = [batch.info.sources[source] for source in batch["source"].tolist()]
        return validation


def causal_inputs(batch: Batch) -> dict[str, torch.Tensor]:
    """Return a token batch as a causal model's keywords, with masked targets set to `IGNORED`.

    `labels` follow transformers' convention: they are the inputs, for the model to shift.
    """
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


def give_a_target(inputs: Batch) -> None:
    """Unmask one target of a batch that has none, and whose weight is 0.

    A mean over no target is NaN, which no weight could take out of the other ranks' gradients again.
    """
    token = inputs["input_ids"][0, :2][-1]
    inputs["shift_labels"][0, 0] = inputs["labels"][0, 1:2] = token


class CausalLoss:
    """The training loss of one causal model. `takes` tells whether its `forward` accepts a keyword."""

    def __init__(self, takes: Callable[[str], bool], smoothing: float) -> None:
        self._smoothing = smoothing
        self._uses_model_loss: bool | None = None
        """Whether the model's own loss is used. This is None until the first batch has decided it."""
        if smoothing or not all(map(takes, TARGET_KEYS)):
            self._uses_model_loss = False
        self._prompt_length: int | None = None if takes("shift_labels") else 0

    def align_targets(self, model: Any, inputs: dict[str, Any]) -> None:
        """Pad `shift_labels` in place by the length of the model's learnt prompt, if it has one.

        Such a model pads `labels` by itself, but leaves `shift_labels` alone.
        """
        if self._prompt_length is None:
            self._prompt_length = _prompt_length(model, inputs)
        if self._prompt_length:
            padding = self._prompt_length, 0
            inputs["shift_labels"] = pad(inputs["shift_labels"], padding, value=IGNORED)

    def __call__(self, model: Any, inputs: Mapping[str, Any]) -> tuple[torch.Tensor, Any]:
        """Run the model, and return the mean loss over the targets, with the model's outputs."""
        if self._uses_model_loss is None:
            # With every label ignored, a model that does not use `shift_labels` gives 0 or NaN.
            outputs = model(**{**inputs, "labels": torch.full_like(inputs["labels"], IGNORED)})
            loss = find_loss(outputs)
            self._uses_model_loss = loss is not None and bool((loss.abs() > 0).all())
        else:
            outputs = model(**(inputs if self._uses_model_loss else _without_targets(inputs)))
        if self._uses_model_loss:
            return find_loss(outputs), outputs
        targets = inputs["shift_labels"]
        losses = _losses(_logits_for(targets, outputs), targets, self._smoothing)
        return losses.sum() / count_targets(targets).to(losses.device), outputs


def count_targets(targets: torch.Tensor) -> torch.Tensor:
    return (targets != IGNORED).sum()


@contextmanager
def probing(model: Any) -> Iterator[None]:
    """Turn dropout and gradients off, and afterwards put each module back in the mode that it was in."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for module, was_training in modes:
            module.training = was_training


def target_losses(model: Any, inputs: Mapping[str, Any]) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the plain cross-entropy of each target, which is 0 for an ignored one, and the logits."""
    logits = _logits_for(inputs["shift_labels"], model(**_without_targets(inputs)))
    return _losses(logits, inputs["shift_labels"]), logits


def keyword_checker(model: Any) -> Callable[[str], bool]:
    """Return a function that tells whether the model's `forward` accepts a keyword.

    Call this before anything wraps the model, since a wrapper hides the signature.
    """
    parameters = inspect.signature(model.forward).parameters
    takes_all = any(one.kind == one.VAR_KEYWORD for one in parameters.values())
    return lambda name: takes_all or name in parameters


def _prompt_length(model: Any, inputs: Mapping[str, Any]) -> int:
    """Return the length of the model's learnt prompt: how many more logits than inputs a row has."""
    ids = inputs["input_ids"][:1, :2]
    try:
        with probing(model):
            logits = find_logits(model(input_ids=ids))
    except Exception:  # the model needs more inputs; a real fault shows in the step itself
        return 0
    return 0 if logits is None else max(0, logits.shape[1] - ids.shape[1])


def _without_targets(inputs: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in inputs.items() if name not in TARGET_KEYS}


def _losses(logits: torch.Tensor, targets: torch.Tensor, smoothing: float = 0) -> torch.Tensor:
    flat = logits.flatten(0, 1).float(), targets.to(logits.device).flatten()
    losses = cross_entropy(*flat, ignore_index=IGNORED, reduction="none", label_smoothing=smoothing)
    return losses.view_as(targets)


def find_loss(outputs: Any) -> Any:
    if isinstance(outputs, Mapping):
        return outputs.get("loss")
    return next((one for one in _tensors_in(outputs) if one.dim() <= 1), None)


def find_logits(outputs: Any) -> torch.Tensor | None:
    found = [outputs.get("logits")] if isinstance(outputs, Mapping) else outputs
    return next((one for one in _tensors_in(found) if one.dim() == 3), None)


def _logits_for(targets: torch.Tensor, outputs: Any) -> torch.Tensor:
    """Return the logits of each row's last positions, one for each target."""
    logits = find_logits(outputs)
    if logits is None or logits.shape[1] < targets.shape[1]:
        raise UsageError(
            "The model does not give logits for each input, which StreamTrainer needs to score it. "
            'In its forward, write: return {"logits": logits}'
        )
    return logits[:, -targets.shape[1] :]


def _tensors_in(outputs: Any) -> list[torch.Tensor]:
    items = outputs if isinstance(outputs, tuple | list) else [outputs]
    return [one for one in items if isinstance(one, torch.Tensor)]

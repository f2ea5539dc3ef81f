"""A stream's batches as the keywords of a transformers model."""

from collections.abc import Callable
from typing import Any

import torch

from shardfeed.clients._training.losses import causal_inputs
from shardfeed.clients.batch import Batch
from shardfeed.clients.stream import Stream
from shardfeed.clients.torch import Loader

PackingKeywords = Callable[[torch.Tensor], dict[str, Any]]


class ValidationInputs(Batch):
    row_sources: list[str]
    """An attribute, since every key goes to the model."""


class ModelLoader(Loader):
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
        if "mask" not in tensors:
            return tensors.holding(inputs)
        validation = ValidationInputs.of(inputs, batch.info, batch.position)
        validation.row_sources = [batch.info.sources[source] for source in batch["source"].tolist()]
        return validation

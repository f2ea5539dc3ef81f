"""Batches whose `info` outlasts Lightning's copies.

On its way to a step, a batch may be rebuilt as `type(batch)(items)` by the precision plugin, by the move
to the device, and by DDP on a GPU. No hook comes after the last of these. So each batch gets a class of
its own, which holds the `info`, and a module's own `transfer_batch_to_device` stays in force.
"""

from typing import Any

from shardfeed.clients.batch import Batch
from shardfeed.clients.torch import Loader


class _LastingBatch(Batch):
    def __reduce__(self) -> Any:
        return Batch.of, (dict(self), self.info)


def make_info_last(batch: Batch) -> None:
    batch.__class__ = type("Batch", (_LastingBatch,), {"info": batch.info})


class LastingInfoLoader(Loader):
    def convert(self, batch: Batch) -> Batch:
        tensors = super().convert(batch)
        make_info_last(tensors)
        return tensors

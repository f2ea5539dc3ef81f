"""Batches whose `info` outlasts Lightning's copies.

On its way to a step, a batch may be rebuilt as `type(batch)(items)` by the precision plugin, by the move
to the device, and by DDP on a GPU. No hook comes after the last of these. So the batch's class holds the
`info` for its copies to take, and a module's own `transfer_batch_to_device` stays in force. The classes
are used again, since `torch.compile` compiles a step anew for each class of batch that it meets.
"""

import itertools
from typing import Any, ClassVar

from shardfeed.clients.batch import Batch, BatchInfo
from shardfeed.clients.stream import Stream
from shardfeed.clients.torch import Loader


class _LastingBatch(Batch):
    info_of_copies: ClassVar[BatchInfo]

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self.info = self.info_of_copies

    def __reduce__(self) -> Any:
        return Batch.of, (dict(self), self.info)


class LastingInfo:
    """Lightning may copy any of the `at_once` batches that were last given to `keep`."""

    def __init__(self, at_once: int) -> None:
        classes: list[Any] = [type("Batch", (_LastingBatch,), {}) for _ in range(at_once)]
        self._classes = itertools.cycle(classes)

    def keep(self, batch: Batch) -> None:
        batch.__class__ = kind = next(self._classes)
        kind.info_of_copies = batch.info


class LastingInfoLoader(Loader):
    def __init__(self, lasting: LastingInfo, stream: Stream) -> None:
        super().__init__(stream)
        self._lasting = lasting

    def convert(self, batch: Batch) -> Batch:
        tensors = super().convert(batch)
        self._lasting.keep(tensors)
        return tensors

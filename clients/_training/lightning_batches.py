"""Batches whose `info` survives the copies that Lightning makes of them.

On its way to a step, a batch may be rebuilt as `type(batch)(items)` by the precision plugin, by the move
to the device, and by DDP on a GPU. That drops its attributes, and no hook comes after the last of these.
So the `info` is stored on the batch's class, where each copy finds it. This also leaves a module's own
`transfer_batch_to_device` in force. A few classes are used in turn, and not one for each batch, since
`torch.compile` compiles a step anew for each class of batch that it meets.
"""

import itertools
from typing import Any, ClassVar

from shardfeed.clients.batch import Batch, BatchInfo
from shardfeed.clients.stream import Stream
from shardfeed.clients.torch import Loader


class _BatchWithClassInfo(Batch):
    info_of_copies: ClassVar[BatchInfo]

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self.info = self.info_of_copies

    def __reduce__(self) -> Any:
        return Batch.of, (dict(self), self.info)


class InfoKeeper:
    """Keeps `info` available to copies of the last `at_once` batches that were passed to `keep`."""

    def __init__(self, at_once: int) -> None:
        classes: list[Any] = [type("Batch", (_BatchWithClassInfo,), {}) for _ in range(at_once)]
        self._classes = itertools.cycle(classes)

    def keep(self, batch: Batch) -> None:
        batch.__class__ = kind = next(self._classes)
        kind.info_of_copies = batch.info


class InfoKeepingLoader(Loader):
    def __init__(self, info_keeper: InfoKeeper, stream: Stream) -> None:
        super().__init__(stream)
        self._info_keeper = info_keeper

    def convert(self, batch: Batch) -> Batch:
        tensors = super().convert(batch)
        self._info_keeper.keep(tensors)
        return tensors

"""What a stream yields."""

from typing import Any, NamedTuple, Self

from shardfeed.protocol.streams.cursor import Cursor, StepTotals
from shardfeed.protocol.streams.settings import Settings


class BatchInfo(NamedTuple):
    epoch: int
    step: int
    """The step counts from 0 in each epoch, and is the same on every rank."""
    snapshot: str
    weight: float
    """Multiply this batch's mean loss by it, and the average over ranks is the step's true mean."""
    sources: tuple[str, ...] = ()
    """The names that the batch's `source` column indexes, if it has one."""


class BatchPosition(NamedTuple):
    """The stream that a batch came from, and its position there."""

    stream: object
    """A token that identifies the stream, without keeping the stream alive."""
    settings: Settings
    segment: Cursor
    """The cursor with which the batch's segment was opened."""
    before: Cursor
    after: Cursor
    weight: float
    """The weight as the stream gave it. Accumulating gradients changes the one in `info`."""
    totals: StepTotals | None = None

    @property
    def start(self) -> Cursor:
        """The cursor at which the batch begins. Unlike `before`, it always has its segment's snapshot."""
        return self.segment._replace(block=self.before.block, offset=self.before.offset)


class Batch(dict[str, Any]):
    """A dict of arrays that are the trainer's to keep and to change."""

    info: BatchInfo
    position: BatchPosition | None = None

    @classmethod
    def of(
        cls, arrays: dict[str, Any], info: BatchInfo, position: BatchPosition | None = None
    ) -> Self:
        batch = cls(arrays)
        batch.info, batch.position = info, position
        return batch

    def holding(self, arrays: dict[str, Any]) -> "Batch":
        """Return a batch with these arrays, such as tensors on a device, and this batch's attributes."""
        batch = Batch(arrays)
        vars(batch).update(vars(self))
        return batch

    def __getstate__(self) -> dict[str, Any]:
        """Leave the position out of a pickle, since its ledger may hold megabytes."""
        return {name: value for name, value in vars(self).items() if name != "position"}

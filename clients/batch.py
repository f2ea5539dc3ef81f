"""What a stream yields."""

from typing import Any, NamedTuple, Self

from shardfeed.protocol.cursor import Cursor
from shardfeed.protocol.settings import Settings


class BatchInfo(NamedTuple):
    epoch: int
    step: int
    """Counts from 0 in each epoch, and is the same on every rank."""
    snapshot: str
    weight: float
    """Multiply this batch's mean loss by it, and the average over ranks is the step's true mean."""
    sources: tuple[str, ...] = ()
    """The names that the batch's `source` column indexes, if it has one."""


class Place(NamedTuple):
    """Where in which stream a batch was taken."""

    stream: object
    """Stands for the stream, and keeps nothing of it alive."""
    settings: Settings
    segment: Cursor
    """As it was opened."""
    before: Cursor
    after: Cursor
    weight: float
    """As the stream gave it. Accumulating gradients changes the one in the batch's `info`."""


class Batch(dict[str, Any]):
    """A dict of arrays that are the trainer's to keep and to change."""

    info: BatchInfo
    place: Place | None = None

    @classmethod
    def of(cls, arrays: dict[str, Any], info: BatchInfo, place: Place | None = None) -> Self:
        batch = cls(arrays)
        batch.info, batch.place = info, place
        return batch

    def holding(self, arrays: dict[str, Any]) -> "Batch":
        """The same batch in another form."""
        batch = Batch(arrays)
        vars(batch).update(vars(self))
        return batch

    def __getstate__(self) -> dict[str, Any]:
        """A pickle leaves the place out, which may hold megabytes."""
        return {name: value for name, value in vars(self).items() if name != "place"}

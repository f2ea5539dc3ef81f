"""What a stream yields."""

from typing import Any, NamedTuple


class BatchInfo(NamedTuple):
    epoch: int
    step: int
    """Counts from 0 in each epoch, and is the same on every rank."""
    snapshot: str
    weight: float
    """Multiply this batch's mean loss by it, and the average over ranks is the step's true mean."""
    sources: tuple[str, ...] = ()
    """In a validation stream, the names that the batch's `source` column indexes."""


class Batch(dict[str, Any]):
    """A dict of arrays that are the trainer's to keep and to change."""

    info: BatchInfo

    @classmethod
    def of(cls, arrays: dict[str, Any], info: BatchInfo) -> "Batch":
        batch = cls(arrays)
        batch.info = info
        return batch

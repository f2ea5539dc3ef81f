"""How far a training job has come, for `shardfeed status`. There is no I/O here.

Whoever reads a segment works out an `Outlook` once, as the segment is opened. The trainer then only counts
rows, and can tell the job's progress at any step without a plan.
"""

import heapq
from typing import Annotated, NamedTuple

from shardfeed.protocol.checks import MAX_NAME_LENGTH
from shardfeed.protocol.records import amount, amounts

MOST_REPORTED_SOURCES = 64
MOST_COUNTED = 1 << 61
"""An outlook's counts stop here, so that they fit in a message however far a stream has skipped."""
Amount = Annotated[float, amount]
Amounts = Annotated[dict[str, float], amounts]


class JobProgress(NamedTuple):
    """The progress of all ranks together, through one stream."""

    served: int = 0
    """The tokens, or for a calibration stream the samples, of all epochs."""
    per_second: Amount = 0.0
    epoch_share: Amount = 0.0
    """The share of the epoch's rows that has been served, on today's data."""
    passes: Amounts | None = None
    """How often each of the most repeated sources has been read through. Only rank 0 reports these."""


class Outlook(NamedTuple):
    """The job's progress at a cursor, and how each row of the rest of that segment adds to it."""

    served: int
    served_per_row: int
    epoch_rows_served: int
    epoch_rows_left: int
    passes: Amounts
    passes_per_row: Amounts
    """A segment spreads its sources evenly, so each row adds about this much to each one's passes."""

    def after(self, rows: int, rows_per_second: float, *, with_passes: bool) -> JobProgress:
        """Return the progress once the job has been served this many more rows."""
        epoch_rows = self.epoch_rows_served + self.epoch_rows_left
        return JobProgress(
            self.served + rows * self.served_per_row,
            rows_per_second * self.served_per_row,
            min(1.0, (self.epoch_rows_served + rows) / (epoch_rows or 1)),
            self._passes_after(rows) if with_passes else None,
        )

    def _passes_after(self, rows: int) -> dict[str, float]:
        passes = {
            source[:MAX_NAME_LENGTH]: at_first + rows * self.passes_per_row.get(source, 0.0)
            for source, at_first in self.passes.items()
        }
        return {
            one: passes[one]
            for one in heapq.nlargest(MOST_REPORTED_SOURCES, passes, passes.__getitem__)
        }


def passes_of(counts: dict[str, tuple[int, int]], rows: int = 1) -> dict[str, float]:
    """Return, for each source, its first count in passes and divided by `rows`. The second is its size."""
    return {
        source: count / (size * rows) if size and rows else 0.0
        for source, (count, size) in counts.items()
    }

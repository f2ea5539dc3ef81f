"""A training job's position in its stream, and the step that moves it on.

A stream is a series of segments, each of which reads one snapshot: the epochs of a calibration
stream, the rounds of a token stream, or the single pass of a validation stream. A cursor with no
snapshot stands at the start of a segment. Nothing in a cursor depends on the rank.
"""

from collections.abc import Hashable, Sequence
from typing import Annotated, Any, NamedTuple

from numpy.typing import NDArray

from shardfeed.protocol.errors import ProtocolError
from shardfeed.protocol.records import read_record, required
from shardfeed.protocol.streams.paged_ledger import PagedLedger
from shardfeed.protocol.streams.settings import MAX_SNAPSHOT_LENGTH

Arrays = dict[str, NDArray[Any]]
NARROW_IDS = "|u1", "<u2", "<i2"
"""The types in which ids and positions may cross the wire. A trainer gets them as int32."""


def _snapshot_name(message: object, name: str) -> str:
    value = required(message, name, str)
    if not 0 < len(value) <= MAX_SNAPSHOT_LENGTH:
        raise ProtocolError("That is not the name of a snapshot.")
    return value


def _whole_ledger(message: object, name: str) -> PagedLedger:
    return PagedLedger.of(required(message, name, dict))


SnapshotName = Annotated[str, _snapshot_name]


class Cursor(NamedTuple):
    epoch: int = 0
    round: int = 0
    step: int = 0
    """The number of steps that were taken in this epoch."""
    snapshot: SnapshotName | None = None
    block: int = 0
    offset: int = 0
    """`block` and `offset` give the position within the segment, in units that each kind chooses."""
    ledger: Annotated[PagedLedger, _whole_ledger] | None = None
    """Whatever else the kind of stream must remember. A client only passes it back."""

    @classmethod
    def from_plain(cls, plain: dict[str, Any]) -> "Cursor":
        # A number that is missing must not be taken for 0, which would give other batches.
        return read_record(cls, plain, use_defaults=False)

    @property
    def segment_key(self) -> Hashable:
        """A cache key that is equal for all cursors within one segment."""
        return self.epoch, self.round, self.snapshot, self.ledger.key() if self.ledger else ()

    def next_epoch(self, ledger: PagedLedger | None = None) -> "Cursor":
        return Cursor(epoch=self.epoch + 1, ledger=ledger)


class StepTotals(NamedTuple):
    """What all ranks together have in one step."""

    rows: int
    """The rows, without those that only fill up the step."""
    targets: int
    """The targets that count."""


class Step(NamedTuple):
    """One rank's batch, and where the job stands after it."""

    arrays: Arrays
    """The batch. It is empty after a skip, and in a segment that is too short for a whole step."""
    weight: float
    block: int
    offset: int
    following: Cursor | None = None
    """The start of the next segment, if this is a segment's last step."""
    skipped: int = 0
    """The number of steps that were passed over, if there are no arrays."""
    warnings: Sequence[str] = ()
    totals: StepTotals | None = None
    """These are given with packed rows for training, where no other field tells them."""

    @property
    def steps(self) -> int:
        """The number of steps by which the job moves on."""
        return 1 if self.arrays else self.skipped

    @property
    def rows(self) -> int:
        return len(next(iter(self.arrays.values()), ()))

    @property
    def nbytes(self) -> int:
        return sum([array.nbytes for array in self.arrays.values()])

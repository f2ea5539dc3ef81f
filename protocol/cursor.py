"""A job's position in its stream, and the step that moves it on.

A stream is a series of segments, each of which reads one snapshot: the epochs of a calibration
stream, the rounds of a token stream, the single pass of a validation stream. A cursor with no
snapshot stands at the start of a segment. Nothing in a cursor depends on the rank.
"""

from typing import Any, NamedTuple

from shardfeed.protocol.messages import Arrays, Header, count, field, optional, texts


class Cursor(NamedTuple):
    epoch: int = 0
    round: int = 0
    step: int = 0
    """Steps taken in this epoch."""
    snapshot: str | None = None
    block: int = 0
    offset: int = 0
    """With `block`, the place within the segment. Each kind of stream counts in its own units."""
    ledger: dict[str, Any] | None = None
    """What else the kind must remember, as plain data. A client only passes it back."""

    @property
    def features(self) -> list[str]:
        """What a peer must know in order to read from this cursor, beyond format 1.

        A feature is anything added to the ledger that decides the batches. A peer that ignored it
        would give other batches with no sign, so the ledger names it.
        """
        return texts(self.ledger, "features") if self.ledger else []

    def next_epoch(self, ledger: dict[str, Any] | None = None) -> "Cursor":
        return Cursor(epoch=self.epoch + 1, ledger=ledger)

    def to_plain(self) -> dict[str, Any]:
        return self._asdict()

    @classmethod
    def from_plain(cls, plain: object) -> "Cursor":
        return cls(
            epoch=count(plain, "epoch"),
            round=count(plain, "round"),
            step=count(plain, "step"),
            snapshot=optional(plain, "snapshot", str),
            block=count(plain, "block"),
            offset=count(plain, "offset"),
            ledger=optional(plain, "ledger", dict),
        )


class Step(NamedTuple):
    """One rank's batch, and where the job stands after it."""

    arrays: Arrays
    """Empty only in the sole step of a segment that holds no whole batch."""
    weight: float
    block: int
    offset: int
    following: Cursor | None = None
    """In a segment's last step: the start of the next segment."""

    def to_header(self) -> Header:
        header: Header = {"weight": self.weight, "block": self.block, "offset": self.offset}
        if self.following:
            header["next"] = self.following.to_plain()
        return header

    @classmethod
    def from_message(cls, header: Header, arrays: Arrays) -> "Step":
        following = optional(header, "next", dict)
        return cls(
            arrays,
            field(header, "weight", float),
            count(header, "block"),
            count(header, "offset"),
            None if following is None else Cursor.from_plain(following),
        )

    @property
    def rows(self) -> int:
        return len(next(iter(self.arrays.values()), ()))

    @property
    def nbytes(self) -> int:
        return sum([array.nbytes for array in self.arrays.values()])

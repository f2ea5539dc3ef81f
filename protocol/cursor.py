"""A job's position in its stream, and the step that moves it on.

A stream is a series of segments, each of which reads one snapshot: the epochs of a calibration
stream, the rounds of a token stream, the single pass of a validation stream. A cursor with no
snapshot stands at the start of a segment. Nothing in a cursor depends on the rank.
"""

from collections.abc import Container, Hashable, Mapping, MutableMapping, Sequence
from typing import Any, NamedTuple

from shardfeed.protocol.messages import Arrays, Header, count, field, optional, texts
from shardfeed.protocol.pages import Page, PagedLedger


class Cursor(NamedTuple):
    epoch: int = 0
    round: int = 0
    step: int = 0
    """Steps taken in this epoch."""
    snapshot: str | None = None
    block: int = 0
    offset: int = 0
    """With `block`, the place within the segment. Each kind of stream counts in its own units."""
    ledger: PagedLedger | None = None
    """What else the kind must remember. A client only passes it back."""

    @property
    def pages(self) -> dict[str, Page]:
        return self.ledger.pages if self.ledger else {}

    @property
    def segment_key(self) -> Hashable:
        """Equal throughout a segment."""
        return self.epoch, self.round, self.snapshot, self.ledger.key() if self.ledger else ()

    def kept_in(self, pages: MutableMapping[str, Page]) -> "Cursor":
        return self._replace(ledger=self.ledger.kept_in(pages)) if self.ledger else self

    def next_epoch(self, ledger: PagedLedger | None = None) -> "Cursor":
        return Cursor(epoch=self.epoch + 1, ledger=ledger)

    def to_plain(self, left_out: Container[str] | None = None) -> dict[str, Any]:
        """With the whole ledger, or with its outline if the pages to leave out are given.

        An outline goes in a list, which tells it from a whole ledger.
        """
        ledger: object = self.ledger
        if self.ledger is not None:
            ledger = dict(self.ledger) if left_out is None else [self.ledger.outline(left_out)]
        return {**self._asdict(), "ledger": ledger}

    @classmethod
    def from_plain(cls, plain: dict[str, Any], known: Mapping[str, Page] | None = None) -> "Cursor":
        """`known` has the pages that an outline may leave out."""
        match plain.get("ledger"):
            case [outline] if known is not None:
                ledger: PagedLedger | None = PagedLedger.from_outline(outline, known)
            case _:
                whole = optional(plain, "ledger", dict)
                ledger = None if whole is None else PagedLedger.of(whole)
        return cls(
            epoch=count(plain, "epoch"),
            round=count(plain, "round"),
            step=count(plain, "step"),
            snapshot=optional(plain, "snapshot", str),
            block=count(plain, "block"),
            offset=count(plain, "offset"),
            ledger=ledger,
        )


class Step(NamedTuple):
    """One rank's batch, and where the job stands after it."""

    arrays: Arrays
    """Empty in the sole step of a segment that holds no whole batch, and in the answer to a skip."""
    weight: float
    block: int
    offset: int
    following: Cursor | None = None
    """In a segment's last step: the start of the next segment."""
    skipped: int = 0
    """How many steps were passed over, if it has no arrays."""
    warnings: Sequence[str] = ()

    def to_header(self, left_out: Container[str] | None = None) -> Header:
        header: Header = {"weight": self.weight, "block": self.block, "offset": self.offset}
        if self.skipped:
            header["skipped"] = self.skipped
        if self.warnings:
            header["warnings"] = self.warnings
        if self.following:
            header["next"] = self.following.to_plain(left_out)
        return header

    @classmethod
    def from_message(cls, header: Header, arrays: Arrays, known: Mapping[str, Page]) -> "Step":
        following = optional(header, "next", dict)
        return cls(
            arrays,
            field(header, "weight", float),
            count(header, "block"),
            count(header, "offset"),
            None if following is None else Cursor.from_plain(following, known),
            count(header, "skipped") if "skipped" in header else 0,
            texts(header, "warnings") if "warnings" in header else (),
        )

    @property
    def steps(self) -> int:
        """How many of the job's steps it stands for."""
        return 1 if self.arrays else self.skipped

    @property
    def rows(self) -> int:
        return len(next(iter(self.arrays.values()), ()))

    @property
    def nbytes(self) -> int:
        return sum([array.nbytes for array in self.arrays.values()])

"""The part of a token cursor that lists the epoch's shards and what was taken from each.

It changes once a round. `taken` counts windows from before the round; the cursor's `offset` says
how far the round has come. `carry` holds the windows that the previous round drew but that did
not fill a step. They come first in this one, which is how a step spans two rounds.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from shardfeed.protocol import messages
from shardfeed.protocol.errors import ProtocolError
from shardfeed.protocol.pages import PagedLedger
from shardfeed.protocol.streams.documents import Separator
from shardfeed.protocol.streams.shuffle import Ints
from shardfeed.protocol.streams.tokens.history import History
from shardfeed.protocol.streams.tokens.shard import Shard
from shardfeed.protocol.streams.tokens.table import ShardTable, column, columns_of, shards_in

MAX_SHARDS = 200_000
MAX_NAMES_BYTES = 48 << 20
"""Of a root's shards together. A ledger then has room for each to be renamed."""


@dataclass(frozen=True)
class MixtureRecord:
    """What a mixture adds to the ledger. See `Standing` for most of it."""

    given: Sequence[int]
    """For each shard, the rows that were dealt from it and that the ledger's history does not count."""
    retired: Sequence[int]
    """For each source, the rows from shards that left the ledger of a state of format 2."""
    repeats: Sequence[int]
    stage: int
    sharing: Sequence[bool]
    counts: Sequence[int]
    in_epoch: Sequence[int] = ()
    """For each shard, the windows that this epoch has drawn from it. Format 2 did not keep this."""

    def to_plain(self) -> dict[str, Any]:
        return {f"mix_{name}": value for name, value in vars(self).items()}

    @classmethod
    def read(cls, plain: PagedLedger) -> "MixtureRecord":
        repeats = messages.field(plain, "mix_repeats", list)
        record = cls(
            column(plain, "mix_given", int),
            column(plain, "mix_retired", int),
            repeats,
            messages.field(plain, "mix_stage", int),
            column(plain, "mix_sharing", bool),
            column(plain, "mix_counts", int),
            column(plain, "mix_in_epoch", int) if "mix_in_epoch" in plain else (),
        )
        lengths = set(map(len, (record.retired, repeats, record.sharing, record.counts)))
        if len(lengths) > 1 or set(map(type, repeats)) - {int}:
            raise ProtocolError("The ledger's record of its sources is impossible.")
        return record


@dataclass(frozen=True)
class Ledger:
    shards: Sequence[Shard] = ()
    taken: Sequence[int] = ()
    live: Sequence[bool] = ()
    """False for a shard that went missing or changed. It is remembered so that nothing repeats."""
    carry: Sequence[tuple[int, int]] = ()
    """Pairs of a shard's place in `shards` and a window of it."""
    first_names: Mapping[int, str] = field(default_factory=dict)
    """By place, the name under which a renamed shard joined the epoch, which decides its order."""
    earlier: Sequence[Shard] = ()
    """The shards of earlier epochs that have not joined this one, kept for their hold-outs."""
    rows: int | None = None
    """Dealt before this round, in the whole job. It is None in a first epoch, where `taken` implies
    it, and in a state of format 1. See `rows_before`."""
    separator: Separator | None = None
    """Of a stream with `documents`."""
    first_epoch: int | None = None
    """Once a mixture has read the shards: the epoch whose order each one's first pass has."""
    passes: Sequence[int] = ()
    """With `first_epoch`, each shard's pass, which `taken` counts within."""
    mixture: MixtureRecord | None = None
    history: History = field(default_factory=History)

    def for_next_epoch(self, rows: int | None = None) -> "Ledger":
        """With no shard joined. All of them are remembered, with the rows that they have given."""
        known = list(dict.fromkeys([*self.shards, *self.earlier]))
        history = self.history.plus(self.table.names, self.dealt().tolist())
        return Ledger(earlier=known, rows=rows, separator=self.separator, history=history)

    def carried(self) -> Ints:
        """How many windows of each shard are in the carry."""
        places = np.array([place for place, _ in self.carry], np.int64)
        return np.bincount(places, minlength=len(self.shards))

    def dealt(self) -> Ints:
        """For each shard, the rows that were dealt from it and that `history` does not count."""
        if self.mixture and len(self.mixture.given) == len(self.shards):
            return np.array(self.mixture.given, np.int64)
        return np.array(self.taken, np.int64) - self.carried()

    def rows_before(self, epoch: int, seq_len: int) -> int:
        """Where no count was kept, as in format 1, earlier epochs count at this one's size."""
        if self.rows is not None:
            return self.rows
        windows = sum(self.table.windows(seq_len).tolist())
        return max(0, epoch * windows + sum(self.taken) - len(self.carry))

    def __post_init__(self) -> None:
        object.__setattr__(self, "shards", self.table)

    @property
    def table(self) -> ShardTable:
        return ShardTable.of(self.shards)

    def paged(self) -> PagedLedger:
        plain: dict[str, Any] = {
            "taken": list(self.taken),
            "live": list(self.live),
            "carry_shard": [place for place, _ in self.carry],
            "carry_window": [window for _, window in self.carry],
        }
        if self.first_names:
            plain["renamed_shard"] = list(self.first_names)
            plain["renamed_from"] = list(self.first_names.values())
        if self.earlier:
            plain["earlier"] = columns_of(self.earlier)
        if self.rows is not None:
            plain["rows"] = self.rows
        if self.separator:
            plain["separator"] = self.separator._asdict()
        if self.first_epoch is not None:
            plain |= {"first_epoch": self.first_epoch, "passes": list(self.passes)}
        if self.mixture:
            plain |= self.mixture.to_plain()
        return self.table.columns() | self.history.paged | PagedLedger.of(plain)

    @classmethod
    def read(cls, plain: PagedLedger | None, seq_len: int) -> "Ledger":
        if not plain:
            return cls()
        shards = ShardTable.read(plain)
        taken, live = column(plain, "taken", int), column(plain, "live", bool)
        if not len(shards) == len(taken) == len(live):
            raise ProtocolError("The ledger's columns differ in length.")
        most = shards.windows(seq_len) * (2 if "mix_in_epoch" in plain else 1)  # see `mixture`
        for place in np.flatnonzero(np.array(taken, np.int64) > most).tolist():
            raise ProtocolError(
                f"The ledger's entry for {shards[place].name!r:.300} is impossible."
            )
        carry = _pairs(plain, "carry_shard", "carry_window", int)
        if any(at >= len(shards) or window >= shards[at].windows(seq_len) for at, window in carry):
            raise ProtocolError("The ledger carries a window that no shard has.")
        renamed = (
            _pairs(plain, "renamed_shard", "renamed_from", str) if "renamed_shard" in plain else []
        )
        earlier = messages.optional(plain, "earlier", dict)
        ledger = cls(
            shards,
            taken,
            live,
            carry,
            dict(renamed),
            shards_in(earlier) if earlier else (),
            messages.count(plain, "rows") if "rows" in plain else None,
            _separator(plain["separator"]) if "separator" in plain else None,
            mixture=MixtureRecord.read(plain) if "mix_stage" in plain else None,
            history=History(plain),
        )
        if "first_epoch" not in plain:
            return ledger
        if len(passes := column(plain, "passes", int)) != len(shards):
            raise ProtocolError("The ledger's columns differ in length.")
        return replace(ledger, first_epoch=messages.count(plain, "first_epoch"), passes=passes)


def _separator(plain: object) -> Separator:
    return Separator(messages.count(plain, "token"), messages.field(plain, "is_before", bool))


def _pairs(plain: PagedLedger, places: str, values: str, kind: type) -> list[tuple[int, Any]]:
    columns = column(plain, places, int), column(plain, values, kind)
    try:
        return list(zip(*columns, strict=True))
    except ValueError:
        raise ProtocolError("The ledger's columns differ in length.") from None

"""The part of a token cursor that lists the epoch's shards, and what was taken from each.

The ledger changes once a round. It describes the round's start, and the cursor's `offset` says how
far the round has come since.

A stored ledger may lack fields, because it is from an older release or because its stream has just
begun. `read_ledger` fills those in, so the rest of the code sees only one shape.
"""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Annotated, Any, NamedTuple

import numpy as np

from shardfeed.protocol.errors import ProtocolError
from shardfeed.protocol.records import count, optional, read_record, required
from shardfeed.protocol.streams.cursor import Cursor
from shardfeed.protocol.streams.documents import Separator
from shardfeed.protocol.streams.paged_ledger import PagedLedger
from shardfeed.protocol.streams.shuffle import Ints
from shardfeed.protocol.streams.tokens.quotas import NO_STAGE
from shardfeed.protocol.streams.tokens.settings import TokenSettings, sources_of
from shardfeed.protocol.streams.tokens.shard import Shard
from shardfeed.protocol.streams.tokens.shard_table import ShardTable, column, columns_of, shards_in
from shardfeed.protocol.streams.weights import apportion

MAX_SHARDS = 200_000
MAX_NAMES_BYTES = 48 << 20
"""The limit on all of a root's shard names together. It leaves a ledger room to rename each one."""
_HISTORY_NAMES, _HISTORY_ROWS = "history_name", "history_rows"
_HASHES = re.compile(r"(?:[0-9a-f]{16})*+")


def _signed_column(plain: Mapping[str, Any], name: str) -> list[int]:
    values = required(plain, name, list)
    if not all(type(value) is int and abs(value) < 1 << 62 for value in values):
        raise ProtocolError(f"The ledger's column '{name}' must hold only numbers that fit int64.")
    return values


_Counts = Annotated[Sequence[int], partial(column, kind=int)]


class MixtureRecord(NamedTuple):
    """What a mixture adds to the ledger. The fields' names are stored, after the prefix `mix_`."""

    given: _Counts
    """For each shard, the rows that the job was served from it and that `History` does not count."""
    retired: _Counts
    """For each source, the rows served from shards that have since gone. Only states of format 2
    count them here. Later ones use `History`."""
    # The next four fields are those of `SourceCounts`: repeats, stage, has_share and drawn.
    repeats: Annotated[Sequence[int], _signed_column]
    stage: Annotated[int, partial(required, kind=int)]
    sharing: Annotated[Sequence[bool], partial(column, kind=bool)]
    counts: _Counts
    in_epoch: _Counts = ()
    """For each shard, the windows that this epoch has drawn from it, in all passes together."""

    @classmethod
    def empty(cls, sources: int) -> "MixtureRecord":
        zeros = [0] * sources
        return cls((), zeros, zeros, NO_STAGE, [False] * sources, zeros)


class ContentRecord(NamedTuple):
    """How the entries leave out copies of held-out documents. The names are stored, after `content_`."""

    validation: str = ""
    """The validation version that the last round held out."""
    copies: str = ""
    """The hash of each held-out document that has a copy in some span, as 16 hex digits.

    A span's files can be made again from these and its shard, so a state needs nothing else in the store.
    """
    checked: str = ""
    """An id of the held-out documents that all entries were last found to leave out."""
    uncut: _Counts = ()
    """The entries that have yet to be cut into rows, because the stream has not read their sources."""
    pausing: _Counts = ()
    """The sources of a mixture that must be cut again when their current passes end."""


class History:
    """The rows that the job was served from each shard, beyond those that the ledger still counts.

    Shards are known here by name. A count is negative where the ledger's own count is too high. Only
    `progress` needs the history, so it is passed from round to round without being unpacked.
    """

    def __init__(self, ledger: PagedLedger | None = None) -> None:
        self.paged = PagedLedger({})
        if ledger and _HISTORY_NAMES in ledger and _HISTORY_ROWS in ledger:
            self.paged = ledger.only(_HISTORY_NAMES, _HISTORY_ROWS)

    def rows(self) -> Counter[str]:
        if not self.paged:
            return Counter()
        names = column(self.paged, _HISTORY_NAMES, str)
        return Counter(dict(_zipped(names, _signed_column(self.paged, _HISTORY_ROWS))))

    def plus(self, names: Iterable[str], rows: Iterable[int]) -> "History":
        added = [(name, more) for name, more in zip(names, rows, strict=True) if more]
        if not added:
            return self
        counts = self.rows()
        for name, more in added:
            counts[name] += more
        plain = {_HISTORY_NAMES: list(counts), _HISTORY_ROWS: list(counts.values())}
        return History(PagedLedger.of(plain))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, History) and self.paged.key() == other.paged.key()

    def __hash__(self) -> int:
        return hash(self.paged.key())


@dataclass(frozen=True)
class Ledger:
    """`taken`, `live` and `passes` have one value for each of `shards`, which are the ledger's entries."""

    shards: Sequence[Shard] = ()
    taken: Sequence[int] = ()
    """The windows that were drawn from each shard in its current pass."""
    live: Sequence[bool] = ()
    """False for a shard that went missing or changed. Its entry stays, so that nothing repeats."""
    passes: Sequence[int] = ()
    """The number of each shard's current pass. Only a mixture raises these above 0."""
    carry: Sequence[tuple[int, int]] = ()
    """The windows that the last round drew but that did not fill a step, as pairs of a shard's index
    and a window. They come first in this round, which is how a step can span two rounds."""
    first_names: Mapping[int, str] = field(default_factory=dict)
    """By index, the name under which a renamed shard joined. That name decides its windows' order."""
    earlier: Sequence[Shard] = ()
    """The shards of earlier epochs that have not joined this one, kept for their hold-outs."""
    rows: int = 0
    """The rows that the whole job was served before this round, in all epochs."""
    first_epoch: int = 0
    """The epoch that gives the order of each shard's pass 0. A mixture keeps it across epochs."""
    separator: Separator | None = None
    """The separator of a stream with `documents` or `pack`, which is fixed when the stream begins."""
    mixture: MixtureRecord | None = None
    """Present exactly if the stream has a `mix`."""
    history: History = field(default_factory=History)
    by_content: ContentRecord = field(default_factory=ContentRecord)

    def __post_init__(self) -> None:
        object.__setattr__(self, "shards", self.table)

    @property
    def table(self) -> ShardTable:
        return ShardTable.of(self.shards)

    def for_next_epoch(self) -> "Ledger":
        """Return a ledger that no shard has joined yet, but that remembers them all."""
        known = list(dict.fromkeys([*self.shards, *self.earlier]))
        history = self.history.plus(self.table.names, self.served().tolist())
        return Ledger(earlier=known, rows=self.rows, separator=self.separator, history=history)

    def carried(self) -> Ints:
        """Return how many windows of each shard are in the carry."""
        indexes = np.array([index for index, _ in self.carry], np.int64)
        return np.bincount(indexes, minlength=len(self.shards))

    def served(self) -> Ints:
        """Return the rows that the job was served from each shard, and that `history` does not count."""
        if self.mixture:
            return np.array(self.mixture.given, np.int64)
        return np.array(self.taken, np.int64) - self.carried()

    def paged(self) -> PagedLedger:
        """Pack the ledger for a cursor, leaving out whatever `read_ledger` can fill in."""
        plain: dict[str, Any] = {
            "taken": list(self.taken),
            "live": list(self.live),
            "carry_shard": [index for index, _ in self.carry],
            "carry_window": [window for _, window in self.carry],
            "rows": self.rows,
        }
        if self.first_names:
            plain["renamed_shard"] = list(self.first_names)
            plain["renamed_from"] = list(self.first_names.values())
        if self.earlier:
            plain["earlier"] = columns_of(self.earlier)
        if self.separator:
            plain["separator"] = self.separator._asdict()
        if self.shards or self.mixture:
            plain["first_epoch"] = self.first_epoch
        if any(self.passes):
            plain["passes"] = list(self.passes)
        if self.mixture:
            plain |= {f"mix_{name}": value for name, value in self.mixture._asdict().items()}
        plain |= {f"content_{name}": one for name, one in self.by_content._asdict().items() if one}
        return self.table.columns() | self.history.paged | PagedLedger.of(plain)


def read_ledger(settings: TokenSettings, cursor: Cursor) -> Ledger:
    """Unpack and check the cursor's ledger, and fill in the fields that it lacks."""
    plain = cursor.ledger or Ledger().paged()
    shards = ShardTable.read(plain)
    taken, live = column(plain, "taken", int), column(plain, "live", bool)
    passes = column(plain, "passes", int) if "passes" in plain else [0] * len(shards)
    _require_same_length(shards, taken, live, passes)
    windows = shards.windows(settings.seq_len)
    # In a mixture that wraps around, `taken` can reach twice the windows: see `mixture.py`.
    most = windows * (2 if "mix_in_epoch" in plain else 1)
    for index in np.flatnonzero(np.array(taken, np.int64) > most).tolist():
        raise ProtocolError(f"The ledger's entry for {shards[index].name!r:.300} is impossible.")
    carry = _zipped(column(plain, "carry_shard", int), column(plain, "carry_window", int))
    if any(index >= len(shards) or window >= windows[index] for index, window in carry):
        raise ProtocolError("The ledger carries a window that no shard has.")
    renamed = []
    if "renamed_shard" in plain:
        renamed = _zipped(column(plain, "renamed_shard", int), column(plain, "renamed_from", str))
    if "rows" in plain:
        rows = count(plain, "rows")
    else:  # format 1 kept no count, so the earlier epochs are taken to be as long as this one
        rows = max(0, cursor.epoch * sum(windows.tolist()) + sum(taken) - len(carry))
    earlier, separator = optional(plain, "earlier", dict), optional(plain, "separator", dict)
    ledger = Ledger(
        shards,
        taken,
        live,
        passes,
        carry,
        dict(renamed),
        shards_in(earlier) if earlier else (),
        rows,
        count(plain, "first_epoch") if "first_epoch" in plain else cursor.epoch,
        None if separator is None else read_record(Separator, separator),
        history=History(plain),
        by_content=_read_content_record(plain, len(shards)),
    )
    if settings.pack and cursor.snapshot and ledger.separator is None:
        raise ProtocolError("The ledger is not of a packed stream.")
    if not settings.mix:
        return ledger
    return replace(ledger, mixture=_read_mixture_record(settings, plain, ledger))


def _read_content_record(plain: PagedLedger, entries: int) -> ContentRecord:
    stored = {name: plain.get(f"content_{name}") for name in ContentRecord._fields}
    record = read_record(ContentRecord, stored)
    if max(record.uncut, default=-1) >= entries or not _HASHES.fullmatch(record.copies):
        raise ProtocolError("The ledger's record of what it holds out by content is impossible.")
    return record


def _read_mixture_record(
    settings: TokenSettings, plain: PagedLedger, ledger: Ledger
) -> MixtureRecord:
    record = MixtureRecord.empty(len(settings.sources))
    if "mix_stage" in plain:
        stored = {name: plain.get(f"mix_{name}") for name in MixtureRecord._fields}
        record = read_record(MixtureRecord, stored)
    if not record.given:  # the mixture is new, or takes over from a stream that had no mix
        given = served_by_plain_stream(ledger, settings.seq_len)
        record = record._replace(given=given, in_epoch=ledger.taken)
    by_source = record.retired, record.repeats, record.sharing, record.counts
    if set(map(len, by_source)) != {len(settings.sources)}:
        raise ProtocolError("The ledger is not of this mixture.")
    if not record.in_epoch:  # a state of format 2 tells only how often each source has repeated
        sources = sources_of(ledger.table.names, settings.sources)
        repeats = np.maximum(0, [*record.repeats, 0])[sources] * np.array(ledger.live, bool)
        in_epoch = ledger.taken + repeats * ledger.table.windows(settings.seq_len)
        record = record._replace(in_epoch=in_epoch.tolist())
    _require_same_length(ledger.shards, record.given, record.in_epoch)
    return record


def served_by_plain_stream(ledger: Ledger, seq_len: int) -> list[int]:
    """Return the rows that each shard gave before the stream had a mix.

    A state of format 2 has no history of its earlier epochs. But those read all shards alike, so
    their rows are divided among the shards by size.
    """
    windows, served = ledger.table.windows(seq_len), ledger.served()
    unknown = max(0, ledger.rows - sum(served.tolist()) - ledger.history.rows().total())
    return list((served + apportion(windows, sum(windows.tolist()), unknown, 0)).tolist())


def _zipped(first: Sequence[Any], second: Sequence[Any]) -> list[tuple[Any, Any]]:
    _require_same_length(first, second)
    return list(zip(first, second, strict=True))


def _require_same_length(*columns: Sequence[Any]) -> None:
    if len(set(map(len, columns))) > 1:
        raise ProtocolError("The ledger's columns differ in length.")

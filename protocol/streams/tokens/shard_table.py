"""A ledger's entries. Each is a shard, and the span of it that the entry gives rows from.

They are stored as one column for each field. Unpacking 200,000 shards is slow, so all the rounds and ranks
in a process share one table for as long as no entry comes, goes or changes.
"""

import re
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from operator import attrgetter
from typing import Any, NamedTuple, overload
from weakref import WeakValueDictionary

import numpy as np

from shardfeed.protocol.errors import ProtocolError
from shardfeed.protocol.records import required
from shardfeed.protocol.streams.paged_ledger import PagedLedger
from shardfeed.protocol.streams.shuffle import Ints
from shardfeed.protocol.streams.tokens.shard import TOKEN_BYTES, Shard


class Span(NamedTuple):
    """The range of a shard's tokens that an entry gives rows from, and how that range is cut into rows.

    Most entries need none, and give every window after their shard's hold-out. An entry has a span if it
    is packed, skips windows, or takes its documents' bounds from a table. A shard that has grown within
    the epoch has one entry, with a span, for each size that it has had.
    """

    first: int
    stop: int
    rows: int
    copies: int = 0
    """How many of the ledger's `copies`, from the start of that list, the span leaves out."""
    skips: str = ""
    """The name of the span's skip list, if it has one."""
    table: str = ""
    """The name of the span's row table, if it has one."""

    @classmethod
    def of_windows(cls, first: int, stop: int, seq_len: int) -> "Span":
        return cls(first, stop, max(0, stop - first - 1) // seq_len)


_SHARD_COLUMNS = dict(zip(Shard._fields, (str, str, int, int, str, int, str, str), strict=True))
_INDEX_COLUMNS = "full_digest", "index_version"
"""The columns that a ledger lacks if none of its shards is indexed."""
_SPAN_COLUMNS = {"span_entry": int} | {
    f"span_{name}": kind
    for name, kind in zip(Span._fields, (int, int, int, int, str, str), strict=True)
}
_HEX = re.compile(r"[0-9a-f]*")


class ShardTable(Sequence[Shard]):
    def __init__(
        self,
        shards: Iterable[Shard],
        spans: Mapping[int, Span] | None = None,
        columns: PagedLedger | None = None,
    ) -> None:
        self._shards, self._columns = tuple(shards), columns
        self.spans = spans or {}
        """The spans of the entries that have one, by each entry's index."""
        self._targets = np.array([s.tokens - s.held_out - 1 for s in self._shards], np.int64)
        self._spanned = np.fromiter(self.spans, np.int64, len(self.spans))
        self._span_rows = np.array([span.rows for span in self.spans.values()], np.int64)

    @staticmethod
    def of(shards: Sequence[Shard]) -> "ShardTable":
        return shards if isinstance(shards, ShardTable) else ShardTable(shards)

    @staticmethod
    def read(ledger: PagedLedger) -> "ShardTable":
        if (table := _in_use.get(key := _key_of(ledger))) is None:
            shards = shards_in(ledger)
            stored = ledger.only(*filter(ledger.__contains__, (*_SHARD_COLUMNS, *_SPAN_COLUMNS)))
            table = _in_use[key] = ShardTable(shards, _spans_in(ledger, shards), stored)
        return table

    def changed(self, shards: Sequence[Shard], spans: Mapping[int, Span]) -> "ShardTable":
        """Return a table of these entries. If they are the same, that is this table, with its pages."""
        return self if spans == self.spans and self == shards else ShardTable(shards, spans)

    def columns(self) -> PagedLedger:
        if self._columns is None:
            spans = zip(*[(entry, *self.spans[entry]) for entry in sorted(self.spans)], strict=True)
            plain = columns_of(self._shards) | dict(zip(_SPAN_COLUMNS, spans, strict=False))
            self._columns = PagedLedger.of(plain)
            _in_use[_key_of(self._columns)] = self
        return self._columns

    @cached_property
    def names(self) -> tuple[str, ...]:
        return tuple([shard.name for shard in self._shards])

    @cached_property
    def firsts(self) -> Ints:
        """The token at which each entry's rows begin."""
        firsts = np.array([shard.held_out for shard in self._shards], np.int64)
        firsts[self._spanned] = [span.first for span in self.spans.values()]
        return firsts

    @cached_property
    def file_layouts(self) -> tuple[Ints, Ints]:
        """The byte at which each entry's tokens begin in their file, and the bytes of each token."""
        starts = np.array([shard.start for shard in self._shards], np.int64)
        return starts, np.array([TOKEN_BYTES[shard.dtype] for shard in self._shards], np.int64)

    def windows(self, seq_len: int) -> Ints:
        """Return how many rows each entry has. The planners call them windows, packed or not."""
        windows = np.maximum(self._targets, 0) // seq_len
        windows[self._spanned] = self._span_rows
        return windows

    def span_of(self, entry: int, seq_len: int) -> Span:
        """Return the entry's span, or the one that it stands for if it has none."""
        shard = self._shards[entry]
        return self.spans.get(entry) or Span.of_windows(shard.held_out, shard.tokens, seq_len)

    @overload
    def __getitem__(self, at: int) -> Shard: ...
    @overload
    def __getitem__(self, at: slice) -> Sequence[Shard]: ...
    def __getitem__(self, at: int | slice) -> Shard | Sequence[Shard]:
        return self._shards[at]

    def __iter__(self) -> Iterator[Shard]:
        return iter(self._shards)

    def __len__(self) -> int:
        return len(self._shards)

    def __eq__(self, other: object) -> bool:
        """Compare the shards alone, so that a table can equal a corpus's list."""
        return isinstance(other, Sequence) and self._shards == tuple(other)

    def __hash__(self) -> int:
        return hash(self._shards)


_in_use: WeakValueDictionary[Hashable, ShardTable] = WeakValueDictionary()


def _key_of(ledger: PagedLedger) -> Hashable:
    return ledger.key(*_SHARD_COLUMNS, *_SPAN_COLUMNS)


def columns_of(shards: Sequence[Shard]) -> dict[str, Sequence[Any]]:
    columns = {name: list(map(attrgetter(name), shards)) for name in _SHARD_COLUMNS}
    return {name: one for name, one in columns.items() if name not in _INDEX_COLUMNS or any(one)}


def shards_in(plain: Mapping[str, Any]) -> list[Shard]:
    names = [
        name for name in _SHARD_COLUMNS if name not in _INDEX_COLUMNS or "index_version" in plain
    ]
    columns = _columns(plain, {name: _SHARD_COLUMNS[name] for name in names})
    if not TOKEN_BYTES.keys() >= set(columns["dtype"]):
        raise ProtocolError("The ledger has a shard of an impossible dtype.")
    _require_file_names(columns.get("index_version", ()))
    return list(map(Shard, *columns.values()))


def _spans_in(plain: Mapping[str, Any], shards: Sequence[Shard]) -> dict[int, Span]:
    if "span_entry" not in plain:
        return {}
    entries, *columns = _columns(plain, _SPAN_COLUMNS).values()
    spans = dict(zip(entries, map(Span, *columns), strict=True))
    if any(at >= len(shards) or one.stop > shards[at].tokens for at, one in spans.items()):
        raise ProtocolError("The ledger has a span that lies in no shard.")
    _require_file_names([*columns[-2], *columns[-1]])
    return spans


def _require_file_names(names: Iterable[str]) -> None:
    """Refuse a name that could lead out of its folder in the store."""
    if not _HEX.fullmatch("".join(names)):
        raise ProtocolError("The ledger names a file that the store cannot have.")


def _columns(plain: Mapping[str, Any], kinds: Mapping[str, type]) -> dict[str, list[Any]]:
    columns = {name: column(plain, name, kind) for name, kind in kinds.items()}
    if len(set(map(len, columns.values()))) > 1:
        raise ProtocolError("The ledger's columns differ in length.")
    return columns


def column(plain: Mapping[str, Any], name: str, kind: type) -> list[Any]:
    """Return a list of values of one type from a ledger. Numbers must be usable as counts."""
    values = required(plain, name, list)
    if set(map(type, values)) - {kind}:
        raise ProtocolError(f"The ledger's column '{name}' must hold only {kind.__name__}.")
    if kind is int and values and not 0 <= min(values) <= max(values) < 1 << 44:
        raise ProtocolError(f"The ledger's column '{name}' holds a number that is out of range.")
    return values

"""A ledger's list of shards, which is stored as one column for each field of `Shard`.

Unpacking 200,000 shards is slow. So all the rounds and ranks in a process share one table for as
long as no shard comes or goes.
"""

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from operator import attrgetter
from typing import Any, overload
from weakref import WeakValueDictionary

import numpy as np

from shardfeed.protocol.errors import ProtocolError
from shardfeed.protocol.records import required
from shardfeed.protocol.streams.paged_ledger import PagedLedger
from shardfeed.protocol.streams.shuffle import Ints
from shardfeed.protocol.streams.tokens.shard import TOKEN_BYTES, Shard

_COLUMNS = dict(zip(Shard._fields, (str, str, int, int, str, int), strict=True))


class ShardTable(Sequence[Shard]):
    def __init__(self, shards: Iterable[Shard], columns: PagedLedger | None = None) -> None:
        self._shards, self._columns = tuple(shards), columns
        self._targets = np.array([s.tokens - s.held_out - 1 for s in self._shards], np.int64)

    @staticmethod
    def of(shards: Sequence[Shard]) -> "ShardTable":
        return shards if isinstance(shards, ShardTable) else ShardTable(shards)

    @staticmethod
    def read(ledger: PagedLedger) -> "ShardTable":
        key = ledger.key(*_COLUMNS)
        if (table := _in_use.get(key)) is None:
            table = _in_use[key] = ShardTable(shards_in(ledger), ledger.only(*_COLUMNS))
        return table

    def columns(self) -> PagedLedger:
        if self._columns is None:
            self._columns = PagedLedger.of(columns_of(self._shards))
            _in_use[self._columns.key(*_COLUMNS)] = self
        return self._columns

    @cached_property
    def names(self) -> tuple[str, ...]:
        return tuple([shard.name for shard in self._shards])

    def windows(self, seq_len: int) -> Ints:
        """Return how many windows each shard has."""
        return np.maximum(self._targets, 0) // seq_len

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
        return isinstance(other, Sequence) and self._shards == tuple(other)

    def __hash__(self) -> int:
        return hash(self._shards)


_in_use: WeakValueDictionary[Hashable, ShardTable] = WeakValueDictionary()


def columns_of(shards: Sequence[Shard]) -> dict[str, list[Any]]:
    return {name: list(map(attrgetter(name), shards)) for name in _COLUMNS}


def shards_in(plain: Mapping[str, Any]) -> list[Shard]:
    columns = {name: column(plain, name, kind) for name, kind in _COLUMNS.items()}
    if len(set(map(len, columns.values()))) > 1:
        raise ProtocolError("The ledger's columns differ in length.")
    if not TOKEN_BYTES.keys() >= set(columns["dtype"]):
        raise ProtocolError("The ledger has a shard of an impossible dtype.")
    return list(map(Shard, *columns.values()))


def column(plain: Mapping[str, Any], name: str, kind: type) -> list[Any]:
    """Return a list of values of one type from a ledger. Numbers must be usable as counts."""
    values = required(plain, name, list)
    if set(map(type, values)) - {kind}:
        raise ProtocolError(f"The ledger's column '{name}' must hold only {kind.__name__}.")
    if kind is int and values and not 0 <= min(values) <= max(values) < 1 << 44:
        raise ProtocolError(f"The ledger's column '{name}' holds a number that is out of range.")
    return values

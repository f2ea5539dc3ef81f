"""The part of a token cursor that lists the epoch's shards and what was taken from each.

It changes once a round. `taken` counts windows from before the round; the cursor's `offset` says
how far the round has come. `carry` holds the windows that the previous round drew but that did
not fill a step. They come first in this one, which is how a step spans two rounds.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any

from shardfeed.protocol import messages
from shardfeed.protocol.errors import ProtocolError
from shardfeed.protocol.streams.tokens.shard import TOKEN_BYTES, Shard

MAX_SHARDS = 200_000
RENAMES, HOLDOUTS = "renames", "holdouts"
"""The features of the cursor: `first_names` and `earlier`."""
_SHARD_COLUMNS = dict(zip(Shard._fields, (str, str, int, int, str, int), strict=True))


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

    def for_next_epoch(self) -> "Ledger":
        known = list(dict.fromkeys([*self.shards, *self.earlier]))
        return Ledger(earlier=known[:MAX_SHARDS])

    def to_plain(self) -> dict[str, Any]:
        plain: dict[str, Any] = {
            **_columns_of(self.shards),
            "taken": list(self.taken),
            "live": list(self.live),
            "carry_shard": [place for place, _ in self.carry],
            "carry_window": [window for _, window in self.carry],
        }
        if self.first_names:
            plain["renamed_shard"] = list(self.first_names)
            plain["renamed_from"] = list(self.first_names.values())
            plain["features"] = [RENAMES]
        if self.earlier:
            # No feature is named: it is needed only if a hold-out would shrink, which shows later.
            plain["earlier"] = _columns_of(self.earlier)
        return plain

    @classmethod
    def from_plain(cls, plain: dict[str, Any] | None, seq_len: int) -> "Ledger":
        if not plain:
            return cls()
        shards = _shards_in(plain)
        taken, live = _column(plain, "taken", int), _column(plain, "live", bool)
        if not len(shards) == len(taken) == len(live):
            raise ProtocolError("The ledger's columns differ in length.")
        for shard, used in zip(shards, taken, strict=True):
            if used > shard.windows(seq_len):
                raise ProtocolError(f"The ledger's entry for {shard.name!r:.300} is impossible.")
        carry = _pairs(plain, "carry_shard", "carry_window", int)
        if any(at >= len(shards) or window >= shards[at].windows(seq_len) for at, window in carry):
            raise ProtocolError("The ledger carries a window that no shard has.")
        renamed = (
            _pairs(plain, "renamed_shard", "renamed_from", str) if "renamed_shard" in plain else []
        )
        earlier = messages.optional(plain, "earlier", dict)
        return cls(
            shards, taken, live, carry, dict(renamed), _shards_in(earlier) if earlier else ()
        )


def names_in(plain: dict[str, Any] | None) -> list[str]:
    """The names of a ledger's shards, without the cost of reading the rest."""
    return _column(plain, "name", str) if plain else []


def _columns_of(shards: Sequence[Shard]) -> dict[str, list[Any]]:
    return {name: list(map(attrgetter(name), shards)) for name in Shard._fields}


def _shards_in(plain: dict[str, Any]) -> list[Shard]:
    columns = {name: _column(plain, name, kind) for name, kind in _SHARD_COLUMNS.items()}
    if len(set(map(len, columns.values()))) > 1:
        raise ProtocolError("The ledger's columns differ in length.")
    if not TOKEN_BYTES.keys() >= set(columns["dtype"]):
        raise ProtocolError("The ledger has a shard of an impossible dtype.")
    return list(map(Shard, *columns.values()))


def _pairs(plain: dict[str, Any], places: str, values: str, kind: type) -> list[tuple[int, Any]]:
    columns = _column(plain, places, int), _column(plain, values, kind)
    try:
        return list(zip(*columns, strict=True))
    except ValueError:
        raise ProtocolError("The ledger's columns differ in length.") from None


def _column(plain: dict[str, Any], name: str, kind: type) -> list[Any]:
    values = messages.field(plain, name, list)
    if set(map(type, values)) - {kind}:
        raise ProtocolError(f"The ledger's column '{name}' must hold only {kind.__name__}.")
    if kind is int and values and not 0 <= min(values) <= max(values) < 1 << 44:
        raise ProtocolError(f"The ledger's column '{name}' holds a number that is out of range.")
    return values

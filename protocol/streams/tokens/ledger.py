"""The part of a token cursor that lists the epoch's shards and what was taken from each.

It changes once a round. `taken` counts windows from before the round; the cursor's `offset` says
how far the round has come. `carry` holds the windows that the previous round drew but that did
not fill a step. They come first in this one, which is how a step spans two rounds.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

from shardfeed.protocol.errors import ProtocolError
from shardfeed.protocol.messages import field
from shardfeed.protocol.streams.tokens.shard import TOKEN_BYTES, Shard
from shardfeed.protocol.text import listed

MAX_SHARDS = 200_000
_SHARD_COLUMNS = dict(zip(Shard._fields, (str, str, int, int, str, int), strict=True))


@dataclass(frozen=True)
class Ledger:
    shards: Sequence[Shard] = ()
    taken: Sequence[int] = ()
    live: Sequence[bool] = ()
    """False for a shard that went missing or changed. It is remembered so that nothing repeats."""
    carry: Sequence[tuple[int, int]] = ()
    """Pairs of a shard's place in `shards` and a window of it."""

    def join(
        self, snapshot: Sequence[Shard], has_grown: Callable[[Shard, Shard], bool]
    ) -> tuple["Ledger", list[str]]:
        """The ledger for a round that reads `snapshot`, and warnings for the trainer."""
        arrived = {shard.name: shard for shard in snapshot}
        live, lost, exposed = [], [], []
        for shard, was_live in zip(self.shards, self.live, strict=True):
            now = arrived.pop(shard.name, None)
            live.append(now is not None and (shard.same_content(now) or has_grown(shard, now)))
            if was_live and not live[-1]:
                lost.append(shard.name)
            elif now and live[-1] and shard.held_out < min(now.held_out, shard.tokens):
                exposed.append(shard.name)
        joined = Ledger(
            [*self.shards, *arrived.values()],
            [*self.taken, *[0] * len(arrived)],
            [*live, *[True] * len(arrived)],
            [(place, window) for place, window in self.carry if live[place]],
        )
        warnings = []
        if lost:
            warnings.append(
                f"These shards are gone or changed, and leave this epoch: {listed(lost)}. "
                "A changed shard rejoins in the next one."
            )
        if exposed:
            warnings.append(
                f"[val] now asks for more of {listed(exposed)} than this stream holds out, so "
                "newer versions of val.bin hold tokens that it may train on. "
                "Keep validating on the version that the run began with."
            )
        return joined, warnings

    def to_plain(self) -> dict[str, Any]:
        columns = {name: list(map(attrgetter(name), self.shards)) for name in Shard._fields}
        return {
            **columns,
            "taken": list(self.taken),
            "live": list(self.live),
            "carry_shard": [place for place, _ in self.carry],
            "carry_window": [window for _, window in self.carry],
        }

    @classmethod
    def from_plain(cls, plain: dict[str, Any] | None, seq_len: int) -> "Ledger":
        if not plain:
            return cls()
        columns = [_column(plain, name, kind) for name, kind in _SHARD_COLUMNS.items()]
        taken, live = _column(plain, "taken", int), _column(plain, "live", bool)
        places, windows = _column(plain, "carry_shard", int), _column(plain, "carry_window", int)
        if len({*map(len, columns), len(taken), len(live)}) > 1 or len(places) != len(windows):
            raise ProtocolError("The ledger's columns differ in length.")
        shards = list(map(Shard, *columns))
        for shard, used in zip(shards, taken, strict=True):
            if shard.dtype not in TOKEN_BYTES or used > shard.windows(seq_len):
                raise ProtocolError(f"The ledger's entry for {shard.name!r:.300} is impossible.")
        carry = list(zip(places, windows, strict=True))
        if any(at >= len(shards) or window >= shards[at].windows(seq_len) for at, window in carry):
            raise ProtocolError("The ledger carries a window that no shard has.")
        return cls(shards, taken, live, carry)


def names_in(plain: dict[str, Any] | None) -> list[str]:
    """The names of a ledger's shards, without the cost of reading the rest."""
    return _column(plain, "name", str) if plain else []


def _column(plain: dict[str, Any], name: str, kind: type) -> list[Any]:
    values = field(plain, name, list)
    if set(map(type, values)) - {kind}:
        raise ProtocolError(f"The ledger's column '{name}' must hold only {kind.__name__}.")
    if kind is int and values and not 0 <= min(values) <= max(values) < 1 << 44:
        raise ProtocolError(f"The ledger's column '{name}' holds a number that is out of range.")
    return values

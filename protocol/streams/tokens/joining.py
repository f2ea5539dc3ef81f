"""How a round's snapshot joins the ledger, and what the trainer is told of it.

Invariants:
- Within an epoch a shard keeps its size, its count and its order, under whatever name. It keeps
  its hold-out too, since its windows are counted from there, unless it is now held out whole.
- A shard joins with the largest hold-out that the stream has ever had for it.
- A shard that is gone or changed is remembered, so nothing repeats if it comes back. So a mixture's
  ledger has two entries of one name once a shard that was rewritten has joined again.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress

from shardfeed.protocol.streams.tokens.identity import Growth, successors, with_largest_holdouts
from shardfeed.protocol.streams.tokens.ledger import Ledger
from shardfeed.protocol.streams.tokens.shard import Shard
from shardfeed.protocol.text import listed


@dataclass
class Changes:
    """The names of the shards that the trainer should hear of."""

    lost: list[str] = field(default_factory=list)
    exposed: list[str] = field(default_factory=list)
    copies: list[str] = field(default_factory=list)
    grown_in_epoch: list[str] = field(default_factory=list)
    grown_before_epoch: list[str] = field(default_factory=list)

    def among(self, keep: Callable[[list[str]], set[str]], ledger: Ledger) -> "Changes":
        """Only the names that `keep` gives back.

        That validation has reached into a shard is also told if the job may have read it under an
        earlier mix or name. Rows in the history, or from a shard that has gone, may be of any shard:
        it may have been renamed or copied.
        """
        kept = keep([name for names in vars(self).values() for name in names])
        told = Changes(*([name for name in names if name in kept] for names in vars(self).values()))
        if kept.issuperset([*self.exposed, *self.copies]):
            return told
        has_given = ledger.dealt() > 0
        if ledger.history.paged or not all(compress(ledger.live, has_given)):
            return replace(told, exposed=self.exposed, copies=self.copies)
        kept = kept.union(compress(ledger.table.names, has_given))
        exposed, copies = (
            [name for name in one if name in kept] for one in (self.exposed, self.copies)
        )
        return replace(told, exposed=exposed, copies=copies)

    def warnings(self, epoch: int, *, is_mixture: bool = False) -> list[str]:
        warnings = []
        if self.lost:
            warnings.append(
                f"These shards are gone or changed, and leave this epoch: {listed(self.lost)}. "
                "A changed shard rejoins "
                + ("with its source's next pass." if is_mixture else "in the next one.")
            )
        if self.exposed:
            warnings.append(
                f"[val] now asks for more of {listed(self.exposed)} than this stream held out, so "
                "newer versions of val.bin hold tokens that it may train on, or has trained on. "
                "Keep validating on the version that the run began with."
            )
        if self.copies:
            warnings.append(
                f"{listed(self.copies)} has grown since it joined this epoch, and now has the content "
                "of another shard with validation tokens, as a copy does that joined half done. The "
                "stream may have trained on those, and leaves it out until the next epoch. To be sure, "
                "go back to a checkpoint from before it landed, under a new run name."
            )
        for names, first in ((self.grown_before_epoch, epoch), (self.grown_in_epoch, epoch + 1)):
            if names:
                warnings.append(
                    f"These shards grew after they joined an epoch, as one does that is still being "
                    f"copied: {listed(names)}. That epoch reads them at their old size, and the rest "
                    f"is read from epoch {first} on. Land shards under a temporary name to avoid this."
                )
        return warnings


def join(
    ledger: Ledger, snapshot: Sequence[Shard], growth: Growth, *, takes_rewritten: bool = False
) -> tuple[Ledger, Changes]:
    """The ledger for a round that reads `snapshot`.

    A shard that was rewritten may still hold windows that were served. So it waits for the next
    epoch, unless the caller `takes_rewritten` shards and sees to that.
    """
    changes = Changes()
    found = successors(ledger.shards, snapshot, growth)
    live = [now is not None for now in found]
    shards, taken, first_names = list(ledger.shards), list(ledger.taken), dict(ledger.first_names)
    for place, (shard, now) in enumerate(zip(ledger.shards, found, strict=True)):
        if now == shard:
            continue
        if now is None:
            if ledger.live[place]:
                changes.lost.append(shard.name)
            continue
        if _is_finished_copy(shard, now, snapshot):
            live[place] = False
            changes.copies.append(now.name)
        else:
            _compare(shard, now, changes.exposed, changes.grown_in_epoch)
        if now.name != shard.name:
            first_names.setdefault(place, shard.name)
            shards[place] = shard._replace(name=now.name)
        if now.is_held_out_whole:
            shards[place], taken[place] = shards[place]._replace(held_out=shard.tokens), 0

    spoken_for = {
        (now or shard).name
        for shard, now in zip(ledger.shards, found, strict=True)
        if now or not takes_rewritten
    }
    arrivals = [shard for shard in snapshot if shard.name not in spoken_for]
    # A copy of a shard that has grown has the new content, which the ledger does not list.
    grown = [
        now._replace(held_out=shard.held_out)
        for shard, now in zip(shards, found, strict=True)
        if now and now.tokens > shard.tokens
    ]
    arrivals, earlier = _remembered(arrivals, ledger, grown, growth, changes)
    carry = [
        (at, window) for at, window in ledger.carry if live[at] and not shards[at].is_held_out_whole
    ]
    shards += arrivals
    joined = replace(
        ledger,
        shards=ledger.shards if ledger.shards == shards else shards,  # keeps the table's pages
        taken=[*taken, *[0] * len(arrivals)],
        live=[*live, *[True] * len(arrivals)],
        carry=carry,
        first_names=first_names,
        earlier=earlier,
        passes=() if ledger.first_epoch is None else [*ledger.passes, *[0] * len(arrivals)],
    )
    return joined, changes


def _remembered(
    arrivals: list[Shard], ledger: Ledger, grown: list[Shard], growth: Growth, changes: Changes
) -> tuple[list[Shard], Sequence[Shard]]:
    """The arrivals with the hold-outs that the stream has had, and the earlier shards still absent."""
    if not arrivals or not (ledger.shards or ledger.earlier):
        return arrivals, ledger.earlier
    absent, inherited = [], []
    found = successors(ledger.earlier, arrivals, growth)
    for shard, now in zip(ledger.earlier, found, strict=True):
        if now is None:
            absent.append(shard)
        elif now != shard:
            _compare(shard, now, changes.exposed, changes.grown_before_epoch)
            inherited.append(now._replace(held_out=shard.held_out))
    known = [*ledger.shards, *grown, *ledger.earlier, *inherited]
    return with_largest_holdouts(arrivals, known), absent


def _is_finished_copy(before: Shard, now: Shard, snapshot: Sequence[Shard]) -> bool:
    """Whether it has grown into a copy of another shard, whose hold-out it lacked."""
    if now.tokens == before.tokens or before.held_out >= min(now.held_out, before.tokens):
        return False
    return any(other.content == now.content and other.name != now.name for other in snapshot)


def _compare(before: Shard, now: Shard, exposed: list[str], grown: list[str]) -> None:
    if before.held_out < min(now.held_out, before.tokens):
        exposed.append(now.name)
    if now.tokens > before.tokens and not now.is_held_out_whole:
        grown.append(now.name)

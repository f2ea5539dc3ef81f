"""A mixture's ledger: its shards by source, and each way in which their counts change. No I/O.

Invariants:
- A source's shards go through its passes together. Each is read once in a pass, and one that lands
  joins the current pass. A shard's own pass number only decides its order.
- The carry holds each shard's latest draws, so it can be given back by counting down.
- Unlike a plain stream's, the ledger goes on across epochs.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from shardfeed.protocol.errors import ProtocolError
from shardfeed.protocol.streams.shuffle import Ints
from shardfeed.protocol.streams.tokens.identity import HasGrown, successors
from shardfeed.protocol.streams.tokens.ledger import Ledger, MixtureRecord
from shardfeed.protocol.streams.tokens.mix import sources_of
from shardfeed.protocol.streams.tokens.plan import apportion
from shardfeed.protocol.streams.tokens.selection import NO_STAGE, Standing
from shardfeed.protocol.streams.tokens.settings import TokenSettings


class Mixture:
    """A view of a ledger that `as_mixture` has completed."""

    def __init__(self, settings: TokenSettings, ledger: Ledger) -> None:
        record, self._count = ledger.mixture, len(settings.sources)
        if not (record and len(record.counts) == self._count):
            raise ProtocolError("The ledger is not of this mixture.")
        if not len(record.given) == len(ledger.passes) == len(ledger.shards):
            raise ProtocolError("The ledger's columns differ in length.")
        self.ledger, self.record = ledger, record
        self.sources = sources_of(ledger.table.names, settings.sources)
        """Each shard's. One past the last stands for none."""
        self._is_read = np.array(ledger.live, bool) & (self.sources < self._count)
        self.windows = ledger.table.windows(settings.seq_len) * self._is_read
        self.left = (self.windows - np.array(ledger.taken, np.int64)) * self._is_read
        self.standing = Standing(
            (ledger.rows or 0) + len(ledger.carry),
            self.by_source(self.windows),
            self.by_source(self.left),
            record.repeats,
            record.stage,
            record.sharing,
            record.counts,
        )

    def by_source(self, by_shard: Ints) -> list[int]:
        sums = np.zeros(self._count + 1, np.int64)
        np.add.at(sums, self.sources, by_shard)
        return list(sums[:-1].tolist())

    def rows_given(self) -> list[int]:
        """By source, in the whole job."""
        given = self.by_source(np.array(self.record.given, np.int64))
        return [sum(pair) for pair in zip(given, self.record.retired, strict=True)]

    def after(self, start: Standing, drawn: Ints) -> Ledger:
        """Once each shard has had these draws more, or fewer."""
        end = start.after(self.by_source(drawn))
        begun = np.subtract(end.repeats, start.repeats)
        ledger = self._with_passes_begun(begun, drawn)
        shares = {"stage": end.stage, "sharing": end.sharing, "counts": end.counts}
        return replace(ledger, mixture=replace(self.record, repeats=end.repeats, **shares))  # type: ignore[arg-type]

    def without_carry(self) -> Ledger:
        return replace(self.after(self.standing, -carried(self.ledger)), carry=())

    def with_passes_continued(self) -> Ledger:
        """For a new epoch, in which a pass that is at its end must not count.

        Under another mix, nor must one that is near it: that source might end the epoch at once.
        """
        standing = self.standing
        ledger = self._with_passes_begun(np.array(standing.left) == 0, 0)
        repeats = [
            -1 if standing.stage == NO_STAGE and 0 < 2 * left < size else 0
            for left, size in zip(standing.left, standing.sizes, strict=True)
        ]
        return replace(ledger, mixture=replace(self.record, repeats=repeats))

    def with_passes_given_up(self) -> Ledger:
        """For a new epoch in which every shard starts over."""
        ledger = self.without_carry()
        assert ledger.mixture is not None
        passes = np.array(ledger.passes, np.int64) + (np.array(ledger.taken) > 0)
        record = replace(ledger.mixture, repeats=[0] * self._count)
        return replace(ledger, taken=[0] * len(passes), passes=passes.tolist(), mixture=record)

    def _with_passes_begun(self, by_source: Ints, drawn: Ints | int) -> Ledger:
        begun = np.append(by_source, 0)[self.sources] * self._is_read
        taken = np.array(self.ledger.taken, np.int64)
        # Only a shard that was away when its source's pass began can fall outside.
        moved = np.clip(taken + drawn - begun * self.windows, 0, self.windows)
        passes = np.maximum(0, np.array(self.ledger.passes, np.int64) + begun)
        taken = np.where(self._is_read, moved, taken)
        return replace(self.ledger, taken=taken.tolist(), passes=passes.tolist())


def carried(ledger: Ledger) -> Ints:
    """How many windows of each shard are in the carry."""
    places = np.array([place for place, _ in ledger.carry], np.int64)
    return np.bincount(places, minlength=len(ledger.shards))


def new_record(sources: int) -> MixtureRecord:
    zeros = [0] * sources
    return MixtureRecord((), zeros, zeros, NO_STAGE, [False] * sources, zeros)


def as_mixture(settings: TokenSettings, epoch: int, ledger: Ledger) -> Ledger:
    """With what a mixture records of each shard, also of those that have just joined."""
    record, count = ledger.mixture or new_record(len(settings.sources)), len(ledger.shards)
    if ledger.first_epoch is None:
        ledger = replace(ledger, first_epoch=epoch, passes=[0] * count)
    given = record.given or _given_by_plain_stream(ledger, settings.seq_len)
    # A shard may be renamed out of every source.
    sources = sources_of(ledger.table.names, settings.sources)
    carry = [slot for slot in ledger.carry if sources[slot[0]] < len(settings.sources)]
    record = replace(record, given=[*given, *[0] * (count - len(given))])
    return replace(ledger, carry=carry, rows=ledger.rows or 0, mixture=record)


def with_counts_of(
    settings: TokenSettings, before: Ledger, fresh: Ledger, has_grown: HasGrown
) -> Ledger:
    """A new epoch's shards, each where the last epoch left it."""
    old, count = Mixture(settings, before), len(fresh.shards)
    taken, passes, given = [0] * count, [0] * count, [0] * count
    retired, first_names, kept = [*old.record.retired, 0], {}, {}
    place_of = {name: place for place, name in enumerate(fresh.table.names)}
    for at, now in enumerate(successors(before.shards, fresh.shards, has_grown)):
        if now is None:
            retired[old.sources[at]] += old.record.given[at]
            continue
        shard, place = before.shards[at], place_of[now.name]
        passes[place], given[place] = before.passes[at], old.record.given[at]
        if (first_name := before.first_names.get(at, shard.name)) != now.name:
            first_names[place] = first_name
        if (shard.tokens, shard.held_out) == (now.tokens, now.held_out):
            taken[place], kept[at] = before.taken[at], place
        elif before.taken[at]:  # its windows are others now, so it waits for the next pass
            taken[place] = now.windows(settings.seq_len)
    ledger = replace(
        fresh,
        taken=taken,
        carry=[(kept[at], window) for at, window in before.carry if at in kept],
        first_names=first_names,
        rows=before.rows,
        first_epoch=before.first_epoch,
        passes=passes,
        mixture=replace(old.record, given=given, retired=retired[:-1]),
    )
    return Mixture(settings, ledger).with_passes_continued()


def for_another_mix(before: TokenSettings, now: TokenSettings, ledger: Ledger) -> Ledger:
    """From the ledger between two rounds. Shards keep their counts, and sources theirs by key."""
    if before.mix and ledger.carry:
        ledger = Mixture(before, ledger).without_carry()
    elif ledger.carry:
        ledger = replace(ledger, taken=(ledger.taken - carried(ledger)).tolist(), carry=())
    if not now.mix:
        return replace(ledger, mixture=None)
    record = new_record(len(now.sources))
    if old := ledger.mixture:

        def by_key(values: Sequence[int]) -> list[int]:
            known = dict(zip(before.sources, values, strict=True))
            return [known.get(key, 0) for key in now.sources]

        kept = by_key(old.retired), by_key(old.repeats)
        record = replace(record, given=old.given, retired=kept[0], repeats=kept[1])
    return replace(ledger, mixture=record)


def _given_by_plain_stream(ledger: Ledger, seq_len: int) -> list[int]:
    """It kept no count for each shard of its earlier epochs, but read them all alike."""
    windows = ledger.table.windows(seq_len)
    earlier = max(0, (ledger.rows or 0) - sum(ledger.taken))
    return list((ledger.taken + apportion(windows, sum(windows.tolist()), earlier, 0)).tolist())

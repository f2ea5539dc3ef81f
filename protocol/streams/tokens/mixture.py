"""A mixture's ledger: its shards by source, and each way in which their counts change. No I/O.

Invariants:
- A source's shards go through its passes together. Each is read once in a pass, and one that lands
  joins the current pass. A shard's own pass number only decides its order.
- The carry holds each shard's latest draws, so it can be given back by counting down.
- Unlike a plain stream's, the ledger goes on across epochs, and so does every pass that is unfinished.
- If nothing may repeat, an epoch that begins within a pass finishes it, and then wraps around to
  the windows that the pass drew earlier, in the same order. So each comes once in the epoch. A shard's
  `taken` then counts on past its windows.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from shardfeed.protocol.errors import ProtocolError
from shardfeed.protocol.streams.shuffle import Ints
from shardfeed.protocol.streams.tokens.identity import Growth, successors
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
        self.ledger, self.record, self._settings = ledger, record, settings
        self.sources = sources_of(ledger.table.names, settings.sources)
        """Each shard's. One past the last stands for none."""
        self._is_read = np.array(ledger.live, bool) & (self.sources < self._count)
        self.windows = ledger.table.windows(settings.seq_len) * self._is_read
        self._taken = np.array(ledger.taken, np.int64)
        if not record.in_epoch:  # a state of format 2 tells only how often each source has repeated
            repeats = np.maximum(0, [*record.repeats, 0])[self.sources]
            self._in_epoch = self._taken + repeats * self.windows
        elif len(record.in_epoch) == len(ledger.shards):
            self._in_epoch = np.array(record.in_epoch, np.int64)
        else:
            raise ProtocolError("The ledger's columns differ in length.")
        self.rest_of_pass = np.maximum(0, self.windows - self._taken)
        self._may_repeat = settings.exhausted == "repeat"
        unread_in_epoch = np.maximum(0, self.windows - self._in_epoch)
        self.left = self.rest_of_pass if self._may_repeat else unread_in_epoch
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
        rows = self.by_source(np.array(self.record.given, np.int64))
        history = self.ledger.history.rows()
        for source, count in zip(
            sources_of(tuple(history), self._settings.sources).tolist(),
            history.values(),
            strict=True,
        ):
            if source < self._count:
                rows[source] += count
        return [sum(pair) for pair in zip(rows, self.record.retired, strict=True)]

    def after(self, start: Standing, drawn: Ints) -> Ledger:
        """Once each shard has had these draws more, or fewer."""
        end = start.after(self.by_source(drawn))
        begun = np.subtract(end.repeats, start.repeats)
        ledger = self._with_passes_begun(begun, drawn)
        record = replace(
            self.record,
            repeats=end.repeats,
            stage=end.stage,
            sharing=end.sharing,
            counts=end.counts,
            in_epoch=np.maximum(0, self._in_epoch + drawn).tolist(),
        )
        return replace(ledger, mixture=record)

    def without_carry(self) -> Ledger:
        return replace(self.after(self.standing, -self.ledger.carried()), carry=())

    def for_other_rule(self, *, may_repeat: bool) -> Ledger:
        """For the rest of the epoch, under a rule that differs in whether sources may repeat.

        If they no longer may, a shard that has begun another pass in this epoch gives no more in it.
        """
        (taken, passes), in_epoch = self._unwrapped(self.ledger), self._in_epoch
        if not may_repeat:
            has_repeated = self._is_read & (in_epoch > taken)
            taken = np.where(has_repeated, self.windows, taken)
            in_epoch = np.where(has_repeated, self.windows, in_epoch)
        record = replace(self.record, in_epoch=in_epoch.tolist())
        return replace(self.ledger, taken=taken.tolist(), passes=passes.tolist(), mixture=record)

    def with_rewritten(self, replaced: Mapping[int, int]) -> Ledger:
        """`replaced` gives the ledger's entry for the old content, by that of each rewritten shard.

        Such a shard may still hold windows that were served. So it sits out its source's current
        pass, unless the source has nothing else.
        """
        others = self.windows.copy()
        others[list(replaced)] = 0
        has_others = [*self.by_source(others), 0]
        taken, passes, in_epoch = (
            self._taken.copy(),
            list(self.ledger.passes),
            self._in_epoch.copy(),
        )
        for new, old in replaced.items():
            passes[new] = passes[old] + (not has_others[self.sources[new]])
            if has_others[self.sources[new]]:
                taken[new] = in_epoch[new] = self.windows[new]
        record = replace(self.record, in_epoch=in_epoch.tolist())
        return replace(self.ledger, taken=taken.tolist(), passes=passes, mixture=record)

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
        in_epoch = ledger.carried().tolist()
        return replace(ledger, mixture=replace(self.record, repeats=repeats, in_epoch=in_epoch))

    def with_finished_passes_closed(self) -> Ledger:
        """For a new epoch that carries no row over.

        A source that has been read through begins a pass in a new order, and loses its rows that
        filled no step. Any other source gets such rows back, and goes on with its pass.
        """
        is_finished = np.array([*self.standing.left, 0])[self.sources] == 0
        return self._with_shards_restarted(is_finished | ~self._is_read)

    def with_passes_given_up(self) -> Ledger:
        """For a new epoch in which every shard starts over."""
        return self._with_shards_restarted(np.ones(len(self._taken), bool))

    def _with_shards_restarted(self, restarts: NDArray[np.bool_]) -> Ledger:
        ledger = self.without_carry()
        assert ledger.mixture is not None
        taken, passes = self._unwrapped(ledger)
        passes += restarts & (taken > 0)
        record = replace(ledger.mixture, repeats=[0] * self._count, in_epoch=[0] * len(taken))
        taken[restarts] = 0
        return replace(ledger, taken=taken.tolist(), passes=passes.tolist(), mixture=record)

    def _unwrapped(self, ledger: Ledger) -> tuple[Ints, Ints]:
        """Each shard's count and pass, once a source that has wrapped around is in its next pass.

        A shard that has drawn in that pass keeps its order. One that has yet to takes a new order.
        """
        taken, windows = (
            np.array(ledger.taken, np.int64),
            ledger.table.windows(self._settings.seq_len),
        )
        has_wrapped = taken > windows
        in_wrapped_source = np.isin(self.sources, self.sources[has_wrapped & self._is_read])
        follows = in_wrapped_source & (taken == windows) & (self.windows > 0)
        passes = np.array(ledger.passes, np.int64) + follows
        return taken - windows * (has_wrapped | follows), passes

    def _with_passes_begun(self, by_source: Ints, drawn: Ints | int) -> Ledger:
        begun = np.append(by_source, 0)[self.sources] * self._is_read
        taken = np.array(self.ledger.taken, np.int64)
        # Only a shard that was away when its source's pass began can fall outside.
        most = self.windows if self._may_repeat else 2 * self.windows
        moved = np.clip(taken + drawn - begun * self.windows, 0, most)
        passes = np.maximum(0, np.array(self.ledger.passes, np.int64) + begun)
        taken = np.where(self._is_read, moved, taken)
        return replace(self.ledger, taken=taken.tolist(), passes=passes.tolist())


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
    in_epoch = record.in_epoch if ledger.mixture and record.given else ledger.taken
    joined = [0] * (count - len(given))
    record = replace(record, given=[*given, *joined], in_epoch=in_epoch and [*in_epoch, *joined])
    return replace(ledger, carry=carry, rows=ledger.rows or 0, mixture=record)


def with_counts_of(
    settings: TokenSettings, before: Ledger, fresh: Ledger, growth: Growth
) -> Ledger:
    """A new epoch's shards, each where the last epoch left it."""
    old, count = Mixture(settings, before), len(fresh.shards)
    taken, passes, given = [0] * count, [0] * count, [0] * count
    retired, first_names, kept = [0] * len(before.shards), {}, {}
    rewritten: dict[int, int] = {}
    place_of = {name: place for place, name in enumerate(fresh.table.names)}
    found = successors(before.shards, fresh.shards, growth)
    for at, now in enumerate(found):
        if now is None:
            retired[at] = old.record.given[at]
            if (name := before.shards[at].name) in place_of and before.taken[at]:
                rewritten[place_of[name]] = at
            continue
        shard, place = before.shards[at], place_of[now.name]
        passes[place], given[place] = before.passes[at], old.record.given[at]
        if (first_name := before.first_names.get(at, shard.name)) != now.name:
            first_names[place] = first_name
        if (shard.tokens, shard.held_out) == (now.tokens, now.held_out):
            taken[place], kept[at] = before.taken[at], place
        elif before.taken[at]:  # its windows are others now, so it waits for the next pass
            taken[place] = now.windows(settings.seq_len)
    followed = {place_of[now.name] for now in found if now}
    for place in rewritten.keys() - followed:  # it may hold windows that this pass has served
        taken[place] = fresh.shards[place].windows(settings.seq_len)
        passes[place] = before.passes[rewritten[place]]
    ledger = replace(
        fresh,
        taken=taken,
        carry=[(kept[at], window) for at, window in before.carry if at in kept],
        first_names=first_names,
        rows=before.rows,
        first_epoch=before.first_epoch,
        passes=passes,
        mixture=replace(old.record, given=given, in_epoch=()),
        history=before.history.plus(before.table.names, retired),
    )
    return Mixture(settings, ledger).with_passes_continued()


def for_another_mix(
    before: TokenSettings, now: TokenSettings, epoch: int, ledger: Ledger
) -> Ledger:
    """From the ledger between two rounds. Shards keep their counts, and sources theirs by key."""
    if before.mix:
        ledger = Mixture(before, as_mixture(before, epoch, ledger)).without_carry()
    else:
        ledger = replace(ledger, taken=ledger.dealt().tolist(), carry=())
    may_repeat = bool(now.mix) and now.exhausted == "repeat"
    if before.mix and (not now.mix or may_repeat != (before.exhausted == "repeat")):
        ledger = Mixture(before, ledger).for_other_rule(may_repeat=may_repeat)
    if not now.mix:
        uncounted = (ledger.dealt() - np.array(ledger.taken, np.int64)).tolist()
        return replace(
            ledger, mixture=None, history=ledger.history.plus(ledger.table.names, uncounted)
        )
    record = new_record(len(now.sources))
    if old := ledger.mixture:

        def by_key(values: Sequence[int]) -> list[int]:
            known = dict(zip(before.sources, values, strict=True))
            return [known.get(key, 0) for key in now.sources]

        retired, repeats = by_key(old.retired), by_key(old.repeats)
        record = replace(
            record, given=old.given, retired=retired, repeats=repeats, in_epoch=old.in_epoch
        )
    return replace(ledger, mixture=record)


def _given_by_plain_stream(ledger: Ledger, seq_len: int) -> list[int]:
    """A state of format 2 has no history of its earlier epochs, but they read all shards alike."""
    windows, dealt = ledger.table.windows(seq_len), ledger.dealt()
    unknown = max(0, (ledger.rows or 0) - sum(dealt.tolist()) - ledger.history.rows().total())
    return list((dealt + apportion(windows, sum(windows.tolist()), unknown, 0)).tolist())

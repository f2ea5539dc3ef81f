"""What a mixture owes its sources: whole passes, and their shares.

Time is counted in the job's rows. These judges are told of shards and rows as plain values, so
they serve for real daemons and for the planners alone.
"""

import itertools
from collections import Counter, defaultdict
from typing import NamedTuple

MOST_CARRIED = 8
"""So many rows of a round may have been drawn by the round before, from the shards as they were."""
_MOST_OWED = 6
"""A source is within two rows of its share as a round ends, and within one more inside a round.
It may go from that far ahead to that far behind."""


class Extent(NamedTuple):
    """A shard as a round reads it."""

    name: str
    windows: range
    """The first token of each."""


class PassJudge:
    """No window comes twice until its source has been read through.

    A trainer cannot see where a pass begins, so this checks two things that follow wherever it does:

    - When a window comes again, every window of its source has come.
    - From one time that a window comes to the next time but one there is a whole pass, so every
      window of its source has come in between.

    A window is held against the shards that have shared its source, with the same windows, since it came.
    """

    def __init__(self):
        self._now, self._epoch, self._rule, self._stride = 0, None, None, 0
        self._start_afresh()

    def begin_step(self, rule, epoch, stride, extents):
        """`extents` has the shards that can be told apart, each by something that a rename keeps."""
        before = self._rule or rule
        if epoch != self._epoch:
            if not (before.stages and rule.stages):  # an epoch with no mix takes its shards afresh
                self._start_afresh()
            elif not (before.may_repeat and rule.may_repeat):
                self._last_steps.append((self._now, max(stride, self._stride) - 1))
        if before.may_repeat and not rule.may_repeat:
            self._passes_given_up = self._now
        if (rule, extents) != (self._rule, self._extents):
            self._regroup(rule, extents)
        self._epoch, self._rule, self._stride = epoch, rule, stride

    def judge(self, shard, window):
        if shard in self._extents:
            times = self._times[shard][window]
            if times and self._rule.stages:
                self._require_a_pass(shard, window, times)
            times.append(self._now)
        self._now += 1

    def _start_afresh(self):
        self._extents, self._names, self._times = {}, set(), {}
        self._together = {}
        """For each pair of shards that are in one source, since when."""
        self._joined_at_once = set()
        """The shards that have not had to sit out a pass, as a changed or rewritten one may."""
        self._last_steps = []
        """When an epoch left out its last partial step, and the most rows that this can have had."""
        self._passes_given_up = 0
        """When repeats were last forbidden, which ends each pass that had begun to repeat."""

    def _regroup(self, rule, extents):
        since = self._now + (MOST_CARRIED if self._names else 0)
        steady = set()
        for shard, extent in extents.items():
            before = self._extents.get(shard)
            if before == extent or (before and _is_only_renamed(before, extent, rule)):
                steady.add(shard)
                continue
            if shard in self._times or extent.name in self._names:
                self._joined_at_once.discard(shard)
            else:
                self._joined_at_once.add(shard)
            self._times[shard] = defaultdict(list)
        sources = {shard: rule.source_of(extent.name) for shard, extent in extents.items()}
        self._together = {
            pair: self._together.get(pair, since) if steady.issuperset(pair) else since
            for pair in itertools.product(extents, repeat=2)
            if sources[pair[0]] == sources[pair[1]]
        }
        self._extents = extents
        self._names |= {extent.name for extent in extents.values()}

    def _require_a_pass(self, shard, window, times):
        never, not_since = [], []
        has_whole_pass = len(times) > 1 and times[-2] >= self._passes_given_up
        for other, extent in self._extents.items():
            since = self._together.get((shard, other), self._now)
            for start in extent.windows:
                came = self._times[other].get(start)
                if since <= times[-1] and other in self._joined_at_once and not came:
                    never.append((extent.name, start))
                if has_whole_pass and since <= times[-2] and (came or [-1])[-1] < times[-2]:
                    not_since.append((extent.name, start))
        where = f"{self._extents[shard].name} at {window}"
        assert len(never) <= self._left_out_since(0), (
            f"a window comes again before its source is read through: {where}, before {never}"
        )
        assert not not_since or len(not_since) <= self._left_out_since(times[-2]), (
            f"a pass leaves out windows: {where} comes thrice without {not_since}"
        )

    def _left_out_since(self, time):
        return max((rows for when, rows in self._last_steps if when >= time), default=0)


def _is_only_renamed(before, now, rule):
    """A shard that is renamed out of every source loses the rows that were carried from it."""
    return before.windows == now.windows and rule.source_of(now.name) is not None


class ShareJudge:
    """A source that has a shard to read gets its share, unless it may be dropped."""

    def __init__(self):
        self._spell, self._rows, self._owed = None, 0, Counter()

    def judge(self, rule, circumstances, weights, filled, source):
        """One row, from `source`. Shares count anew whenever any other argument changes."""
        if (spell := (rule, circumstances, weights, filled)) != self._spell:
            self._spell, self._rows, self._owed = spell, 0, Counter()
        self._rows += 1
        if self._rows <= MOST_CARRIED or rule.exhausted == "drop":
            return
        for key in filled & weights.keys():
            share = weights[key] / sum(weights.values())
            self._owed[key] = max(0, self._owed[key] + share - (key == source))
            assert self._owed[key] <= _MOST_OWED, f"a source does not get its share: {key}"

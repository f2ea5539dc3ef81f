"""Weights for sets, and changes within an epoch, on the planner alone. A sample is (set, row)."""

import hashlib
from collections import Counter
from itertools import islice
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import settings as examples
from hypothesis import strategies as st

from shardfeed.protocol.streams.calibration.handover import end_part, order_after
from shardfeed.protocol.streams.calibration.ledger import EpochPart
from shardfeed.protocol.streams.calibration.plan import EpochPlan
from shardfeed.protocol.streams.calibration.settings import CalibrationSettings
from shardfeed.protocol.streams.world import World

sizes = st.fixed_dictionaries(dict.fromkeys("abc", st.integers(1, 40)))
weighted = st.dictionaries(
    st.sampled_from("abc"), st.sampled_from([0, 0.5, 1, 3]), min_size=1
).filter(lambda mix: any(mix.values()))
listed = st.lists(st.sampled_from("abc"), min_size=1, unique=True)
budgets = st.sampled_from([1, 30, 100])
windows = st.sampled_from([1, 7, 30, 65_536])


class Epoch:
    def __init__(self, sizes, sort_window=65_536, length_of=lambda rows: rows * 7 % 23 + 1):
        self._sizes, self._sort_window, self._length_of = sizes, sort_window, length_of
        self._ended, self.batches, self.is_over = None, [], False

    def take(self, sets, budget, steps=None, world_size=1):
        """Go on from where the last call stopped, under these settings. Return the new samples."""
        weights = list(sets.values()) if isinstance(sets, dict) else None
        settings = CalibrationSettings(list(sets), budget, 0, self._sort_window, 1, weights)
        samples = self._samples(settings)
        plan = EpochPlan(settings, order_after(self._ended, 0, samples), samples.measure)
        if not plan.order.windows:
            self.is_over = True
            return []
        ranks = [islice(plan.deal(0, 0, World(r, world_size)), steps) for r in range(world_size)]
        before = len(self.samples)
        dealt = [one for step in zip(*ranks, strict=True) for one in step]
        for (window, start, stop), weight, *_ in dealt:
            assert (stop - start) * window.lengths[start] <= budget or stop - start == 1
            rows = window.details[:, start:stop].T.tolist()
            self.batches += [[(settings.sets[at], row) for at, row in rows]] if weight else []
        if dealt:
            _, _, block, offset, self.is_over = dealt[-1]
            self._ended = end_part(self._ended, EpochPart(settings, 0, "", block, offset), samples)
        return self.samples[before:]

    @property
    def samples(self):
        return [sample for batch in self.batches for sample in batch]

    def counted(self):
        return self._ended.handover.dealt if self._ended else Counter()

    def _samples(self, settings):
        own = [self._sizes[name] for name in settings.sets]
        firsts = np.cumsum([0, *own])

        def measure(samples, _):
            owners = np.searchsorted(firsts, samples, side="right") - 1
            rows = samples - firsts[owners]
            return self._length_of(rows), np.stack([owners, rows])

        return SimpleNamespace(settings=settings, sizes=own, measure=measure)


def times_read(samples, sizes, name):
    counts = Counter(samples)
    return [counts[name, row] for row in range(sizes[name])]


@pytest.mark.slow
@given(sizes, weighted, budgets, windows, st.integers(1, 4))
def test_shares_hold_and_the_slowest_set_is_read_once(sizes, mix, budget, window, world_size):
    samples = Epoch(sizes, window).take(mix, budget, world_size=world_size)
    times = {name: times_read(samples, sizes, name) for name in mix}
    for name, weight in mix.items():
        assert abs(sum(times[name]) - len(samples) * weight / sum(mix.values())) < 2
        assert max(times[name]) - min(times[name]) <= 1
        assert min(times[name]) >= 1 if weight else max(times[name]) == 0
    assert any(set(own) == {1} for own in times.values())


@pytest.mark.slow
@examples(max_examples=50)
@given(
    sizes, weighted | listed, windows, st.lists(st.tuples(budgets, st.integers(0, 4)), max_size=5)
)
def test_other_budgets_give_the_same_samples(sizes, sets, window, changes):
    epoch = Epoch(sizes, window)
    for world_size, (budget, steps) in enumerate([*changes, (100, None)], 1):
        if not epoch.is_over:
            epoch.take(sets, budget, steps, world_size)
    assert sorted(epoch.samples) == sorted(Epoch(sizes, window).take(sets, 100))


@pytest.mark.slow
@examples(max_examples=60)
@given(
    sizes,
    windows,
    st.lists(st.tuples(weighted | listed, budgets, st.integers(0, 3)), max_size=5),
    weighted | listed,
)
def test_other_sets_and_weights_leave_none_unread_and_repeat_none_early(
    sizes, window, changes, last
):
    epoch = Epoch(sizes, window)
    for sets, budget, steps in [*changes, (last, 100, None)]:
        if epoch.is_over:
            return
        before = Counter(epoch.samples)
        new = epoch.take(sets, budget, steps)
        assert epoch.counted() == Counter(name for name, _ in epoch.samples)
        if isinstance(sets, dict):
            assert all(sets[name] for name, _ in new)
        else:
            assert not any(before[sample] for sample in new)
    for name in last:
        if isinstance(last, list) or last[name]:
            assert min(times_read(epoch.samples, sizes, name)) >= 1
    if isinstance(last, dict):
        for name, count in Counter(name for name, _ in new).items():
            assert abs(count - len(new) * last[name] / sum(last.values())) < 2


@pytest.mark.parametrize("order", [("ab", "weights"), ("weights", "ab"), ("weights", "weights")])
def test_a_set_that_sets_the_pace_is_still_read_exactly_once(order):
    sizes, epoch = {"a": 300, "b": 20}, Epoch({"a": 300, "b": 20}, 64)
    first, second = (
        {"a": n, "b": 1} if one == "weights" else list(one) for n, one in enumerate(order, 1)
    )
    epoch.take(first, 100, 11)
    epoch.take(second, 100)
    assert set(times_read(epoch.samples, sizes, "a")) == {1}


def test_without_weights_the_rest_has_no_sample_that_a_later_pass_has_dealt():
    epoch = Epoch({"a": 200, "b": 200})
    first = epoch.take({"a": 3, "b": 1}, 300, 9)
    rest = epoch.take(["a", "b"], 300)
    assert sorted([*set(first), *rest]) == [(name, row) for name in "ab" for row in range(200)]


def test_repeats_are_spread_over_the_epoch_and_batches_stay_full():
    lengths = np.clip(np.random.default_rng(0).lognormal(4, 0.9, 100_000).astype(int), 3, 2000) + 3
    epoch = Epoch({"a": 100_000, "b": 25_000}, length_of=lengths.take)
    samples = epoch.take({"a": 1, "b": 1}, 10_000)
    for quarter in np.array_split(np.array(samples), 4):
        rows = quarter[quarter[:, 0] == "b", 1]
        assert len(set(rows)) > 0.97 * 25_000
    assert sum(lengths[row] for _, row in samples) > 0.97 * 10_000 * len(epoch.batches)
    assert np.mean([len({name for name, _ in batch}) == 2 for batch in epoch.batches]) > 0.95


def test_the_order_never_changes():
    epoch = Epoch({"a": 900, "b": 70, "c": 200}, 300)
    epoch.take(["a", "b"], 200, 9)
    epoch.take({"a": 3, "b": 1, "c": 0.5}, 150, 20, 3)
    epoch.take({"a": 3, "b": 1, "c": 0.5}, 400)
    assert hashlib.sha256(repr(epoch.batches).encode()).hexdigest()[:16] == "19a4446c508319f5"

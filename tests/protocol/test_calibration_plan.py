"""How a calibration epoch is cut into batches and dealt to ranks, on the planner alone."""

import hashlib
from itertools import cycle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardfeed import StateError
from shardfeed.protocol.streams.calibration.order import EpochOrder
from shardfeed.protocol.streams.calibration.plan import EpochPlan, padded
from shardfeed.protocol.streams.calibration.settings import CalibrationSettings
from shardfeed.protocol.streams.world import World


def plan_of(lengths, batch_tokens=100, seed=0, sort_window=65_536, multiple=1, epoch=0):
    """A query is one token longer than a document."""
    lengths = np.array(lengths)
    chosen = CalibrationSettings(("s",), batch_tokens, seed, sort_window, multiple)
    return EpochPlan(
        chosen,
        EpochOrder(chosen, epoch, [len(lengths)]),
        lambda at, query: (lengths[at] + query, at[None]),
    )


def samples(dealt):
    window, start, stop = dealt.rows
    return window.details[0, start:stop].tolist()


def steps_of(plan, world, block=0, offset=0):
    ranks = [list(plan.deal(block, offset, World(rank, world))) for rank in range(world)]
    return list(zip(*ranks, strict=True))


def counted(steps):
    return [sample for step in steps for dealt in step if dealt.weight for sample in samples(dealt)]


cases = st.fixed_dictionaries(
    {
        "lengths": st.lists(st.integers(1, 80), min_size=1, max_size=120),
        "batch_tokens": st.integers(1, 400),
        "seed": st.integers(0, 2**32),
        "sort_window": st.sampled_from([3, 16, 50, 65_536]),
        "multiple": st.sampled_from([1, 8]),
    }
)


@given(cases, st.integers(1, 7))
def test_each_sample_comes_once_within_budget_on_equal_steps(case, world):
    steps = steps_of(plan_of(**case), world)
    assert sorted(counted(steps)) == list(range(len(case["lengths"])))
    for step in steps:
        assert len({dealt[2:] for dealt in step}) == 1
        total = len(counted([step]))
        for dealt in step:
            window, start, stop = dealt.rows
            width = padded(window.lengths[start:stop].max(), case["multiple"])
            assert (stop - start) * width <= case["batch_tokens"] or stop - start == 1
            if dealt.weight:
                assert dealt.weight == pytest.approx((stop - start) * world / total)
            else:
                assert total < world
                assert step is steps[-1]
    assert [step[0].last for step in steps] == [False] * (len(steps) - 1) + [True]


@settings(max_examples=25)
@given(
    cases.filter(lambda case: len(case["lengths"]) < 50),
    st.lists(st.integers(1, 4), min_size=2, max_size=4),
)
def test_resuming_at_every_step_in_any_world_loses_and_repeats_nothing(case, worlds):
    plan, everything = plan_of(**case), list(range(len(case["lengths"])))
    steps = steps_of(plan, worlds[0])
    for taken, step in enumerate(steps[:-1], 1):
        position = step[0].block, step[0].offset
        assert counted(steps_of(plan, worlds[0], *position)) == counted(steps[taken:])
        assert sorted(counted(steps[:taken] + steps_of(plan, worlds[1], *position))) == everything
    seen, position = [], (0, 0)
    for world in cycle(worlds):
        step = [next(plan.deal(*position, World(rank, world))) for rank in range(world)]
        seen, position = seen + counted([step]), step[0][2:4]
        if step[0].last:
            break
    assert sorted(seen) == everything


@pytest.mark.slow
@pytest.mark.parametrize("count", [700, 9000])
def test_1024_ranks(count):
    steps = steps_of(plan_of(np.arange(count) % 37 + 1), 1024)
    assert sorted(counted(steps)) == list(range(count))
    for step in steps:
        assert np.mean([dealt.weight for dealt in step]) == pytest.approx(1)


def test_a_short_step_halves_its_largest_batch_first():
    (step,) = steps_of(plan_of([1] * 13), 3)
    assert sorted(len(samples(dealt)) for dealt in step) == [3, 4, 6]


def test_batches_differ_between_epochs_even_when_no_lengths_are_equal():
    def batches(epoch):
        plan = plan_of(np.arange(1, 600, 3), 8000, epoch=epoch)
        return frozenset(frozenset(samples(step[0])) for step in steps_of(plan, 1))

    assert len({batches(epoch) for epoch in range(6)}) >= 4


def test_a_resume_plans_only_its_own_window():
    measured = []

    def measure(at, _):
        measured.append(len(at))
        return np.full(len(at), 10), at[None]

    chosen = CalibrationSettings(("s",), 100, 0, 1000, 1)
    plan = EpochPlan(chosen, EpochOrder(chosen, 0, [10**9]), measure)
    next(plan.deal(999_999, 5, World()))
    assert measured == [1000]


@pytest.mark.parametrize("position", [(1, 0), (0, 10_000)])
def test_a_cursor_past_the_epoch_is_refused(position):
    with pytest.raises(StateError, match="past the end"):
        next(plan_of([5] * 30).deal(*position, World()))


def test_the_order_never_changes():
    plan = plan_of(np.arange(5000) ** 2 % 211 + 1, 1000, seed=7, sort_window=2000, epoch=3)
    dealt = [one for step in steps_of(plan, 3) for one in step]
    order = [
        (samples(one), one.rows.window.is_query[slice(*one.rows[1:])].tolist()) for one in dealt
    ]
    assert hashlib.sha256(repr(order).encode()).hexdigest()[:16] == "9e4158c10552d131"

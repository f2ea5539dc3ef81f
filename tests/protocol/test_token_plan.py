"""Which windows each round of a plain token stream draws, on the planner alone."""

import hashlib
from collections import Counter
from dataclasses import replace
from itertools import islice
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardfeed.daemon.feeder.segments.tokens.join import join
from shardfeed.protocol.streams.cursor import Cursor
from shardfeed.protocol.streams.tokens.ledger import Ledger, read_ledger
from shardfeed.protocol.streams.tokens.plan import RoundPlan
from shardfeed.protocol.streams.tokens.settings import TokenSettings
from shardfeed.protocol.streams.tokens.shard import Shard
from shardfeed.protocol.streams.world import World

SEQ_LEN = 4


def shard(name, tokens, held_out=0, digest=None):
    return Shard(str(name), "<u2", 0, tokens, digest or str(name), held_out)


def joined(ledger, shards):
    growth = SimpleNamespace(has_grown=lambda *_: False, candidates=lambda _, new: [()] * len(new))
    after, changes = join(TokenSettings(SEQ_LEN, 1, 0, 1), ledger, shards, growth)
    return after, changes.warnings()


def plan_of(ledger, refresh, round_=0, seed=0):
    return RoundPlan(TokenSettings(SEQ_LEN, 1, seed, refresh), 0, round_, ledger)


def slots(plan, offset=0):
    return [tuple(slot) for piece in plan.draws(offset) for slot in piece.tolist()]


@pytest.mark.slow
@given(
    st.lists(st.tuples(st.integers(0, 200), st.integers(0, 60)), min_size=1, max_size=6),
    st.integers(1, 60),
    st.data(),
)
def test_each_window_comes_once_however_shards_land_and_rounds_end(sizes, refresh, data):
    shards = [shard(number, *size) for number, size in enumerate(sizes)]
    ledger, seen = Ledger(), []
    for round_ in range(10_000):
        ledger, _ = joined(ledger, shards[: round_ + 1])
        ledger = read_ledger(TokenSettings(SEQ_LEN, 1, 0, 1), Cursor(ledger=ledger.paged()))
        plan = plan_of(ledger, refresh, round_)
        whole = slots(plan)
        assert len(whole) == plan.slots
        if plan.ends_epoch and round_ >= len(shards):
            seen += whole
            break
        stop = data.draw(st.integers(min(1, plan.slots), plan.slots))
        assert slots(plan, stop) == whole[stop:]
        assert plan.shards_still_read(stop) == sorted({index for index, _ in whole[stop:]})
        seen += whole[:stop]
        ledger = plan.cut_short(stop) if data.draw(st.booleans()) else plan.completed(stop)
    assert sorted(seen) == [
        (at, w) for at, one in enumerate(shards) for w in range(one.windows(SEQ_LEN))
    ]


def test_the_mix_stays_even_to_the_end():
    ledger, _ = joined(
        Ledger(), [shard(n, size * SEQ_LEN + 1) for n, size in enumerate([7000, 2000, 1000])]
    )
    for round_ in range(10):
        plan = plan_of(ledger, 1000, round_)
        assert Counter(index for index, _ in slots(plan)) == {0: 700, 1: 200, 2: 100}
        assert 55 < sum(index == 0 for index, _ in slots(plan)[:100]) < 85
        ledger = plan.completed(plan.slots)
    assert plan.ends_epoch


@pytest.mark.slow
def test_a_round_of_many_blocks_can_be_entered_anywhere():
    ledger, _ = joined(Ledger(), [shard(n, 37_001 * n + 9) for n in range(7)])
    plan = plan_of(ledger, 10**9)
    whole = slots(plan)
    assert len(set(whole)) == len(whole) == sum(one.windows(SEQ_LEN) for one in ledger.shards)
    for offset in (1, 64_754, 65_536, 150_000, len(whole) - 1):
        assert slots(plan, offset) == whole[offset:]
        taken = Counter(index for index, _ in whole[:offset])
        assert list(plan.cut_short(offset).taken) == [taken[index] for index in range(7)]


def test_a_trillion_tokens_need_no_table():
    ledger, _ = joined(Ledger(), [shard(n, 10**8) for n in range(10_000)])
    _carried, draws = islice(plan_of(ledger, 2**36).draws(2**35), 2)
    assert len(draws) < 100_000
    assert len(np.unique(draws[:, 0])) == 10_000


@pytest.mark.parametrize(
    ("now", "live", "warning"),
    [
        ([shard("a", 100, 10)], True, None),
        ([shard("a", 100, 30)], True, "may train on"),
        ([shard("a", 100, 10, "other")], False, "gone or changed"),
        ([], False, "gone or changed"),
    ],
)
def test_a_shard_keeps_its_entry_for_the_epoch(now, live, warning):
    before = replace(joined(Ledger(), [shard("a", 100, 10)])[0], taken=[3], carry=[(0, 1)])
    after, warnings = joined(before, now)
    assert (after.shards, after.taken, after.live) == (before.shards, [3], [live])
    assert len(after.carry) == live
    assert [warning in text for text in warnings] == ([True] if warning else [])


def test_the_order_never_changes():
    ledger, _ = joined(Ledger(), [shard(n, 10**n + 5, n) for n in range(2, 10)])
    order = slots(plan_of(ledger, 100_000, round_=2, seed=7))
    assert hashlib.sha256(repr(order).encode()).hexdigest()[:16] == "854e5242091d8cd3"


@pytest.mark.parametrize(("world_size", "batch_size"), [(2, 1), (3, 5), (512, 8)])
@pytest.mark.parametrize("offset", [0, 2, 65_000])
def test_a_rank_finds_its_own_slots_and_no_others(world_size, batch_size, offset):
    ledger, _ = joined(Ledger(), [shard(n, 100_001 * n + 9) for n in range(4)])
    ledger = replace(ledger, carry=[(3, 0), (2, 1), (1, 2)])
    plan = RoundPlan(TokenSettings(SEQ_LEN, batch_size, 0, 10**9), 0, 0, ledger)
    whole = np.concatenate(list(plan.draws(offset)))
    owners = np.arange(len(whole)) // batch_size % world_size
    for rank in (0, 1, world_size - 1):
        own = np.concatenate(list(plan.draws(offset, World(rank, world_size))))
        np.testing.assert_array_equal(own, whole[owners == rank])


def test_quotas_are_exact_where_their_products_pass_64_bits():
    ledger, _ = joined(Ledger(), [shard(n, (n << 40) * SEQ_LEN + 1) for n in (1, 3)])
    plan = plan_of(ledger, 2**36)
    assert plan.completed(plan.slots).taken == [2**34, 3 * 2**34]

"""The keyed permutations and coin flips from which every order is made."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from shardfeed.protocol.streams.shuffle import (
    coin_flips,
    derive_key,
    derive_keys,
    permutation,
    permute,
)

keys = st.integers(0, 2**64 - 1)


@given(st.integers(1, 3000), keys)
def test_every_element_comes_once(size, key):
    assert sorted(permutation(size, key).tolist()) == list(range(size))


@given(st.lists(st.tuples(st.integers(1, 2**44), keys), min_size=1, max_size=20))
def test_each_index_may_have_a_permutation_of_its_own(pairs):
    sizes, own_keys = np.array(pairs, np.uint64).T
    indices = (sizes // 2).astype(np.int64)
    alone = [permute(indices[at : at + 1], size, key)[0] for at, (size, key) in enumerate(pairs)]
    assert permute(indices, sizes, own_keys).tolist() == alone
    assert all(0 <= value < size for value, (size, _) in zip(alone, pairs, strict=True))


def test_the_order_is_not_a_stride():
    order = permutation(100_000, derive_key("a"))
    assert len(set((np.diff(order) % 100_000).tolist())) > 60_000
    assert abs(np.corrcoef(order[:-1], order[1:])[0, 1]) < 0.02
    assert abs(np.corrcoef(order, np.arange(100_000))[0, 1]) < 0.02


def test_any_element_can_come_first_in_a_small_permutation():
    counts = np.bincount([permutation(7, derive_key(key))[0] for key in range(2100)])
    assert counts.min() > 230
    assert counts.max() < 370


def test_neighbouring_seeds_share_no_epoch():
    assert len({derive_key(seed, epoch) for seed in range(30) for epoch in range(30)}) == 900


def test_coin_flips_are_fair_and_independent():
    first, second = (coin_flips(np.arange(100_000), derive_key(epoch)) for epoch in range(2))
    for flips in (first, first == second, first[1:] == first[:-1]):
        assert abs(flips.mean() - 0.5) < 0.01


@given(st.lists(st.text(st.characters())))
def test_many_keys_at_once_are_the_keys_one_by_one(names):
    assert derive_keys(("a", 1), names).tolist() == [derive_key("a", 1, name) for name in names]

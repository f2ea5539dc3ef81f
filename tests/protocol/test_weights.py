"""Dividing rows among sources by their weights."""

from fractions import Fraction

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from shardfeed.protocol.streams.weights import interleaving, quotas, rows_until, whole_weights

weights = st.lists(
    st.sampled_from([0, 1, 3, 1000, 0.1, 1e-9, 5e-324, 1e300]) | st.floats(0, 100),
    min_size=1,
    max_size=30,
).filter(any)


@given(weights, st.lists(st.sampled_from([1, 1, 2, 7, 16, 1000]), min_size=1, max_size=60))
def test_each_source_stays_within_a_row_of_its_share_in_rounds_of_any_size(given_weights, rounds):
    whole, counts = whole_weights(given_weights), [0] * len(given_weights)
    exact = [Fraction(weight) / sum(map(Fraction, given_weights)) for weight in given_weights]
    for rows in rounds:
        drawn = quotas(whole, counts, rows, {})
        assert (sum(drawn), min(drawn) >= 0) == (rows, True)
        counts = [count + more for count, more in zip(counts, drawn, strict=True)]
        assert all(abs(c - share * sum(counts)) < 1 for c, share in zip(counts, exact, strict=True))


@given(st.lists(st.tuples(st.integers(1, 50), st.integers(1, 40)), min_size=1, max_size=8))
def test_the_first_source_that_is_due_gets_exactly_what_it_has(sources):
    whole, sizes = zip(*sources, strict=True)
    zeros = [0] * len(sizes)
    due = rows_until(whole, zeros, sizes)
    first = min(due, key=due.get)
    drawn = quotas(whole, zeros, due[first], dict(enumerate(sizes)))
    assert (sum(drawn), drawn[first]) == (due[first], sizes[first])
    assert all(more <= size for more, size in zip(drawn, sizes, strict=True))


def test_a_source_that_fell_behind_catches_up_within_the_round():
    assert quotas([1, 1, 1], [0, 0, 30], 4, {}) == [2, 2, 0]


def test_interleaving_keeps_the_shares_at_every_step_and_on_every_rank():
    counts = [40_000, 20_000, 4_000, 1_536]
    order = interleaving(counts, 7)
    sources = np.repeat(np.arange(4), counts)[order]
    for source, count in enumerate(counts):
        own = sources == source
        assert (np.diff(order[own]) == 1).all()
        assert np.abs(np.cumsum(own) - np.arange(1, 65_537) * count / 65_536).max() < 3
    even = np.repeat([0, 1], 4000)[interleaving([4000, 4000], 7)]
    assert 0.45 < even[::2].mean() < 0.55

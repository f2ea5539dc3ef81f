"""Token mixtures, on the planners alone. A shard's name begins with its source's letter."""

import hashlib
import math
from collections import Counter
from dataclasses import replace
from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import settings as examples
from hypothesis import strategies as st

from shardfeed import NotReadyError, UsageError
from shardfeed.daemon.feeder.segments.tokens.rounds import TokenSegments
from shardfeed.protocol.streams.tokens.kind import KIND
from shardfeed.protocol.streams.tokens.settings import MAX_SOURCES, MAX_STAGES, sources_of
from tests.support.planning import SEQ_LEN, PlannedJob, settings_of

KEYS = "a*", "b*", "c*"
corpora = st.fixed_dictionaries(
    {name: st.integers(1, 12) for name in ("a0", "b0", "c0")},
    optional={name: st.integers(0, 12) for name in ("a1", "a2", "b1", "z0")},
)
mixes = st.fixed_dictionaries(dict.fromkeys(KEYS, st.sampled_from([0, 0.3, 1, 2, 7]))).filter(
    lambda mix: any(mix.values())
)
rounds = st.sampled_from([1, 3, 16, 400])
few_examples = examples(max_examples=20)


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("store")
    return lambda *arguments: PlannedJob(folder, *arguments)


def windows_of(corpus, letter):
    return sorted((n, w) for n, size in corpus.items() if n[0] == letter for w in range(size))


def passes_of(rows, corpus, letter):
    own, size = [row for row in rows if row[0][0] == letter], len(windows_of(corpus, letter))
    return [own[first : first + size] for first in range(0, len(own), size)]


def require_whole_passes(rows, corpus):
    for letter in "abc":
        for one in passes_of(rows, corpus, letter):
            assert len(set(one)) == len(one)
            assert set(one) <= set(windows_of(corpus, letter))
    assert not [row for row in rows if row[0][0] == "z"]


def require_shares(rows, mix):
    counts, total = Counter(name[0] for name, _ in rows), sum(map(Fraction, mix.values()))
    for key, weight in mix.items():
        assert abs(counts[key[0]] - Fraction(weight) / total * len(rows)) <= (2 if weight else 0)


@pytest.mark.slow
@few_examples
@given(corpora, mixes, rounds)
def test_shares_hold_at_each_rounds_end_and_passes_go_on_across_epochs(job, corpus, mix, refresh):
    one = job(corpus, settings_of(mix, refresh=refresh))
    first = one.take(epochs=1)
    passes = [passes_of(first, corpus, key[0]) for key, weight in mix.items() if weight]
    assert all(sorted(own[0]) == windows_of(corpus, own[0][0][0][0]) for own in passes)
    assert min(map(len, passes)) == 1
    one.take(200, epochs=3)
    require_whole_passes(one.rows, corpus)
    for end in one.round_ends:
        require_shares(one.rows[:end], mix)


@pytest.mark.slow
@few_examples
@given(
    corpora, mixes, rounds, st.lists(st.tuples(st.integers(1, 3), st.integers(1, 3)), min_size=1)
)
def test_a_resume_at_every_step_in_any_shape_keeps_the_order(job, corpus, mix, refresh, shapes):
    corpus = {name: 9 * size for name, size in corpus.items()}
    settings = settings_of(mix, refresh=refresh)
    resumed = job(corpus, settings)
    for batch_size, world_size in (shapes * 12)[:12]:
        resumed.resume(replace(settings, batch_size=batch_size), world_size)
        resumed.take(1, epochs=99)
    assert resumed.rows == job(corpus, settings).take(len(resumed.rows), epochs=99)


@few_examples
@given(
    corpora, rounds, st.lists(st.tuples(mixes, st.integers(0, 9), st.integers(1, 3)), max_size=6)
)
def test_changes_of_weights_lose_and_repeat_nothing(job, corpus, refresh, changes):
    corpus = {name: 3 * size for name, size in corpus.items()}
    one = job(corpus, settings_of(dict.fromkeys(KEYS, 1), refresh=refresh))
    for mix, steps, world_size in changes:
        is_other = settings_of(mix).mix != one.settings.mix
        one.resume(settings_of(mix, refresh=refresh), world_size)
        start, one.round_ends = len(one.rows), []
        rows = one.take(steps, epochs=99)
        if is_other:
            assert all(mix[f"{name[0]}*"] for name, _ in rows)
        if is_other and world_size == 1:
            for end in one.round_ends:
                require_shares(one.rows[start:end], mix)
    require_whole_passes(one.rows, corpus)
    counts = Counter(name[0] for name, _ in one.rows)
    assert {k[0]: v["tokens"] for k, v in one.progress().items() if v["tokens"]} == {
        letter: count * SEQ_LEN for letter, count in counts.items()
    }


@pytest.mark.slow
@few_examples
@given(corpora, rounds, st.lists(st.tuples(st.none() | mixes, st.integers(0, 4)), max_size=6))
def test_a_plain_stream_may_become_a_mixture_and_back(job, corpus, refresh, changes):
    corpus = {name: 100 + size for name, size in corpus.items()}
    one = job(corpus, settings_of(None, refresh=refresh), 3)
    for mix, steps in changes:
        one.take(steps)
        one.resume(settings_of(mix, refresh=refresh))
    one.resume(settings_of(None, refresh=refresh), 1)
    one.take(60)
    assert len(set(one.rows)) == len(one.rows)
    assert one.progress()["*"]["tokens"] == len(one.rows) * SEQ_LEN


def test_what_a_plain_stream_left_is_what_its_mixture_reads(job):
    corpus = {"a0": 20, "a1": 9, "b0": 31}
    one = job(corpus, settings_of(None), 3)
    one.take(5)
    one.resume(settings_of({"a*": 5, "b*": 1}, exhausted="drop"), 1)
    one.take()
    assert sorted(one.rows) == windows_of(corpus, "a") + windows_of(corpus, "b")
    assert one.progress() == {
        "a*": {"tokens": 29 * SEQ_LEN, "passes": 1.0},
        "b*": {"tokens": 31 * SEQ_LEN, "passes": 1.0},
    }


@few_examples
@given(corpora, mixes, rounds, st.sampled_from(["drop", "stop"]))
def test_drop_and_stop_repeat_nothing_in_an_epoch(job, corpus, mix, refresh, exhausted):
    one = job(corpus, settings_of(mix, refresh=refresh, exhausted=exhausted))
    for epochs in (1, 2):
        rows = one.take(epochs=epochs)
        assert len(set(rows)) == len(rows)
        are_whole = [
            set(windows_of(corpus, k[0])) <= set(rows) for k, weight in mix.items() if weight
        ]
        assert all(are_whole) if exhausted == "drop" else any(are_whole)
        if exhausted == "stop":
            require_shares(one.rows, mix)


@pytest.mark.slow
@few_examples
@given(
    corpora, st.lists(st.tuples(st.integers(1, 90), mixes), min_size=1, max_size=3), mixes, rounds
)
def test_each_stage_begins_at_its_row(job, corpus, later, first, refresh):
    stages = [(0, first)]
    for tokens, mix in later:
        stages.append((stages[-1][0] + tokens, mix))
    one = job(corpus, settings_of(stages, refresh=refresh))
    one.take(epochs=1)
    starts = [math.ceil(tokens / SEQ_LEN) for tokens, _ in stages]
    assert len(one.rows) > starts[-1]
    for (_, mix), start, stop in zip(stages, starts, [*starts[1:], len(one.rows)], strict=True):
        require_shares(one.rows[start:stop], mix)
    require_whole_passes(one.rows, corpus)


def test_stages_count_on_across_epochs(job):
    stages = [(0, {"a*": 1}), (25 * SEQ_LEN, {"b*": 1})]
    one = job({"a0": 10, "b0": 10}, settings_of(stages, exhausted="stop"))
    assert "".join(name[0] for name, _ in one.take(epochs=3)) == "a" * 25 + "b" * 10


def test_a_tiny_share_is_not_starved_and_each_pass_has_a_new_order(job):
    corpus, mix = {"a0": 30, "b0": 1000}, {"a*": 1, "b*": 0.004}
    rows = job(corpus, settings_of(mix, batch_size=16)).take(125)
    assert sum(name == "b0" for name, _ in rows) in (7, 8)
    assert len({tuple(one) for one in passes_of(rows, corpus, "a")[:20]}) == 20


def test_a_shard_that_lands_joins_the_current_pass_and_one_that_goes_leaves_it(job):
    one = job({"a0": 20, "a1": 20, "b0": 500}, settings_of({"a*": 1, "b*": 1}, refresh=10))
    one.take(100)
    del one.windows["a1"]
    one.windows["a2"] = 15
    later = [row for row in one.take(200) if row[0][0] == "a"]
    begun = set([row for row in one.rows[:100] if row[0][0] == "a"][40:])
    now = windows_of(one.windows, "a")
    rest = sorted(set(now) - begun)
    assert sorted(later[: len(rest)]) == rest
    assert sorted(later[len(rest) :][:35]) == now


def test_a_shard_that_changes_source_keeps_its_count(job):
    corpus = {"a0": 10, "a1": 10, "b0": 300}
    one = job(corpus, settings_of({"a*": 1, "b*": 1}))
    one.take(48)
    one.resume(settings_of({"a0": 1, "*": 0}))
    one.take(16, epochs=9)
    assert set(Counter(row for row in one.rows if row[0] == "a0").values()) <= {2, 3}
    assert one.progress()["a0"]["tokens"] == SEQ_LEN * sum(n == "a0" for n, _ in one.rows)


def test_a_stage_waits_for_a_source_that_has_never_had_a_shard(job):
    stages = [(0, {"a*": 1}), (8 * SEQ_LEN, {"a*": 1, "b*": 3})]
    one = job({"a0": 200}, settings_of(stages, refresh=8))
    one.take(8)
    assert ["later stage" in text and "'b*'" in text for text in one.warnings] == [True]
    with pytest.raises(NotReadyError, match=r"'b\*', which has never had a shard"):
        one.take(1)
    one.windows["b0"] = 50
    require_shares(one.take(16), stages[1][1])


def test_a_source_that_has_lost_its_shards_leaves_its_share_until_one_lands(job):
    stages = [(0, {"a*": 1}), (8 * SEQ_LEN, {"a*": 1, "b*": 3})]
    one = job({"a0": 200, "b0": 50}, settings_of(stages, refresh=8))
    one.take(8)
    del one.windows["b0"]
    assert {name for name, _ in one.take(8)} == {"a0"}
    assert "'b*' of mix has no shard to read" in one.warnings[-1]
    one.windows["b1"] = 50
    require_shares(one.take(16), stages[1][1])
    one.windows = {"z0": 5}
    with pytest.raises(NotReadyError, match="No source that has weight"):
        one.take(1)


def test_giving_up_an_epoch_starts_every_pass_again(job):
    one = job({"a0": 10, "b0": 40}, settings_of({"a*": 1, "b*": 1}))
    first = one.take(9)
    one.cursor = one.cursor.next_epoch(KIND.ledger_after_epoch(one.settings, one.cursor))
    one.resume()
    second = one.take(epochs=2)
    assert sorted(row for row in second if row[0] == "b0") == windows_of(one.windows, "b")
    assert second[:9] != first
    assert sum(source["tokens"] for source in one.progress().values()) == len(one.rows) * SEQ_LEN


@pytest.mark.parametrize(
    ("mix", "exhausted", "rows"),
    [
        ({"a*": 1}, "repeat", 104),
        ({"a0": 1}, "repeat", 104),
        ({"*": 1}, "drop", 160),
        (None, "repeat", 160),
    ],
)
def test_a_change_between_epochs_leaves_the_next_one_whole(job, mix, exhausted, rows):
    one = job({"a0": 101, "b0": 62}, settings_of({"a*": 8, "b*": 5}, 4, 400))
    one.take()
    assert one.cursor.ledger["carry_shard"]
    one.resume(settings_of(mix, 4, 400, exhausted=exhausted))
    assert len(one.take(epochs=2)) == pytest.approx(rows, abs=4)
    assert sum(source["tokens"] for source in one.progress().values()) >= rows * SEQ_LEN


def test_a_mixture_that_turns_plain_between_epochs_takes_its_shards_afresh(job):
    one = job({"a0": 9}, settings_of({"*": 1}, exhausted="drop"))
    one.take()
    one.resume(settings_of(None))
    assert one.cursor.ledger["name"] == []
    assert one.cursor.ledger["earlier"]["name"] == ["a0"]


def test_an_epoch_that_never_ends_has_a_length_all_the_same(job):
    one = job({"a0": 9, "b0": 9}, settings_of({"a*": 1e-30, "b*": 1}))
    one.take(1)
    assert 1 << 40 < TokenSegments(one.settings, None).steps_to_epochs_end(one.cursor, 1) < 1 << 62


def test_stages_that_have_no_count_to_go_by_say_so(job):
    one = job({"a0": 9}, settings_of([(0, {"*": 1}), (99, {"*": 2})]))
    one.cursor = one.cursor._replace(epoch=3)
    one.take(1, epochs=4)
    assert ["count from 0 again" in text for text in one.warnings] == [True]


def test_a_plain_stream_counts_no_row_that_was_carried_and_lost(job):
    one = job({"a0": 40, "b0": 40}, settings_of(None, batch_size=10))
    one.take(1)
    del one.windows["b0"]
    one.take(2)
    assert one.progress()["*"]["tokens"] == 30 * SEQ_LEN


def test_a_shard_belongs_to_the_first_key_that_matches_and_a_star_matches_last():
    names = "web/a.bin", "web/b.bin", "[x].bin", "x.bin", "cafe\u0301.bin", "rest.bin"
    keys = "*", "./web/b.bin", "web/*", "[x].bin", "caf\u00e9*"
    assert sources_of(names, keys).tolist() == [2, 1, 3, 0, 4, 0]
    assert sources_of(names, keys[1:]).tolist() == [1, 0, 2, 4, 3, 4]


def test_the_order_never_changes(job):
    corpus = {"a0": 700, "a1": 90, "b0": 13, "c0": 4000}
    stages = [(0, {"a*": 6, "b*": 3, "*": 0.1}), (4000, {"b*": 1, "*": 1})]
    rows = job(corpus, settings_of(stages, 50, 333)).take(40)
    assert hashlib.sha256(repr(rows).encode()).hexdigest()[:16] == "7477d9a479000739"


@pytest.mark.parametrize(
    ("mix", "complaint"),
    [
        ({"a*": -1}, r"weight of 'a\*' is -1.*from 0"),
        ({"a*": float("nan")}, "is nan"),
        ({"a*": float("inf")}, "is inf"),
        ({"a*": 10**400}, "finite"),
        ({"a*": "3"}, "is '3'"),
        ({"a*": True}, "is True"),
        ({"a*": 0, "b*": 0.0}, "no weight is above 0"),
        ({}, "no weight is above 0"),
        ({3: 1}, "key of mix must be a string"),
        ("a*", "neither weights nor stages"),
        ([], "neither weights nor stages"),
        ([("a*", 3)], "no count of tokens"),
        ([(0, 3)], "no dict of weights"),
        ([(5, {"a*": 1})], "Begin it at 0"),
        ([(0, {"a*": 1}), (9e9, {"a*": 1}), (1e9, {"a*": 1})], "1,000,000,000 tokens follows"),
        ([(0, {"a*": 1}), (float("nan"), {"a*": 1})], "begins at nan"),
        (dict.fromkeys(map(str, range(MAX_SOURCES + 1)), 1), "sources; the limit is 1,024"),
        ([(n, {"a*": 1}) for n in range(MAX_STAGES + 1)], "stages; the limit is 1,024"),
        ([(n, dict.fromkeys(map(str, range(300)), 1)) for n in range(300)], "limit is 65,536"),
    ],
)
def test_a_bad_mix_is_refused(mix, complaint):
    with pytest.raises(UsageError, match=complaint):
        settings_of(mix)

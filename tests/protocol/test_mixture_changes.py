"""Mixtures whose rule, keys or shards change in mid-run, on the planners alone."""

from collections import Counter

import pytest
from hypothesis import given
from hypothesis import settings as examples
from hypothesis import strategies as st

from shardfeed import UsageError
from shardfeed.protocol.streams.paged_ledger import PagedLedger
from tests.support.planning import SEQ_LEN, PlannedJob, settings_of

EVEN = {"a*": 1, "b*": 1}
corpora = st.fixed_dictionaries({name: st.integers(4, 14) for name in ("a0", "a1", "b0")})
mixes = st.sampled_from([EVEN, {"a*": 5, "b*": 1}, {"b*": 3, "a*": 1}, {"a*": 1, "b*": 0}])
rules = st.sampled_from(["repeat", "drop", "stop"])


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("store")
    return lambda *arguments: PlannedJob(folder, *arguments)


def of(letter, rows):
    return [row for row in rows if row[0][0] == letter]


@pytest.mark.parametrize("now", [settings_of(EVEN, exhausted="drop"), settings_of(None)])
def test_a_source_that_has_begun_to_repeat_gives_no_more_once_it_may_not(job, now):
    one = job({"a0": 10, "b0": 100}, settings_of(EVEN))
    one.take(26)
    one.resume(now)
    assert of("a", one.take()) == []
    assert sorted(of("b", one.rows)) == [("b0", window) for window in range(100)]
    assert len(set(one.take(epochs=2))) == 110


@pytest.mark.parametrize("world_size", [1, 3])
def test_stop_goes_on_with_a_pass_in_later_epochs(job, world_size):
    one = job({"a0": 30, "a1": 20, "b0": 12}, settings_of(EVEN, exhausted="stop"), world_size)
    epochs = [one.take(epochs=number) for number in range(1, 10)]
    assert [(len(rows), len(set(rows))) for rows in epochs] == [(24, 24)] * 9
    large = of("a", one.rows)
    assert len(set(large[:50])) == len(set(large[50:100])) == 50
    assert len({tuple(of("b", rows)) for rows in epochs}) == 9


def test_a_small_shard_keeps_up_with_a_source_that_wraps_around_under_stop(job):
    one = job({"a0": 18, "a1": 2, "b0": 11}, settings_of(EVEN, exhausted="stop"))
    rows = of("a", one.take(epochs=20))
    assert [len(set(rows[first:][:20])) for first in range(0, 200, 20)] == [20] * 10


@pytest.mark.slow
@examples(max_examples=60)
@given(
    corpora,
    st.sampled_from([1, 5, 400]),
    st.lists(
        st.tuples(st.none() | mixes, rules, st.integers(1, 3), st.integers(1, 25)), max_size=8
    ),
)
def test_any_series_of_changes_keeps_each_rule_and_the_count(job, corpus, refresh, changes):
    one, in_epoch = job(corpus, settings_of(EVEN, refresh=refresh)), {}
    for mix, exhausted, world_size, steps in changes:
        one.resume(settings_of(mix, refresh=refresh, exhausted=exhausted), world_size)
        for _ in range(steps):
            rows = one.take(1, epochs=999)
            seen = in_epoch.setdefault(one.epoch_of_last_step, set())
            if one.settings.exhausted != "repeat" or not mix:
                assert seen.isdisjoint(rows)
                assert len(set(rows)) == len(rows)
            seen.update(rows)
    for keys in (EVEN, {"a0": 1, "a1": 1, "b0": 1}):
        one.resume(settings_of(keys, refresh=refresh))
        counts = Counter(name if name in keys else f"{name[0]}*" for name, _ in one.rows)
        assert {key: told["tokens"] // SEQ_LEN for key, told in one.progress().items()} == {
            key: counts[key] for key in keys
        }


def test_progress_counts_what_each_shard_gave_before_it_landed_or_went(job):
    one = job({"a0": 20}, settings_of(None))
    one.take(epochs=2)
    one.windows = {"a1": 7, "b0": 30}
    one.take(epochs=3)
    del one.windows["a1"]
    one.windows["a2"] = 5
    one.resume(settings_of(EVEN))
    told = {key: source["tokens"] // SEQ_LEN for key, source in one.progress().items()}
    assert told == {"a*": 47, "b*": 30}


def test_a_rewritten_shard_joins_its_sources_next_pass(job):
    stages = [(0, EVEN), (10**9, {"a*": 1})]
    one = job({"a0": 10, "a1": 10, "b0": 900}, settings_of(stages, refresh=8))
    before = of("a", one.take(16))
    one.windows["a1"] = 12
    later, rest = of("a", one.take(120)), 10 - len(of("a", [r for r in before if r[0] == "a0"]))
    assert {name for name, _ in later[:rest]} == {"a0"}
    assert Counter(name for name, _ in set(later[rest:][:22])) == {"a0": 10, "a1": 12}
    assert "rejoins with its source's next pass" in one.warnings[0]


def test_a_shard_that_is_rewritten_between_epochs_waits_for_the_rest_of_its_pass(job):
    settings = settings_of({"a*": 1, "b*": 1}, exhausted="stop")
    one = job({"a0": 30, "a1": 30, "b0": 10}, settings)
    assert {name for name, _ in one.take()} == {"a0", "a1", "b0"}
    one.windows["a1"] = 31
    assert {name for name, _ in one.take(epochs=3)} == {"a0", "b0"}
    assert "a1" in {name for name, _ in one.take(epochs=4)}


@pytest.mark.parametrize("exhausted", ["repeat", "drop", "stop"])
def test_a_rewritten_shard_joins_at_once_if_its_source_has_nothing_else(job, exhausted):
    one = job({"a0": 30, "b0": 900}, settings_of(EVEN, refresh=8, exhausted=exhausted))
    one.take(16)
    for size in (31, 29):
        one.windows["a0"] = size
        assert len(set(of("a", one.take(40)))) == 20
    assert one.progress()["a*"]["tokens"] == 48 * SEQ_LEN


def test_the_trainer_hears_nothing_of_shards_that_it_does_not_read(job):
    one = job({"a0": 30, "z0": 9}, settings_of({"a*": 1}, refresh=8))
    one.take(8)
    del one.windows["z0"]
    one.take(8)
    assert one.warnings == []


def test_a_key_whose_shards_have_gone_is_told_the_names_that_are_there(job):
    one = job({"a0": 30, "b0": 30}, settings_of(None))
    one.take(4)
    del one.windows["b0"]
    one.resume(settings_of(EVEN))
    with pytest.raises(UsageError, match=r"'b\*' of mix matches no shard\. The names are a0\. "):
        one.take(1)


def test_validation_that_grows_into_a_source_of_an_earlier_mix_is_told(job):
    one = job({"a0": 30, "b0": 30, "z0": 30}, settings_of(EVEN, refresh=8))
    one.take(9)
    one.resume(settings_of({"a*": 1}, refresh=8))
    one.take(8)
    one.held_out.update(b0=40, z0=40)
    one.take(8)
    assert [warning.split(" than ")[0] for warning in one.warnings] == [
        "[val] now asks for more of b0"
    ]


def test_the_trainer_is_told_of_a_shard_that_was_read_with_no_mix_under_another_name(job):
    one = job({"a0": 30, "b0": 30}, settings_of(None, refresh=8))
    one.take()
    one.windows, one.digests = {"a0": 30, "z0": 30}, {"z0": "b0"}
    one.resume(settings_of({"a*": 1}, refresh=8))
    one.take(8, epochs=2)
    one.held_out["z0"] = 40
    one.take(8, epochs=2)
    assert [warning.split(" than ")[0] for warning in one.warnings] == [
        "[val] now asks for more of z0"
    ]


def test_the_trainer_is_told_of_an_unread_copy_of_a_shard_that_has_gone(job):
    one = job({"a0": 30, "a1": 30, "z0": 30}, settings_of({"a*": 1}, refresh=8))
    one.digests = {"z0": "a1"}
    one.take(8)
    del one.windows["a1"]
    one.held_out["z0"] = 40
    one.take(8)
    assert one.warnings[-1].startswith("[val] now asks for more of z0 ")


def test_rows_from_before_the_first_mix_still_count_when_their_shard_is_reserved(job):
    """The mixture does not read c0, but the job has trained on it."""
    one = job({"a0": 10, "b0": 10, "c0": 10}, settings_of(None))
    assert of("c", one.take(15))
    one.resume(settings_of(EVEN))
    one.held_out["c0"] = 1000
    one.take(1)
    assert any("now asks for more of c0" in warning for warning in one.warnings)


def test_a_first_mix_between_epochs_counts_the_epochs_that_a_new_stream_skipped(job):
    one = job({"a0": 30, "b0": 10}, settings_of(None))
    one.cursor = one.cursor._replace(epoch=1)
    one.take(epochs=2)
    one.resume(settings_of(EVEN))
    assert [source["passes"] for source in one.progress().values()] == [2, 2]


def test_a_shard_that_lands_after_a_state_of_format_2_has_not_repeated(job):
    """Such a state tells only that the source has repeated, which is not true of a new shard."""
    one = job({"a0": 30, "b0": 4}, settings_of(EVEN))
    one.take(12)
    one.resume(settings_of({"a*": 1, "b*": 2}, exhausted="drop"))
    stored = {name: value for name, value in one.cursor.ledger.items() if name != "mix_in_epoch"}
    one.cursor = one.cursor._replace(ledger=PagedLedger.of(stored))
    one.windows["b1"] = 5
    assert sorted(of("b", one.take())) == [("b1", window) for window in range(5)]

"""What refuses a new token stream, and what the same fault does to one that is under way."""

import numpy as np
import pytest

from shardfeed import NotReadyError, RejectedInputError
from shardfeed.daemon.jobs.shards.job import ShardsJob
from shardfeed.daemon.store.pins import Pins
from shardfeed.protocol import llmc
from shardfeed.protocol.streams.tokens.settings import TokenSettings
from shardfeed.protocol.streams.validation.settings import RUNS_PIN_KEY, ValidationSettings
from tests.support.building import mentions
from tests.support.subscribing import START, Subscriptions

WHOLE_EPOCH, SHORT_ROUNDS = TokenSettings(100, 1, 0, 10_000), TokenSettings(100, 1, 0, 60)
NO_SEPARATOR = np.arange(100, 900, dtype="<u4").tobytes()


def mixture(mix):
    return TokenSettings(100, 1, 0, 60, mix)


class Served:
    """A root with web.bin, whose default hold-out is a quarter of its tokens."""

    def __init__(self, root, start_jobs):
        self.root = root.configure(shards={"dtype": "uint32", "separator": 4})
        root.numbered_shard("web.bin", 0, 20_000)
        self.jobs = start_jobs(ShardsJob)

    def round(self, settings=WHOLE_EPOCH, cursor=START, run=None, unsettled=()):
        """Read one round, from the files and the configuration as they are now."""
        self.jobs.reload().refresh(unsettled=unsettled)
        return Subscriptions(self.jobs).read_round(settings, cursor, run)

    def pinned_version(self, run):
        return Pins(self.root / ".shardfeed").of(run, RUNS_PIN_KEY).get((0, 0))


@pytest.fixture
def served(root, start_jobs):
    return Served(root, start_jobs)


def test_a_rejected_shard_refuses_the_streams_that_would_read_it(served):
    served.root.land("tokenized/books.bin", NO_SEPARATOR)
    for settings in (WHOLE_EPOCH, mixture([(0, {"web*": 1}), (10**9, {"books*": 1})])):
        with pytest.raises(RejectedInputError, match=r"books\.bin.*never occurs.*shards\.exclude"):
            served.round(settings, run="job")
    assert not served.root.pin_files()
    assert served.round(mixture({"web*": 1, "books*": 0}))[:2] == ({"web.bin"}, "")


@pytest.mark.parametrize(
    "remedy",
    [{"shards": {"exclude": "books.bin"}}, {"val": {"reserved": "b*"}, "shards": {"index": False}}],
)
def test_a_rejected_shard_that_is_not_meant_for_training_refuses_nothing(served, remedy):
    served.root.configure(**remedy).land("tokenized/books.bin", NO_SEPARATOR)
    first = served.round()
    assert (first.shards, "books.bin" in first.warnings) == ({"web.bin"}, "val" in remedy)


def test_a_rejected_shard_that_is_reserved_refuses_since_its_copies_cannot_be_found(served):
    served.root.configure(val={"reserved": "b*"}).land("tokenized/books.bin", NO_SEPARATOR)
    with pytest.raises(RejectedInputError, match=r"reserved shards books\.bin are rejected"):
        served.round(mixture({"web*": 1}))


def test_a_shard_that_is_still_changing_is_not_rejected(served):
    served.root.land("tokenized/books.bin", NO_SEPARATOR[:-1])
    with pytest.raises(RejectedInputError, match="cut short"):
        served.round()
    served.root.land("tokenized/books.bin", NO_SEPARATOR[:-2])
    assert served.round(unsettled=["books.bin"])[:2] == ({"web.bin"}, "")
    with pytest.raises(NotReadyError, match=r"books\.bin is still being written"):
        served.round(mixture({"web*": 1, "books*": 1}), unsettled=["books.bin"])


def test_a_link_to_nothing_counts_as_rejected(served):
    (served.root / "tokenized/books.bin").symlink_to("unmounted/books.bin")
    with pytest.raises(RejectedInputError, match=r"books\.bin.*target is missing"):
        served.round()


def test_what_is_rejected_later_is_left_out_with_a_warning(served):
    first = served.round(SHORT_ROUNDS, run="job")
    served.root.land("tokenized/books.bin", NO_SEPARATOR)
    second = served.round(SHORT_ROUNDS, first.following, "job")
    following_rank = served.round(SHORT_ROUNDS, run="job")
    for one in (second, following_rank):
        assert one.shards == {"web.bin"}
        assert mentions(one.warnings, "goes on", "books.bin", "never occurs")


def test_the_trainer_hears_of_a_shard_that_looks_unfinished(served):
    tokens = served.root.numbered_shard("books.bin", 1, 20_000)
    served.root.land("tokenized/books.bin", tokens.tobytes() + bytes(20_000))
    assert mentions(served.round().warnings, "books.bin", "looks unfinished")


@pytest.mark.parametrize(
    ("reserved", "trained"), [([], {"web.bin", "web_val.bin"}), ("*_val.bin", {"web.bin"})]
)
def test_a_shard_named_as_validation_needs_val_reserved(served, reserved, trained):
    served.root.numbered_shard("web_val.bin", 1, 20_000)
    with pytest.raises(RejectedInputError, match=r"web_val\.bin.*val\.reserved = \[\]"):
        served.round()
    assert mentions(served.jobs.problems, "web_val.bin", "refused")
    assert served.round(mixture({"web.bin": 1})).shards == {"web.bin"}
    served.root.configure(val={"reserved": reserved})
    assert served.round()[:2] == (trained, "")
    assert served.jobs.problems == ""


def test_a_validation_shard_that_lands_later_is_left_out_until_the_key_is_set(served):
    first = served.round(SHORT_ROUNDS)
    served.root.numbered_shard("test/a.bin", 1, 20_000)
    second = served.round(SHORT_ROUNDS, first.following)
    assert second.shards == {"web.bin"}
    assert mentions(second.warnings, "test/a.bin", "val.reserved")
    served.root.configure(val={"reserved": []})
    assert "test/a.bin" in served.round(SHORT_ROUNDS, second.following).shards


@pytest.mark.parametrize("others", [True, False])
def test_a_state_that_reads_such_a_shard_finishes_its_epoch_with_it(served, others):
    served.root.configure(val={"reserved": []}).numbered_shard("val.bin", 1, 20_000)
    if not others:
        (served.root / "tokenized/web.bin").unlink()
    one = served.round(SHORT_ROUNDS)
    del served.root.sections["val"]
    served.root.configure()
    while one.following.epoch == 0:
        one = served.round(SHORT_ROUNDS, one.following)
        assert "val.bin" in one.shards
        assert mentions(one.warnings, "val.bin", "val.reserved")
    assert served.round(SHORT_ROUNDS, one.following).shards == {"web.bin" if others else "val.bin"}


def test_a_reserved_name_must_match_a_shard_and_a_glob_need_not(served):
    served.root.configure(val={"reserved": "benchmrk.bin"})
    with pytest.raises(RejectedInputError, match=r"val\.reserved names benchmrk\.bin"):
        served.round(mixture({"web*": 1}))
    served.root.configure(val={"reserved": "bench*"})
    assert mentions(served.round().warnings, "val.reserved", "matches bench*")


def test_the_default_holdout_may_take_half_of_what_a_stream_reads_and_no_more(served):
    served.root.numbered_shard("books.bin", 1, 10_000, every=200)
    assert served.round().shards == {"web.bin"}
    served.root.numbered_shard("poems.bin", 2, 200)
    with pytest.raises(RejectedInputError, match=r"in books\.bin \(10,000 of 10,000\), web\.bin"):
        served.round()
    assert served.round(mixture({"web*": 1})).shards == {"web.bin"}
    served.root.configure(val={"docs_per_source": 100})
    assert served.round().shards == {"web.bin"}


def test_reserved_shards_and_their_copies_do_not_count_towards_that_half(served):
    served.root.configure(val={"reserved": "bench.bin"})
    for name in ("bench.bin", "copy.bin"):
        served.root.numbered_shard(name, 1, 90_000)
    assert served.round().shards == {"web.bin"}


@pytest.mark.parametrize("pinned_round", [0, 1])
def test_a_run_name_whose_pins_read_a_reserved_shard_is_refused(served, pinned_round):
    cursor = served.round(SHORT_ROUNDS, run="job").following if pinned_round else START
    served.root.numbered_shard("bench.bin", 1, 20_000)
    later = served.round(SHORT_ROUNDS, cursor, "job").following
    served.root.configure(val={"reserved": "bench.bin"})
    with pytest.raises(RejectedInputError, match=r"train on bench\.bin.*new run name"):
        served.round(SHORT_ROUNDS, run="job")
    assert served.round(SHORT_ROUNDS, run="another").shards == {"web.bin"}
    assert served.round(SHORT_ROUNDS, later, "job").shards == {"web.bin"}


def test_the_first_round_pins_the_runs_validation_version(served):
    served.round(run="job")
    first = served.root.manifest["version"]
    served.root.numbered_shard("more.bin", 1, 20_000)
    served.round(run="later")
    assert served.pinned_version("job") == first != served.pinned_version("later")


def test_with_no_validation_data_the_version_is_pinned_once_there_is_some(served):
    served.root.configure(val={"sources": "late*"})
    first = served.round(SHORT_ROUNDS, run="job")
    assert served.pinned_version("job") is None
    served.root.numbered_shard("late.bin", 1, 20_000)
    served.round(SHORT_ROUNDS, first.following, "job")
    assert served.pinned_version("job") == served.root.manifest["version"]


def test_documents_begin_where_the_shards_put_their_separators(served):
    def land_llmc(name):
        tokens = np.roll(served.root.numbered_shard(name, 1, 20_000), 1)
        served.root.land(f"tokenized/{name}", llmc.header("uint32", len(tokens)) + tokens.tobytes())

    def starts_at_separators(one):
        rows = [step.arrays for step in one.steps]
        return {tuple(row["position_ids"][row["tokens"][:, :-1] == 4] == 0) for row in rows}

    every, only_llmc = (
        TokenSettings(100, 1, 0, 60, mix, documents=True) for mix in (None, {"llmc*": 1})
    )
    first = served.round(every)
    land_llmc("llmc.bin")
    with pytest.raises(RejectedInputError, match=r"after them in web\.bin but before them in llmc"):
        served.round(every)
    assert starts_at_separators(served.round(only_llmc)) == {(True, True)}
    second = served.round(every, first.following)
    assert (second.shards, starts_at_separators(second)) == ({"web.bin"}, {(False, False)})
    assert mentions(second.warnings, "llmc.bin", "no new shard of the other kind")


def test_a_new_stream_does_not_take_the_corpus_of_a_folder_that_is_no_longer_set(served):
    first = served.round(SHORT_ROUNDS)
    served.root.configure(shards={"dir": "typo"})
    with pytest.raises(RejectedInputError, match=r"shards\.dir.*typo"):
        served.round()
    assert mentions(
        served.round(SHORT_ROUNDS, first.following).warnings, "shards.dir", "still read"
    )


def test_a_new_stream_waits_for_a_folder_that_is_empty_now_and_pins_nothing(served):
    served.round()
    (served.root / "tokenized/web.bin").unlink()
    with pytest.raises(NotReadyError, match="holds no shard now"):
        served.round(run="job")
    served.root.numbered_shard("other.bin", 1, 20_000)
    assert served.round(run="job").shards == {"other.bin"}


def test_a_source_with_only_such_names_stays_with_a_state_that_reads_it(served):
    served.root.configure(val={"reserved": []}).numbered_shard("unit_test.bin", 1, 6000)
    settings = mixture({"web*": 15, "unit*": 1})
    one = served.round(settings)
    del served.root.sections["val"]
    served.root.configure()
    while one.following.epoch == 0:
        one = served.round(settings, one.following)
    assert served.round(settings, one.following).shards == {"web.bin", "unit_test.bin"}


def test_a_run_whose_pinned_validation_takes_most_tokens_needs_a_new_name(served):
    served.root.numbered_shard("web.bin", 0, 6000)
    with pytest.raises(RejectedInputError, match="more than half"):
        served.round(run="job")
    Subscriptions(served.jobs).open(ValidationSettings(100, 1), run="job")
    served.root.configure(val={"docs_per_source": 2})
    with pytest.raises(RejectedInputError, match=r"earlier validation version.*new run name"):
        served.round(run="job")
    assert len(served.round(run="another").steps) == 58


def test_a_val_bin_that_cannot_be_written_is_pinned_all_the_same(served):
    served.root.configure(val={"path": "file/val.bin"}).land("file", b"no folder")
    assert served.round(run="job").shards == {"web.bin"}
    assert served.pinned_version("job") == served.root.stored("val")[0].name
    assert "file" in served.jobs.problems

"""A default of `[shards]` applies only to shards that fit it. A value that is set is obeyed."""

from dataclasses import replace

import numpy as np
import pytest

from shardfeed.daemon.cli.init.command import init
from shardfeed.daemon.jobs.shards.contents.separator_position import first_of_each_series
from shardfeed.daemon.jobs.shards.job import ShardsJob
from shardfeed.daemon.problems import warning
from tests.support import shards
from tests.support.building import mentions
from tests.support.in_process import Jobs
from tests.support.root import SEP, documents, flat, val_of

DOCS = documents(1, 30, longest=300)
OPENED = [token for doc in DOCS for token in (SEP, *doc)]
PERCENT_SIGNS = [[*doc, SEP, 70] if number % 7 == 0 else doc for number, doc in enumerate(DOCS)]
GPT_2 = np.array(flat(PERCENT_SIGNS, 50256), "<u2").tobytes()


@pytest.fixture
def root(root):
    return root.configure(val={"docs_per_source": 100})  # or such short shards would be warned of


def as_raw(tokens, name="a.bin"):
    return {name: np.array(tokens, "<u2").tobytes()}


def readable(jobs):
    return [shard for shard, _ in surveys(jobs).readable()]


def separators_before(jobs):
    return {shard.name: survey.is_before for shard, survey in surveys(jobs).readable()}


def surveys(jobs):
    return jobs[ShardsJob].surveys


@pytest.mark.parametrize(
    "files", [{"a.bin": GPT_2}, shards.megatron(DOCS, ending=(50256,))], ids=["raw", "indexed"]
)
def test_the_default_separator_is_refused_and_the_same_value_set_is_obeyed(root, files):
    shards.put(root, files)
    with Jobs(root) as jobs:
        words = "a.bin", "likely separator is 50256", "Set shards.separator", "`shardfeed init`"
        assert mentions(jobs.run() or jobs.problems, *words)
        assert (root.val, readable(jobs)) == (None, [])
        root.configure(shards={"separator": SEP})
        jobs.reload().run()
        assert root.manifest["separator"] == SEP
        assert mentions(jobs.problems, "likely separator is 50256")
        assert "init" not in jobs.problems.replace(str(root), "")
        root.configure(shards={"separator": 50256})
        jobs.reload().run()
        assert (root.manifest["documents"], jobs.problems) == (len(DOCS), "")


def test_an_unfinished_shard_gives_no_head_by_a_default_that_it_contradicts(root):
    root.configure(val={"docs_per_source": 2}).land("tokenized/a.bin", GPT_2 + bytes(20_000))
    with Jobs(root) as jobs:
        jobs.run()
        assert root.val is None


def test_a_default_width_is_refused_with_init(root):
    root.shard("a.bin", DOCS, "<u4")
    with Jobs(root) as jobs:
        jobs.run()
        assert mentions(jobs.problems, 'Set shards.dtype = "uint32"', "`shardfeed init`")


def test_a_shard_that_val_does_not_match_is_not_judged(root):
    root.configure(val={"exclude": "a.bin"}).land("tokenized/a.bin", GPT_2)
    with Jobs(root) as jobs:
        jobs.run()
        assert (jobs.problems, len(readable(jobs))) == ("", 1)


@pytest.mark.parametrize(
    ("files", "head", "before"),
    [
        (shards.llmc(None, tokens=[60, 61, *OPENED]), DOCS[:5], True),
        (shards.llmc(None, tokens=OPENED), DOCS[:5], True),
        (shards.llmc(None, tokens=[*([60, *OPENED] * 40)[:99_999], SEP]), DOCS[:5], True),
        (shards.llmc(DOCS), DOCS[:5], False),
        (shards.megatron([[SEP, *doc] for doc in DOCS], ending=()), DOCS[:5], True),
        (shards.megatron(DOCS), DOCS[:5], False),
        (as_raw([SEP, *flat([[*doc, SEP] for doc in DOCS]), 60]), DOCS[:5], False),
    ],
    ids=["cut", "first", "cut by chance", "borrowed", "index before", "index after", "both ends"],
)
def test_a_stated_position_is_followed(root, files, head, before):
    shards.put(root.configure(val={"docs_per_source": 5}), files)
    with Jobs(root) as jobs:
        jobs.run()
        assert (root.val, jobs.problems) == (val_of(head), "")
        assert separators_before(jobs) == {"a.bin": before}


def test_a_position_that_is_set_is_obeyed_against_the_header(root):
    root.configure(shards={"separator_position": "after"}, val={"docs_per_source": 2})
    shards.put(root, shards.llmc(None, tokens=[60, 61, *OPENED]))
    with Jobs(root) as jobs:
        jobs.run()
        assert root.val == val_of([[60, 61], DOCS[0]])
        assert mentions(jobs.problems, "llm.c", 'separator_position = "before"')


@pytest.mark.parametrize("sources", ["*", "web_1.bin"])
def test_a_series_that_begins_with_a_separator_is_refused_until_the_position_is_set(root, sources):
    root.configure(val={"sources": sources})
    cut_within_a_document = [60, 61, *OPENED[len(DOCS[0]) + 1 :]]
    shards.put(root, as_raw(OPENED, "web_0.bin") | as_raw(cut_within_a_document, "web_1.bin"))
    with Jobs(root) as jobs:
        jobs.run()
        assert mentions(jobs.problems, "web_0.bin", 'position = "before"', "`shardfeed init`")
        root.configure(shards={"separator_position": "before"})
        jobs.reload().run()
        assert root.val.endswith(val_of(DOCS[1:-1]))
        assert (root.val[:2] != bytes([60, 0]), jobs.problems) == (True, "")


def test_such_a_shard_by_itself_gives_what_the_original_script_gives(root):
    shards.put(root, as_raw(OPENED, "web_0.bin"))
    with Jobs(root) as jobs:
        jobs.run()
        assert (root.val, jobs.problems) == (val_of(DOCS[:-1]), "")
        assert separators_before(jobs) == {"web_0.bin": True}


def test_init_looks_at_the_first_shard_of_each_series(root):
    (root / "shardfeed.toml").unlink()
    tokens = [token for doc in DOCS for token in (50256, *doc)]
    shards.put(root, as_raw(tokens, "web_val_000.bin"))
    for number in range(1, 70):
        shards.put(root, as_raw([60 + number, *tokens], f"web_train_{number:03}.bin"))
    init(root.path)
    assert 'separator_position = "before"' in (root / "shardfeed.toml").read_text()


@pytest.mark.parametrize("is_indexed", [False, True])
def test_text_with_no_separator_is_not_cut_at_a_punctuation_mark(root, is_indexed):
    marked = [[*doc, 0, 70, 0, 1, 71, 1, SEP, 72, SEP, 73] for doc in DOCS]
    raw = as_raw([token for doc in marked for token in doc])
    shards.put(root, shards.megatron(marked, ending=()) if is_indexed else raw)
    with Jobs(root) as jobs:
        jobs.run()
        assert mentions(jobs.problems, "ordinary token", "end-of-text id")
        assert root.val is None


def test_labels_of_16_bits_are_no_shard(root):
    labels = [label for doc in DOCS for label in (*[-100] * 20, *doc, SEP)]
    shards.put(root, {"labels.bin": np.array(labels).astype("<i2").tobytes()})
    with Jobs(root) as jobs:
        jobs.run()
        assert (root.val, readable(jobs)) == (None, [])
        assert "a loss mask" in jobs.problems


def test_a_later_shard_may_be_cut_just_before_a_separator(root):
    tokens, cut = flat(DOCS * 3), len(flat(DOCS)) - 1
    shards.put(root, as_raw(tokens[:cut], "web_9.bin") | as_raw(tokens[cut:-9], "web_10.bin"))
    with Jobs(root) as jobs:
        jobs.run()
        assert jobs.problems == ""
        assert separators_before(jobs) == {"web_9.bin": False, "web_10.bin": False}


def test_series_go_by_all_but_their_numbers():
    names = ["web_10.bin", "web_9.bin", "code/3/1.bin", "code/2/7.bin", "books.bin"]
    assert first_of_each_series(names) == {"web_9.bin", "code/2/7.bin", "books.bin"}


def test_a_reload_that_loses_the_setting_leaves_the_corpus_in_service(root):
    root.configure(shards={"separator": 50256}).land("tokenized/a.bin", GPT_2)
    with Jobs(root) as jobs:
        jobs.run()
        good = root.val, readable(jobs)
        (root / "shardfeed.toml").unlink()
        jobs.reload().run()
        assert mentions(jobs.problems, "likely separator is 50256")
        assert (root.val, readable(jobs)) == good
        assert not surveys(jobs).is_val_refuted


@pytest.mark.parametrize("has_another", [False, True])
def test_what_was_built_under_a_warning_does_not_outlive_the_rejection(root, has_another):
    root.configure(shards={"separator": SEP}).land("tokenized/a.bin", GPT_2)
    others = [root.shard("b.bin", DOCS)] if has_another else []
    with Jobs(root) as jobs:
        jobs.run()
    (root / "shardfeed.toml").unlink()
    for _ in range(2):
        with Jobs(root) as jobs:
            jobs.run()
            job = surveys(jobs)
            assert [*job.heads()] == [*separators_before(jobs)] == ["b.bin"] * len(others)
            assert root.val == (val_of(*others) or None)
            assert ("val.bin" in jobs.versions) == has_another
    root.configure(shards={"separator": 50256}, val={"sources": "a.bin"})
    with Jobs(root) as jobs:
        jobs.run()
        assert root.val == GPT_2


def test_tokens_past_a_header_take_the_survey_of_an_earlier_release_with_them(root, start_jobs):
    first = shards.npy(DOCS)["a.npy"]
    root.land("tokenized/a.npy", first)
    jobs = start_jobs(ShardsJob)
    jobs.refresh()
    targets, told = (
        jobs[ShardsJob].surveys._targets,
        warning("a.npy", "bytes follow", "They are ignored"),
    )
    targets.amend("a.npy", replace(targets.last_good("a.npy"), warnings=(told,)))
    root.land("tokenized/a.npy", first * 2)
    jobs.refresh()
    assert mentions(jobs.problems, "a.npy", "bytes follow", "one header")
    assert jobs[ShardsJob].surveys.heads() == {}

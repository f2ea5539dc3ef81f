"""A wrong separator or width is named, with the likely one, and a right one draws no warning."""

import shutil

import numpy as np
import pytest

from shardfeed.daemon.jobs.shards.repeats import without_repeats
from shardfeed.daemon.jobs.shards.survey_task import JUDGED_KEYS
from shardfeed.daemon.problems import InputError, error
from tests.support import shards
from tests.support.building import build, mentions
from tests.support.commands import build_in_process
from tests.support.real_text import KINDS, SEPARATORS, encoded
from tests.support.root import documents, flat
from tests.support.surveying import for_each_tokenizer, survey

GPT_2, _, ROBERTA, _ = SEPARATORS


def as_raw(tokens, dtype="<u2"):
    return {"a.bin": np.array(tokens, dtype).tobytes()}


def forms(docs, opening, closing):
    """Return the documents as the files of a shard, in each way that a writer may have cut them."""
    whole = [[*opening, *doc, *closing] for doc in docs]
    tokens = [token for doc in whole for token in doc]
    start, stop = len(whole[0]) // 2, -(len(whole[-1]) // 2)
    return {
        "whole": as_raw(tokens),
        "ends within a document": as_raw(tokens[:stop]),
        "begins and ends within one": as_raw(tokens[start:stop]),
        "indexed": shards.megatron(whole, ending=()),
    }


def said(root, files, **settings):
    """Return the survey's warnings or its error, for a folder that holds only these files."""
    shutil.rmtree(root / "tokenized")
    try:
        return " ".join(map(str, survey(root, files, **settings)[0].warnings))
    except InputError as failure:
        return f"error: {failure}"


def each_form(name, before):
    marks = ([SEPARATORS[name]], []) if before else ([], [SEPARATORS[name]])
    for kind in KINDS:
        for form, files in forms(encoded(name, kind), *marks).items():
            yield (kind, form), files


@for_each_tokenizer
@pytest.mark.parametrize("before", [False, True], ids=["after", "before"])
def test_the_right_separator_draws_no_word(root, name, before):
    for case, files in each_form(name, before):
        assert said(root, files, separator=SEPARATORS[name], before=before) == "", case


@for_each_tokenizer
@pytest.mark.parametrize("before", [False, True], ids=["after", "before"])
def test_a_wrong_separator_is_named_with_the_likely_one(root, name, before):
    for case, files in each_form(name, before):
        for wrong in {4, 50256} - {SEPARATORS[name]}:
            message = said(root, files, separator=wrong, before=before)
            assert f"shards.separator = {wrong}" in message, case
            assert f"likely separator is {SEPARATORS[name]}." in message, case
            occurs = wrong in np.frombuffer(files["a.bin"], "<u2")
            assert ("never occurs" in message) == (not occurs and "a.idx" not in files), case
            assert message.startswith("error") == ("never" in message or "no whole" in message), (
                case
            )


@for_each_tokenizer
def test_shards_of_the_default_separator_are_not_rejected_wherever_they_are_cut(root, name):
    random = np.random.default_rng(0)
    for kind in KINDS:
        for opening in ([], [2]):
            docs = [[*opening, *np.add(doc, 5)] for doc in encoded(name, kind)]
            tokens = flat(docs)
            for start in random.integers(0, len(tokens) // 2, 4):
                files = as_raw(tokens[start : random.integers(start + 12_000, len(tokens))])
                assert said(root, files, unset=JUDGED_KEYS) == "", (kind, opening, start)


@for_each_tokenizer
def test_the_default_separator_is_rejected_for_another_tokenizer(root, name):
    for case, files in each_form(name, before=False):
        message = said(root, files, unset=JUDGED_KEYS)
        assert message.startswith("error"), case
        assert mentions(message, f"likely separator is {SEPARATORS[name]}.", "init"), case


@pytest.mark.slow
def test_either_of_a_pair_of_marks_will_do(root):
    for kind in KINDS:
        for form, files in forms(encoded(ROBERTA, kind), [0], [2]).items():
            assert said(root, files, separator=2) == "", (kind, form)
            assert said(root, files, separator=0, before=True) == "", (kind, form)


@for_each_tokenizer
def test_an_index_needs_no_separators(root, name):
    for kind in KINDS:
        files = shards.megatron(encoded(name, kind), ending=())
        assert said(root, files, separator=SEPARATORS[name]) == "", kind


def test_an_index_with_no_separators_still_shows_an_ordinary_token(root):
    files = shards.megatron(encoded(GPT_2, "modules"), ending=())
    assert "shards.separator = 220 seems to be an ordinary token" in said(
        root, files, separator=220
    )


def test_an_index_of_chunks_says_nothing_of_separators(root):
    docs = encoded(GPT_2, "functions")
    for name in ("00000_00000_chunk_shuffled.ds", "000_merged.ds"):
        files = shards.datatrove(docs, name=name, chunk=512)
        files[name] = np.array(flat(docs, 50256), "<u2").tobytes()
        assert said(root, files, separator=50256) == ""
        assert "likely separator is 50256" in said(root, files)


def test_an_index_shows_the_position(root):
    docs = documents(1, 12)
    opened = shards.megatron([[4, *doc] for doc in docs], ending=())
    assert 'separator_position = "before"' in said(root, opened)
    assert 'separator_position = "after"' in said(root, shards.megatron(docs), before=True)


def test_unknown_tokens_and_added_ones_are_not_taken_for_separators(root):
    random = np.random.default_rng(0)

    def sprinkled(doc, token, share):
        return np.where(random.random(len(doc)) < share, token, doc).tolist()

    for kind in KINDS:
        docs = encoded(GPT_2, kind)
        unknown = [sprinkled(np.add(doc, 5), 3, 0.002) for doc in docs]
        added = [sprinkled(sprinkled(doc, 50258, 0.02), 0, 0.003) for doc in docs]
        for changed, separator in ((unknown, 4), (added, 50256)):
            for form, files in forms(changed, [], [separator]).items():
                assert said(root, files, separator=separator) == "", (kind, form)


@for_each_tokenizer
def test_a_wrong_width_blames_the_dtype(root, name):
    tokens = flat(encoded(name, "prose"), SEPARATORS[name])
    for separator in (SEPARATORS[name], 4):
        for length in (len(tokens), len(tokens) - 1):
            narrow = said(root, as_raw(tokens[:length]), dtype="uint32", separator=separator)
            assert narrow.startswith("error") and 'Set shards.dtype = "uint16"' in narrow  # noqa: PT018
        assert 'Set shards.dtype = "uint32"' in said(
            root, as_raw(tokens, "<u4"), separator=separator
        )
    assert said(root, as_raw(tokens, "<u4"), dtype="uint32", separator=SEPARATORS[name]) == ""


@pytest.mark.slow
def test_one_wrong_setting_is_told_once_and_its_remedy_works(root):
    for number in range(40):
        docs = documents(number, 12)
        if number % 2:
            docs[3].append(4)
        shards.put(root, {f"{number:02}.bin": as_raw(flat(docs, 50256))["a.bin"]})
    lines = build(root.configure(val={"docs_per_source": 1}), status=1).splitlines()
    assert sorted(line.split(":")[0] for line in lines) == ["error", "error"]
    assert all("19 more shards" in line and "separator is 50256" in line for line in lines)
    assert build_in_process(root.configure(shards={"separator": 50256})) == ""


def test_problems_that_no_setting_causes_are_each_told():
    damaged = [error(f"{n}.idx", "it is cut short", "Write it again") for n in range(50)]
    assert list(without_repeats(damaged)) == damaged

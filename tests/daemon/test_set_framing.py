"""The rows that a set's lines give, under each choice of ids."""

import pytest

from tests.support.building import mentions
from tests.support.sets import build_set, land_lines

BERT, GPT2 = {"bos": 101, "eos": 102}, {"bos": 50256, "eos": 50256, "pad": 50256}
ROBERTA, END = {"bos": 0, "eos": 2}, 50256


def served(root, settings, lines, **more):
    land_lines(root.configure(calibration=settings), lines, **more)
    return build_set(root)


RIGHT = {
    "the original loader's": ({}, [[2, 9], [2]], [[2, 7, 9, 1], [2, 7, 1]]),
    "the original loader's, set": ({"bos": 2, "eos": 1}, [[2, 9]], [[2, 7, 9, 1]]),
    "another eos": ({"eos": 2}, [[2, 9]], [[2, 9, 2]]),
    "both ends there": (BERT, [[101, 9, 102], [101, 102]], [[101, 9, 102], [101, 102]]),
    "neither end there": (BERT, [[9], [8, 9]], [[9, 102], [8, 9, 102]]),
    "eos inside": (BERT, [[101, 102, 9], [101]], [[101, 102, 9, 102], [101, 102]]),
    "one id at both ends": (GPT2, [[END, 9, END], [END]], [[END, 9, END], [END, END]]),
    "a prefix is set": ({**BERT, "doc_prefix": [5, 6]}, [[101, 9, 102]], [[5, 6, 9, 102]]),
    "the default prefix is set": ({**BERT, "doc_prefix": [2, 7]}, [[101, 9]], [[2, 7, 9, 102]]),
    "padded": ({}, [[2, 0, 9], [2, 9, 0]], [[2, 7, 0, 9, 1], [2, 7, 9, 1]]),
    "padded on the left": ({}, [[0, 0, 2], [2, 8, 9]], [[2, 7, 1], [2, 7, 8, 9, 1]]),
    "not of one length": ({}, [[2, 0, 0], [2, 0]], [[2, 7, 0, 0, 1], [2, 7, 0, 1]]),
    "padded after eos": (
        BERT,
        [[101, 102, 0, 0], [101, 9, 102, 0]],
        [[101, 102], [101, 9, 102]],
    ),
    "padded with eos": (GPT2, [[9, END], [8, 9]], [[9, END], [8, 9, END]]),
    "padded with eos, and no pad set": (
        {"bos": END, "eos": END},
        [[9, END, END], [7, 8, 9]],
        [[9, END], [7, 8, 9, END]],
    ),
    "padded on the left with bos": (
        GPT2,
        [[END, END, 9], [END, 8, 9]],
        [[END, 9, END], [END, 8, 9, END]],
    ),
    "padded by the batch": (
        {},
        [[2, 9, 0, 0], [2, 7, 8, 9], [2, 0, 9, 0, 0]] * 10,
        [[2, 7, 9, 1], [2, 7, 7, 8, 9, 1], [2, 7, 0, 9, 1]] * 10,
    ),
    "cut at a word whose id is 0": (BERT, [[9, 0], [8, 9]], [[9, 0, 102], [8, 9, 102]]),
}


@pytest.mark.parametrize("case", RIGHT)
def test_rows(root, case):
    settings, lines, rows = RIGHT[case]
    result = served(root, settings, lines)
    assert (result.rows, result.problems) == (rows, "")


def test_lines_are_not_padding_if_a_later_block_has_another_length(root):
    lines = [[2, *[100_000] * 200, 0]] * 500 + [[2, 9]]
    assert served(root, {}, lines).rows[0][-2:] == [0, 1]
    assert served(root, {}, lines[:-1]).rows[-1][-2:] == [100_000, 1]


@pytest.mark.parametrize(
    ("settings", "width"),
    [({}, 640), ({"bos": 2, "eos": 1}, 640), ({"eos": 3}, 700), ({"eos": 3, "dim": 640}, 640)],
)
def test_the_width_is_cut_only_for_the_original_ids_or_by_request(root, settings, width):
    status = served(root, settings, [[2, 9]], width=700).status
    assert (status["full_width"], status["width"]) == (700, width)


REJECTED = {
    "no bos": ({}, [[1, 9]] * 10, ["no line begins", "all begin with 1"], {"bos": 1, "eos": 2}),
    "bos by chance": ({}, [[2, 9], [8], [9]], ["only 1 of its 3"], {"bos": END, "eos": END}),
    "only eos is set": ({"eos": 102}, [[101, 9]], ["calibration.bos"], BERT),
    "only bos is set": ({"bos": 101}, [[101, 9]], ["Set calibration.eos"], BERT),
    "a pad of its own": (
        {"bos": END, "eos": END},
        [[8, *[9] * n, *[50257] * (5 - n)] for n in range(4)],
        ["calibration.pad = 50257"],
        {"pad": 50257},
    ),
    "eos as the pad, on the left": (
        {"bos": END, "eos": END},
        [[*[END] * (5 - n), *range(10, 11 + n), END] for n in range(4)],
        ["calibration.pad = 50256"],
        {"pad": END},
    ),
    "another pad": (ROBERTA, [[0, 2, 1, 1], [0, 8, 9, 2]], ["calibration.pad = 1"], {"pad": 1}),
}


@pytest.mark.parametrize("case", REJECTED)
def test_a_default_that_does_not_fit_is_refused_with_a_remedy_that_works(root, case):
    settings, lines, words, remedy = REJECTED[case]
    result = served(root, settings, lines)
    assert (result.rows, result.status["state"]) == (None, "rejected")
    assert mentions(result.problems, "v6_tokenize.txt", *words)
    mended = build_set(root.configure(calibration=remedy))
    assert (mended.status["state"], mended.problems) == ("ready", "")


OBEYED = {
    "the default bos": ({"bos": 2}, [[9]], [2, 7, 9, 1], "calibration.bos"),
    "another's bos": (BERT, [[1, 9]] * 10, [1, 9, 102], "calibration.bos"),
    "a stray bos": (BERT, [[101, 9], [8], [9]], [9, 102], "unlike the rest"),
    "a pad": ({**ROBERTA, "pad": 5}, [[0, 2, 1, 1]], [0, 2, 1, 1, 2], "calibration.pad = 1"),
}


@pytest.mark.parametrize("case", OBEYED)
def test_a_value_that_is_set_is_obeyed_with_a_warning(root, case):
    settings, lines, row, words = OBEYED[case]
    result = served(root, settings, lines)
    assert (result.rows[0], words in result.problems) == (row, True)


def test_setting_a_key_to_its_default_builds_the_set_again(root):
    assert served(root, BERT, [[101, 9]]).rows == [[101, 9, 102]]
    assert build_set(root.configure(calibration={"doc_prefix": [2, 7]})).rows == [[2, 7, 9, 102]]

"""What the first lines of each calibration set show about the tokenizer that made them."""

from collections import Counter
from contextlib import closing, suppress
from itertools import dropwhile
from pathlib import Path
from typing import NamedTuple

import numpy as np

from shardfeed.daemon.jobs.calibration.framing import ENOUGH_LINES, SCRIPT_IDS, is_usual
from shardfeed.daemon.jobs.calibration.text import read_blocks
from shardfeed.daemon.problems import InputError


class SetSample(NamedTuple):
    file: str
    highest: int
    has_default_bos: bool
    first_id: int | None
    """The id that every line begins with, if there is one, and enough lines to tell."""
    last_id: int | None
    """The id that most lines end in, if there is one. Padding does not count."""


def sample_sets(root: Path) -> list[SetSample]:
    """A file that cannot be read is passed over, since `build` will say what is wrong with it."""
    samples = []
    for path in sorted(root.glob("[!.]*_tokenize.txt")):
        with suppress(InputError, OSError):
            if path.is_file() and (lines := _first_lines(path)):
                samples.append(_sample(path.name, lines))
    return samples


def _first_lines(path: Path) -> list[list[int]]:
    with closing(read_blocks(path, lambda _: None)) as blocks:
        block = next(blocks, None)
    lines = np.split(block.ids, np.cumsum(block.lengths)) if block else []
    return [line.tolist() for line in lines if len(line)]


def _sample(file: str, lines: list[list[int]]) -> SetSample:
    highest, bos = max(map(max, lines)), SCRIPT_IDS[0]
    if len(set(map(len, lines))) == 1:
        lines = list(filter(None, map(_without_runs, lines))) or lines
    firsts, lasts = (Counter(line[end] for line in lines) for end in (0, -1))
    (first, _), (last, endings) = firsts.most_common(1)[0], lasts.most_common(1)[0]
    return SetSample(
        file,
        highest,
        is_usual(firsts[bos], len(lines)),
        first if firsts[first] == len(lines) >= ENOUGH_LINES else None,
        last if is_usual(endings, len(lines)) else None,
    )


def _without_runs(line: list[int]) -> list[int]:
    """A repeated id at either end of a line is taken for padding."""
    for _ in range(2):
        if len(line) > 1 and line[0] == line[1]:
            line = list(dropwhile(line[0].__eq__, line))
        line = line[::-1]
    return line

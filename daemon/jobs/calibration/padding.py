"""The padding that a tokenizer adds when it is asked for lines of one length, or for batches of them."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from shardfeed.daemon.jobs.calibration.framing import ENOUGH_LINES, CompileSettings, is_usual
from shardfeed.daemon.jobs.calibration.token_file import LineBlock


@dataclass(frozen=True)
class Padding:
    left: int | None = None
    right: int | None = None
    """The ids that fill the lines on the left and on the right, if any do."""
    other_pad: int | None = None
    """An id that fills the lines, though it is not `calibration.pad`."""

    @property
    def is_found(self) -> bool:
        return self.left is not None or self.right is not None

    def removed_from(self, block: LineBlock, bos: int) -> LineBlock:
        if not (self.is_found and len(block.ids)):
            return block
        filled = block.lengths > 0
        counts = block.lengths[filled]
        stops = np.cumsum(counts)
        starts, indexes = stops - counts, np.arange(len(block.ids))
        if self.left is not None:
            first_text = np.where(block.ids == self.left, len(indexes), indexes)
            firsts = np.minimum(np.minimum.reduceat(first_text, starts), stops)
            if self.left == bos:  # the last of the run is then the line's bos
                firsts = np.maximum(firsts - 1, starts)
        else:
            firsts = starts
        if self.right is not None:
            past_text = np.where(block.ids == self.right, 0, indexes + 1)
            stops = np.maximum(np.maximum.reduceat(past_text, starts), firsts)
        is_text = (indexes >= firsts.repeat(counts)) & (indexes < stops.repeat(counts))
        lengths = block.lengths.copy()
        lengths[filled] = stops - firsts
        return LineBlock(block.ids[is_text], lengths, block.blank)


def find_padding(blocks: Iterable[LineBlock], settings: CompileSettings) -> Padding:
    """Work out how the lines are padded, by "Padding" in docs/4-reference/calibration-sets.md.

    Reading stops at the first block that shows two lengths of line, so most sets cost only one block.
    """
    pad, eos = settings.pad, settings.eos
    lengths: set[int] = set()
    last: Counter[int] = Counter()
    after_eos: Counter[int] = Counter()
    repeated_last: set[int] = set()
    runs_by_id: defaultdict[int, Counter[int]] = defaultdict(Counter)
    is_padded_left = False
    for block in blocks:
        lengths.update(np.unique(block.lengths[block.lengths > 0]).tolist())
        if len(lengths) > 1:
            return Padding(right=pad if _many_end_in_pads(block, pad) else None)
        if not len(block.ids):
            continue
        lines = _as_matrix(block)
        runs = _trailing(lines == lines[:, -1:]).sum(axis=1)
        before_run = lines[np.arange(len(lines)), np.maximum(lines.shape[1] - runs - 1, 0)]
        last.update(lines[:, -1].tolist())
        after_eos.update(lines[before_run == eos, -1].tolist())
        repeated_last.update(lines[runs > 1, -1].tolist())
        leading = np.logical_and.accumulate(lines == lines[:, :1], axis=1).sum(axis=1)
        for ids, counts in ((lines[:, 0], leading), (lines[:, -1], runs)):
            for id_, run in zip(ids[counts > 1].tolist(), counts[counts > 1].tolist(), strict=True):
                runs_by_id[id_][run] += 1
        is_padded_left |= bool(((lines[:, :2] == pad).sum(axis=1) == 2).any())

    left = pad if is_padded_left else None
    # To another tokenizer the default pad may be a word, with which a cut line ends by chance.
    is_pad_known = settings.has_original_ids or "pad" not in settings.defaulted
    if pad in (last if is_pad_known else repeated_last):
        return Padding(left, pad)
    if eos in repeated_last and not settings.has_original_ids:
        return Padding(left, eos)
    unfinished = last.total() - last[eos]
    fillers = (id_ for id_ in repeated_last - {eos} if is_usual(after_eos[id_], unfinished))
    # Padding makes up for texts of many lengths, so its runs have many lengths too.
    others = (
        id_
        for id_, lengths_of_runs in runs_by_id.items()
        if id_ != left
        and len(lengths_of_runs) > 2
        and is_usual(lengths_of_runs.total(), last.total())
    )
    return Padding(left, None, min([*fillers, *others], default=None))


def _many_end_in_pads(block: LineBlock, pad: int) -> bool:
    """Return whether the lines were padded a batch at a time. Few texts end in two of any one id."""
    stops = np.cumsum(block.lengths)[block.lengths > 1]
    padded = np.count_nonzero((block.ids[stops - 1] == pad) & (block.ids[stops - 2] == pad))
    return int(padded) >= max(ENOUGH_LINES, len(stops) // 5)


def _as_matrix(block: LineBlock) -> NDArray[np.int32]:
    """Return the lines that have ids as the rows of a matrix. They must all be of one length."""
    return block.ids.reshape(np.count_nonzero(block.lengths), -1)


def _trailing(matches: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Keep only the matches that run on to the end of their line."""
    return np.logical_and.accumulate(matches[:, ::-1], axis=1)[:, ::-1]

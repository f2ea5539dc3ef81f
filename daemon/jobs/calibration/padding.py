"""The padding that a tokenizer adds when it is asked for lines of one length."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from shardfeed.daemon.jobs.calibration.framing import CompileSettings, is_usual
from shardfeed.daemon.jobs.calibration.text import Block


@dataclass(frozen=True)
class Padding:
    left: int | None = None
    right: int | None = None
    """The ids that fill the lines on each side, if any do."""
    other_pad: int | None = None
    """An id that fills the lines after their eos, though it is not `calibration.pad`."""

    @property
    def is_found(self) -> bool:
        return self.left is not None or self.right is not None

    def removed_from(self, block: Block, bos: int) -> Block:
        if not (self.is_found and len(block.ids)):
            return block
        lines = _as_matrix(block)
        is_text = np.ones(lines.shape, np.bool_)
        if self.left is not None:
            leading = np.logical_and.accumulate(lines == self.left, axis=1)
            if self.left == bos:  # the last of the run is then the line's bos
                is_text[:, :-1] &= ~leading[:, 1:]
            else:
                is_text &= ~leading
        if self.right is not None:
            is_text &= ~_trailing(lines == self.right)
        lengths = block.lengths.copy()
        lengths[lengths > 0] = is_text.sum(axis=1)
        return Block(lines[is_text], lengths, block.blank)


def find_padding(blocks: Iterable[Block], settings: CompileSettings) -> Padding:
    """Reading stops at the first block that shows two lengths, so most sets cost only one."""
    pad, eos = settings.pad, settings.eos
    lengths: set[int] = set()
    last: Counter[int] = Counter()
    after_eos: Counter[int] = Counter()
    repeated_last: set[int] = set()
    is_padded_left = False
    for block in blocks:
        lengths.update(np.unique(block.lengths[block.lengths > 0]).tolist())
        if len(lengths) > 1:
            return Padding()
        if not len(block.ids):
            continue
        lines = _as_matrix(block)
        runs = _trailing(lines == lines[:, -1:]).sum(axis=1)
        before_run = lines[np.arange(len(lines)), np.maximum(lines.shape[1] - runs - 1, 0)]
        last.update(lines[:, -1].tolist())
        after_eos.update(lines[before_run == eos, -1].tolist())
        repeated_last.update(lines[runs > 1, -1].tolist())
        is_padded_left |= bool(((lines[:, :2] == pad).sum(axis=1) == 2).any())

    left = pad if is_padded_left else None
    # To another tokenizer the default pad may be a word, with which a cut line ends by chance.
    is_pad_known = settings.follows_script or "pad" not in settings.defaulted
    if pad in (last if is_pad_known else repeated_last):
        return Padding(left, pad)
    if eos in repeated_last and not settings.follows_script:
        return Padding(left, eos)
    unfinished = last.total() - last[eos]
    fillers = (id_ for id_ in repeated_last - {eos} if is_usual(after_eos[id_], unfinished))
    return Padding(left, None, min(fillers, default=None))


def _as_matrix(block: Block) -> NDArray[np.int32]:
    """The lines that have ids, which must all be of one length."""
    return block.ids.reshape(np.count_nonzero(block.lengths), -1)


def _trailing(matches: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """The matches that run on to the end of their line."""
    return np.logical_and.accumulate(matches[:, ::-1], axis=1)[:, ::-1]

"""Turning the lines of a tokens file into the texts of a set's rows."""

from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from shardfeed.daemon.jobs.calibration.text import Block
from shardfeed.daemon.problems import Problem, warning
from shardfeed.protocol.text import listed


class Lines:
    """What is known about each line once its ids, less any leading bos, have been written out."""

    def __init__(
        self,
        blocks: Iterable[Block],
        bos: int,
        eos: int,
        rows: int,
        write: Callable[[NDArray[np.int32]], None],
    ) -> None:
        self._bos, self._eos = bos, eos
        self.total = self.filled = 0
        """Lines up to the last that is not blank, and lines that are not blank."""
        empty = np.zeros(0, np.int64)
        numbers, lengths, without_bos, with_eos = [empty], [empty], [empty], [empty]
        seen = 0
        for ids, counts, blank in blocks:
            own = np.flatnonzero(~blank)
            line_numbers, counts, seen = seen + 1 + own, counts[own], seen + len(blank)
            self.filled += len(own)
            self.total = int(line_numbers[-1]) if len(own) else self.total
            if self.filled > rows:
                continue  # the set will be rejected; only the count is still of use
            has_ids = counts > 0
            ends = np.cumsum(counts)[has_ids]
            firsts = ends - counts[has_ids]
            has_bos = ids[firsts] == bos
            without_bos.append(line_numbers[has_ids][~has_bos])
            counts[has_ids] -= has_bos
            with_eos.append(line_numbers[has_ids][(ids[ends - 1] == eos) & (counts[has_ids] > 0)])
            write(np.delete(ids, firsts[has_bos]))
            numbers.append(line_numbers)
            lengths.append(counts)
        self._numbers, self._lengths = np.concatenate(numbers), np.concatenate(lengths)
        self._without_bos, self._with_eos = np.concatenate(without_bos), np.concatenate(with_eos)

    def text_lengths(self, rows: int) -> NDArray[np.int64] | None:
        """Each row's length, or None if the lines do not match the rows in either way."""
        if self.filled == rows:
            return self._lengths
        if self.total != rows:
            return None
        lengths = np.zeros(rows, np.int64)
        lengths[self._numbers - 1] = self._lengths
        return lengths

    def warnings(self, path: Path, rows: int) -> list[Problem]:
        blank = np.setdiff1d(np.arange(1, rows + 1), self._numbers) if self.filled != rows else ()
        findings = (
            (
                blank,
                "blank, and served as empty texts",
                "Remove them and their rows if they are not meant",
            ),
            (
                self._without_bos,
                f"without calibration.bos = {self._bos} at the start, so the first token is kept",
                "Check calibration.bos",
            ),
            (
                self._with_eos,
                f"already ending in calibration.eos = {self._eos}, and given another",
                "Tokenize without eos if one is enough",
            ),
        )
        return [
            warning(
                path,
                f"{len(lines):,} of {rows:,} lines are {what}",
                remedy,
                f"line {listed(lines)}",
            )
            for lines, what, remedy in findings
            if len(lines)
        ]

"""The lines of a tokens file, turned into the texts of a set's rows, and the warnings about them."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from shardfeed.daemon.jobs.calibration.framing import (
    ENOUGH_LINES,
    CompileSettings,
    Framing,
    is_usual,
)
from shardfeed.daemon.jobs.calibration.padding import Padding
from shardfeed.daemon.jobs.calibration.token_file import LineBlock
from shardfeed.daemon.problems import InputError, Problem, warning
from shardfeed.protocol.text import listed


class Lines:
    """Writes out the text of each line, and then answers questions about the lines.

    A text is its line less any padding and leading bos. It also loses a final eos, which every row
    gets anyway, unless the ids are the original loader's: that keeps it, and adds another.
    """

    def __init__(
        self,
        path: Path,
        blocks: Iterable[LineBlock],
        settings: CompileSettings,
        padding: Padding,
        rows: int,
        write: Callable[[NDArray[np.int32]], None],
    ) -> None:
        self._path, self._settings, self._padding, self._rows = path, settings, padding, rows
        self.total = self.filled = 0
        """The number of lines up to the last that is not blank, and the number that are not blank."""
        self._first_ids: Counter[int] = Counter()
        empty = np.zeros(0, np.int64)
        numbers, lengths, with_bos, without_bos, with_two_eos = ([empty] for _ in range(5))
        seen = 0
        for block in blocks:
            ids, counts, blank = padding.removed_from(block, settings.bos)
            own = np.flatnonzero(~blank)
            line_numbers, counts, seen = seen + 1 + own, counts[own], seen + len(blank)
            self.filled += len(own)
            self.total = int(line_numbers[-1]) if len(own) else self.total
            if self.filled > rows:
                continue  # the set will be rejected; only the count is still of use
            has_ids = counts > 0
            stops = np.cumsum(counts)[has_ids]
            firsts, lasts = stops - counts[has_ids], stops - 1
            self._first_ids.update(ids[firsts].tolist())
            has_bos = ids[firsts] == settings.bos
            with_bos.append(line_numbers[has_ids][has_bos])
            without_bos.append(line_numbers[has_ids][~has_bos])
            counts[has_ids] -= has_bos
            has_eos = (ids[lasts] == settings.eos) & (counts[has_ids] > 0)
            removed = firsts[has_bos]
            if settings.has_original_ids:
                with_two_eos.append(line_numbers[has_ids][has_eos])
            else:
                counts[has_ids] -= has_eos
                removed = np.concatenate([removed, lasts[has_eos]])
            write(np.delete(ids, removed))
            numbers.append(line_numbers)
            lengths.append(counts)
        self._numbers, self._lengths = np.concatenate(numbers), np.concatenate(lengths)
        self._with_bos, self._without_bos = np.concatenate(with_bos), np.concatenate(without_bos)
        self._with_two_eos = np.concatenate(with_two_eos)

    def text_lengths(self) -> NDArray[np.int64] | None:
        """Return each row's length, or None if neither count of lines equals the number of rows."""
        if self.filled == self._rows:
            return self._lengths
        if self.total != self._rows:
            return None
        lengths = np.zeros(self._rows, np.int64)
        lengths[self._numbers - 1] = self._lengths
        return lengths

    @property
    def framing(self) -> Framing:
        return self._settings.framing(self._have_bos, self._padding.is_found)

    def require_fitting_defaults(self) -> None:
        """Reject the set if its lines contradict an id that the user has not set."""
        settings = self._settings
        if "bos" in settings.defaulted and not self._have_bos:
            count = len(self._with_bos)
            few = f"only {count:,} of its {self._rows:,} lines begin" if count else "no line begins"
            cause = f"{few} with {settings.bos}, the default of calibration.bos"
            if (likely := self._common_first_id) is not None:
                cause += f", and all begin with {likely}"
            raise InputError(
                self._path,
                cause,
                "Set calibration.bos and calibration.eos to the ids of the set's tokenizer, or both "
                "to its eos if it has no bos; `shardfeed init` finds them for a root that has that "
                "tokenizer in ROOT/tokenizer, and no shardfeed.toml",
            )
        if "pad" in settings.defaulted and (other := self._padding.other_pad) is not None:
            cause = f"its lines are padded with {other}, and calibration.pad is not set"
            raise InputError(self._path, cause, f"Set calibration.pad = {other}")

    def warnings(self) -> Iterator[Problem]:
        settings, framing = self._settings, self.framing
        bos = f"calibration.bos = {settings.bos}"
        if self.filled != self._rows:
            yield from self._line_warnings(
                np.setdiff1d(np.arange(1, self._rows + 1), self._numbers),
                "blank, and served as empty texts",
                "Remove them and their rows if they are not meant",
            )
        # Lines with no bos and rows with no prefix agree, unless the lines open with another id.
        if framing.query_prefix or framing.doc_prefix or self._common_first_id is not None:
            yield from self._line_warnings(
                self._without_bos,
                f"without {bos} at the start, so the first token is kept",
                "Check calibration.bos",
            )
        elif not self._have_bos:
            yield from self._line_warnings(
                self._with_bos,
                f"unlike the rest in beginning with {bos}, which is removed",
                "Tokenize all lines alike",
            )
        yield from self._line_warnings(
            self._with_two_eos,
            f"already ending in calibration.eos = {settings.eos}, and given another",
            "Tokenize without eos if one is enough",
        )
        if (other := self._padding.other_pad) is not None:
            cause = f"its lines seem padded with {other}, and calibration.pad is {settings.pad}"
            yield warning(self._path, cause, f"Set calibration.pad = {other}, unless that is text")

    @property
    def _have_bos(self) -> bool:
        return is_usual(len(self._with_bos), self._first_ids.total())

    @property
    def _common_first_id(self) -> int | None:
        """The id that every line begins with, if there is one, and there are enough lines to tell."""
        is_common = len(self._first_ids) == 1 and self._first_ids.total() >= ENOUGH_LINES
        return next(iter(self._first_ids)) if is_common else None

    def _line_warnings(
        self, numbers: NDArray[np.int64], what: str, remedy: str
    ) -> Iterator[Problem]:
        if len(numbers):
            cause = f"{len(numbers):,} of {self._rows:,} lines are {what}"
            yield warning(self._path, cause, remedy, f"line {listed(numbers)}")

"""Lines and tables that fit the terminal. No word is ever broken, since it may be a name to copy.

rich's `Table` is not used, because it folds or cuts the cells of a table that is too wide.
"""

import sys
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from shardfeed.protocol.text import printable

_INDENT, _GAP = "    ", "  "


class Cell(NamedTuple):
    """A value in a table, with the name of a style of rich."""

    value: object
    style: str = ""


class Screen:
    """Standard output or standard error.

    Text that goes to a file or a pipe is neither wrapped nor coloured, so that it can be searched.
    """

    def __init__(self, *, is_error: bool = False) -> None:
        self.console = Console(stderr=is_error, soft_wrap=True)
        self.width = self.console.width if self.console.is_terminal else sys.maxsize

    def print(self, lines: Iterable[Text]) -> None:
        for line in lines:
            self.console.print(line)

    def lines(self, text: str, style: str = "", indent: str = "") -> Iterator[Text]:
        """Yield `text`, escaped and wrapped to the screen's width."""
        wrapper = textwrap.TextWrapper(
            self.width, indent, indent + _INDENT, break_long_words=False, break_on_hyphens=False
        )
        return (Text(line, style) for line in wrapper.wrap(printable(text)))

    def table(self, titles: Sequence[str], rows: Sequence[Sequence[object]]) -> Iterator[Text]:
        """Yield a table's lines. Columns that do not fit go under each row, with their titles.

        A column of numbers is aligned to the right. A float is a share, and an empty cell is a dash.
        """
        if not rows:
            return
        cells = [
            [Text(title, "bold") for title in titles],
            *(list(map(_text, row)) for row in rows),
        ]
        widths = [
            max(cell_len(cell.plain) for cell in column) for column in zip(*cells, strict=True)
        ]
        ends = accumulate(width + len(_GAP) for width in widths)
        fitting = max(1, sum(end - len(_GAP) <= self.width for end in ends))
        columns = zip(*rows, strict=True)
        are_numbers = [
            any(isinstance(value, int | float) for value in column) for column in columns
        ]
        yield Text()
        for number, row in enumerate(cells):
            for cell, width, is_number in zip(row[:fitting], widths, are_numbers, strict=False):
                cell.align("right" if is_number else "left", width)
            line = Text(_GAP).join(row[:fitting])
            line.rstrip()
            yield line
            rest = zip(titles[fitting:], row[fitting:], strict=True)
            below = [
                f"{title.lower()}: {cell}" for title, cell in rest if number and cell.plain != "-"
            ]
            yield from self.lines("; ".join(below), indent=_INDENT)

    def bar(self, share: float, length: int = 12) -> Cell:
        """Return a cell that shows a share as a percentage and a bar."""
        return Cell(f"{share:6.1%} {self._marks[0] * round(share * length)}", "cyan")

    def gauge(self, share: float, length: int = 16) -> str:
        """Return a bar that also shows what is left."""
        done, left = self._marks
        return (done * int(share * length)).ljust(length, left)

    @property
    def _marks(self) -> tuple[str, str]:
        return (
            ("#", ".") if self.console.options.ascii_only else ("\N{FULL BLOCK}", "\N{LIGHT SHADE}")
        )


def _text(cell: object) -> Text:
    value, style = cell if isinstance(cell, Cell) else (cell, "")
    if value is None or value == "":
        return Text("-")
    if isinstance(value, float):
        return Text(f"{value:.1%}", style)
    return Text(f"{value:,}" if isinstance(value, int) else printable(str(value)), style)

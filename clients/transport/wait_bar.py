"""The progress bar that a trainer shows in a terminal while the daemon works on what it waits for."""

import os
import sys
import time
from typing import TYPE_CHECKING

from shardfeed.protocol.errors import NotReadyError

if TYPE_CHECKING:
    from rich.live import Live

_SHOWN_AFTER_SECONDS = 0.5
_BAR_WIDTH = 40


class WaitBar:
    """The bar of one wait. Ranks often share a terminal, so only rank 0 draws it."""

    def __init__(self, rank: int) -> None:
        self._draws, self._began = rank == 0, time.monotonic()
        self._live: Live | None = None

    def show(self, failure: Exception) -> bool:
        """Show how far the daemon is. Return False if a line in the log must tell of this failure."""
        if not (
            isinstance(failure, NotReadyError) and failure.progress is not None and _is_terminal()
        ):
            self.close()
            return False
        if self._draws and (waited := time.monotonic() - self._began) > _SHOWN_AFTER_SECONDS:
            self._draw(failure, int(waited))
        return True

    def close(self) -> None:
        if self._live:
            self._live.stop()
        self._live = None

    def _draw(self, failure: NotReadyError, waited: int) -> None:
        # rich is slow to import, and most waits are short.
        from rich import console, live, progress_bar, table, text

        if self._live is None:
            self._live = live.Live(
                console=console.Console(stderr=True),
                auto_refresh=False,
                transient=True,
                redirect_stdout=False,
                redirect_stderr=False,
            )
            self._live.start()
        row = table.Table.grid(padding=(0, 1))
        row.add_row(
            progress_bar.ProgressBar(1, failure.share, _BAR_WIDTH, pulse=not failure.share),
            f"{waited // 60}:{waited % 60:02}",
        )
        self._live.update(console.Group(text.Text(f"shardfeed: {failure}"), row), refresh=True)


def _is_terminal() -> bool:
    return sys.stderr is not None and sys.stderr.isatty() and os.environ.get("TERM") != "dumb"

"""How long a daemon stays, and who hears of its start."""

import time
from pathlib import Path

from shardfeed.daemon.store.lock import GIVES_WAY


class Lifetime:
    """Until it is stopped; or, with `idle_seconds`, until it has had no use for that long."""

    def __init__(self, idle_seconds: float | None) -> None:
        self.idle_seconds = idle_seconds
        self.gives_way = idle_seconds is not None
        self.command = GIVES_WAY if self.gives_way else "serve"
        self._idle_since: float | None = None

    def used(self) -> None:
        self._idle_since = None

    def unused(self) -> None:
        """Idle time counts from the first such check, since a use may have lasted until then."""
        if self._idle_since is None:
            self._idle_since = time.monotonic()

    @property
    def is_over(self) -> bool:
        if self.idle_seconds is None or self._idle_since is None:
            return False
        return time.monotonic() - self._idle_since >= self.idle_seconds

    def on_locked(self, state_dir: Path) -> None:
        """The daemon has taken the root."""

    def on_ready(self) -> None:
        self.used()

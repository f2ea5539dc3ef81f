"""When a daemon ends by itself, and who hears of its start."""

import logging
import time
from pathlib import Path

from shardfeed.daemon.clock import Clock
from shardfeed.daemon.store.lock import GIVES_WAY

log = logging.getLogger(__name__)


class Lifetime:
    """Decides how long a daemon runs: until it is stopped or, with `idle_seconds`, idle for that long.

    A daemon with `idle_seconds` also gives way to a `shardfeed serve` that wants its root.
    """

    def __init__(self, idle_seconds: float | None, clock: Clock = time.monotonic) -> None:
        self.idle_seconds, self._clock = idle_seconds, clock
        self.gives_way = idle_seconds is not None
        self.command = GIVES_WAY if self.gives_way else "serve"
        self._idle_since: float | None = None

    def used(self) -> None:
        self._idle_since = None

    def unused(self) -> None:
        """Note that the daemon is idle. The time counts from the first such call after a use."""
        if self._idle_since is None:
            self._idle_since = self._clock()

    @property
    def is_over(self) -> bool:
        if self.idle_seconds is None or self._idle_since is None:
            return False
        return self._clock() - self._idle_since >= self.idle_seconds

    def should_end(self, *, is_in_use: bool, is_wanted: bool) -> bool:
        """Return whether a daemon that gives way must end now. It is asked once a second.

        `is_wanted` says that a `shardfeed serve` is waiting for the root's lock.
        """
        if is_in_use:
            self.used()
        else:
            self.unused()
        if self.is_over:
            log.info("No client and no build for %g s.", self.idle_seconds)
        if is_wanted:
            log.info("Giving way to a `shardfeed serve`.")
        return self.is_over or is_wanted

    def on_locked(self, state_dir: Path) -> None:
        """Do nothing. A subclass learns here that the daemon has taken the root's lock."""

    def on_ready(self) -> None:
        """Do nothing. A subclass learns here that the daemon has begun to answer clients."""

"""A daemon that a client started. It tells the client how the start went, and logs to a file."""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from shardfeed.daemon.problems import ConfigError, ProblemError, problem_of
from shardfeed.daemon.store.folder import FILE_MODE
from shardfeed.daemon.store.lock import RootInUseError
from shardfeed.daemon.supervisor.lifetime import Lifetime
from shardfeed.protocol.endpoint import BAD_CONFIGURATION, FAILED, LOCKED, READY

LOG_NAME = "daemon.log"
_LOG_BYTES = 10 << 20


class Detached(Lifetime):
    def __init__(self, idle_seconds: float | None) -> None:
        super().__init__(idle_seconds)
        self._client: int | None = os.dup(1)
        """The pipe to the client, until the report has been sent. No worker inherits this copy."""
        self._log: Path | None = None

    def run(self, serve: Callable[[], None]) -> None:
        """Call `serve`, and tell the client if it ends before the daemon is ready."""
        try:
            serve()
        except RootInUseError as failure:
            remote = failure.problem._replace(remedy="Connect to that host with tcp://HOST:PORT")
            self._tell(LOCKED if failure.is_on_this_host else f"{remote}\n{FAILED}")
        except (ProblemError, OSError) as failure:
            outcome = BAD_CONFIGURATION if isinstance(failure, ConfigError) else FAILED
            self._tell(f"{problem_of(failure, '.')}\n{outcome}")
            if self._log:
                raise
        else:
            self._tell(LOCKED)  # this daemon gave way to another before it was ready

    def on_locked(self, state_dir: Path) -> None:
        """Send all further output to the log file, now that this daemon owns the state folder."""
        path = state_dir / LOG_NAME
        with suppress(FileNotFoundError):
            if path.stat().st_size > _LOG_BYTES:
                path.replace(f"{path}.1")
        path.touch(FILE_MODE)
        with open(path, "ab") as log:
            for output in (1, 2):
                os.dup2(log.fileno(), output)
        self._log = path

    def on_ready(self) -> None:
        self._tell(READY)

    def _tell(self, report: str) -> None:
        """Send the client its one report. Later calls do nothing."""
        if self._client is not None:
            with suppress(BrokenPipeError), open(self._client, "wb") as client:
                self._client = None
                client.write(os.fsencode(f"\n{report}\n"))

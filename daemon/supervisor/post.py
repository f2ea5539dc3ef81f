"""A post is a place for one long-lived worker. When the worker ends, the post is filled again."""

import logging
import time
from collections.abc import Callable, Sequence
from typing import Any

from shardfeed.daemon.processes.pool import Pool, Worker, back_off

log = logging.getLogger(__name__)
_STEADY_SECONDS = 10


class Post:
    def __init__(
        self,
        pool: Pool,
        role: str,
        briefing: Callable[[], list[object]],
        on_message: Callable[["Post", Any], None],
        descriptors: Sequence[int] = (),
    ) -> None:
        self._pool, self.role = pool, role
        self._briefing, self._on_message, self._descriptors = briefing, on_message, descriptors
        self.worker: Worker | None = None
        self.failures = 0
        """How many workers in a row ended soon after they started."""
        self.last_end = ""
        self.due = 0.0

    def fill(self) -> None:
        if self.worker or time.monotonic() < self.due:
            return
        try:
            worker = Worker(self.role, self._heard, self._ended, self._descriptors)
        except OSError as failure:
            self._ended(f"could not be started ({failure.strerror})")
            return
        self.worker = self._pool.add(worker)
        for message in self._briefing():
            worker.link.send(message)

    def send(self, message: object) -> None:
        if self.worker:
            self.worker.link.send(message)

    def abolish(self) -> None:
        if self.worker:
            self._pool.dismiss(self.worker)
        self.worker = None

    def _heard(self, message: Any) -> None:
        self._on_message(self, message)

    def _ended(self, reason: str) -> None:
        now, worker = time.monotonic(), self.worker
        steady = worker is not None and now - worker.started > _STEADY_SECONDS
        self.failures = 1 if steady else self.failures + 1
        wait = back_off(self.failures, longest=5)
        self.worker, self.due, self.last_end = None, now + wait, reason
        pid = f" (pid {worker.pid})" if worker else ""
        log.warning("A %s%s %s. Another starts in %.1f s.", self.role, pid, reason, wait)

"""Running one job: its reconcile step, and the builder that does its tasks."""

import logging
import math
import time
from collections.abc import Callable
from contextlib import suppress

from shardfeed.daemon.building.builder import Outcome, Report, Task
from shardfeed.daemon.building.job import BuilderCrashError, Job, Steps
from shardfeed.daemon.processes.pool import Pool, Worker, back_off
from shardfeed.protocol.text import printable

log = logging.getLogger(__name__)
# A builder that still beats but reports no progress gets this many times `hang_seconds`.
_STALL_FACTOR = 15


class Lane:
    def __init__(self, job: Job, pool: Pool, on_builder_lost: Callable[[int], None]) -> None:
        self.job = job
        self.report = Report("", 0, 0)
        self.builds = 0
        self.build_seconds = 0.0
        self.revision = 0
        """Grows whenever the job may have changed something."""
        self.caught_up = False
        """Whether a reconcile has finished since the start or the last reload."""
        self._pool = pool
        self._on_builder_lost = on_builder_lost
        self._steps: Steps | None = None
        self._builder: Worker | None = None
        self._task_started = self._progressed = self._spare_at = 0.0
        self._idle_deaths = 0

    @property
    def busy(self) -> bool:
        return self._steps is not None

    @property
    def due(self) -> float:
        ready = self.job.listing is not None or self.job.area() is None
        return self.job.due if ready and not self.busy else math.inf

    def advance(self) -> None:
        now = time.monotonic()
        if self.due <= now:
            self._steps = self.job.run()
            self._resume(None)
        elif self.busy:
            limit = self._pool.hang_seconds * _STALL_FACTOR
            if self._builder and now - self._progressed > limit:
                self._pool.fail(self._builder, f"made no progress for {limit:g} s")
        elif self._wants_spare() and now >= self._spare_at:
            with suppress(OSError):  # a task that needs one will report it
                self._hire()

    def abandon(self) -> None:
        """Drop the work in hand, which was for settings that no longer hold."""
        if self._steps is not None:
            self._steps.close()
            self._steps = None
            self._dismiss()
        self.caught_up = False

    def _wants_spare(self) -> bool:
        return self._builder is None and self.job.keeps_builder and self.job.shop.serving

    def _resume(self, outcome: Outcome | None) -> None:
        assert self._steps is not None
        self.revision += 1
        self.report = Report("", 0, 0)
        try:
            task = next(self._steps) if outcome is None else self._steps.send(outcome)
        except StopIteration:
            self._steps, self.caught_up = None, True
            if not self.job.keeps_builder:
                self._dismiss()
        else:
            self._start(task)

    def _start(self, task: Task) -> None:
        self._task_started = self._progressed = time.monotonic()
        try:
            self._hire().link.send(task)
        except OSError as failure:  # no memory or processes to spare
            self._resume(Outcome(None, failure))

    def _hire(self) -> Worker:
        if self._builder is None:
            self._builder = self._pool.add(Worker("builder", self._heard, self._lost))
            if not self.job.keeps_builder:
                self._builder.give_way()
        return self._builder

    def _dismiss(self) -> None:
        if builder := self._builder:
            self._builder = None
            self._pool.dismiss(builder)
            self._on_builder_lost(builder.pid)

    def _heard(self, message: Report | Outcome) -> None:
        now = time.monotonic()
        if isinstance(message, Outcome):
            self.builds += 1
            self.build_seconds += now - self._task_started
            self._idle_deaths = 0
            self._resume(message)
        elif self.busy and message != self.report:
            self.report, self._progressed = message, now

    def _lost(self, reason: str) -> None:
        assert self._builder is not None
        builder, self._builder = self._builder, None
        self._on_builder_lost(builder.pid)
        reading = f" while it read {printable(self.report.item)}" if self.report.item else ""
        log.warning("The %s builder (pid %d) %s%s.", self.job.name, builder.pid, reason, reading)
        self._idle_deaths += 1
        self._spare_at = time.monotonic() + back_off(self._idle_deaths, 10)
        if self.busy:
            self._resume(Outcome(None, BuilderCrashError(self.report.item, reason)))

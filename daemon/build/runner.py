"""Running one job, and the builder that does its tasks.

The builder has one task at a time. Every task gets exactly one outcome, unless the job is abandoned:
the builder's own, or a `BuilderError` if the builder ends first.
"""

import math
from collections.abc import Callable
from contextlib import suppress

from shardfeed.daemon.build.builds import Tasks
from shardfeed.daemon.build.job import Job
from shardfeed.daemon.build.task import BuilderError, Outcome, Task
from shardfeed.daemon.workers.heartbeat import Report
from shardfeed.daemon.workers.process import Role
from shardfeed.daemon.workers.slot import Exit, WorkerSlot

_STALL_FACTOR = 15
"""A builder that reports no progress for this many times `server.hang_seconds` is ended."""


class JobRunner:
    """Steps through a job's `reconcile`, sending each task to the builder and each outcome back."""

    def __init__(self, job: Job, new_slot: Callable[..., WorkerSlot] = WorkerSlot) -> None:
        self.job, self._context = job, job.context
        role = Role(
            "builder",
            "shardfeed.daemon.build.task",
            _STALL_FACTOR,
            is_background=not self.job.is_quick,
        )
        self.slot = new_slot(role, self._greeting, self._on_outcome, self._on_builder_exit)
        job.report = lambda: self.report
        self.builds = 0
        self.build_seconds = 0.0
        self.revision = 0
        """A counter that grows whenever the job may have changed something."""
        self._reconciling: Tasks | None = None
        self._task: Task | None = None
        self._task_started = 0.0
        self._become_idle()

    @property
    def busy(self) -> bool:
        return self._reconciling is not None

    @property
    def report(self) -> Report:
        return self.slot.report if self._task else Report()

    @property
    def due(self) -> float:
        return math.inf if self.busy else self.job.due

    def start(self) -> None:
        self._reconciling = self.job.run()
        self._resume(None)

    def abandon(self) -> None:
        """End the job's build, if one is under way, and have the job start over."""
        if self._reconciling is not None:
            self._reconciling.close()
            self._stop_builder()
            self._become_idle()
            self.job.wake()

    def _resume(self, outcome: Outcome | None) -> None:
        """Run the job up to its next task, and send that to the builder. If it ends, wake its followers."""
        assert self._reconciling is not None
        self.revision += not self.job.has_many_tasks
        try:
            self._task = (
                next(self._reconciling) if outcome is None else self._reconciling.send(outcome)
            )
        except StopIteration:
            self.revision += 1
            for follower in self._context.jobs:
                if follower.follows(self.job):
                    follower.wake()
            if not self.job.is_quick:
                self._stop_builder()
            self._become_idle()
            return
        self._task_started = self._context.clock()
        self.slot.expect_progress(True)
        self.slot.start()
        self.slot.send(self._task)

    def _become_idle(self) -> None:
        self._reconciling = self._task = None
        self.slot.expect_progress(False)
        if self.job.is_quick and self._context.serving:
            self.slot.start()  # keep a builder ready, so that a new file need not wait for one

    def _greeting(self) -> list[object]:
        """Return the task in hand, for a builder that has only now been spawned."""
        return [self._task] if self._task else []

    def _on_outcome(self, slot: WorkerSlot, outcome: Outcome) -> None:
        self.builds += 1
        self.build_seconds += self._context.clock() - self._task_started
        slot.proved_sound()
        self._resume(outcome)

    def _on_builder_exit(self, exit_: Exit) -> None:
        self._clear_scratch(exit_.pid)
        if self._task:
            self._resume(Outcome(None, BuilderError(exit_.reason, exit_.report)))

    def _stop_builder(self) -> None:
        process = self.slot.process
        self.slot.stop()
        self._clear_scratch(process.pid if process else None)

    def _clear_scratch(self, pid: int | None) -> None:
        if pid is not None:
            with suppress(OSError):
                self._context.inventory.store.clear_scratch(pid)

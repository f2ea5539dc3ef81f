"""A slot keeps one worker running, and replaces it when it dies or hangs. It does no I/O itself.

    stopped --start--> waiting --poll, when due--> running --exit, silence or stall--> waiting
       ^------------------------------ stop, from any state

Invariants:
- A slot has at most one process, and none unless it was started.
- Each process first gets the messages that `greeting` returns. A message that is sent while there is
  no process is dropped, so none reaches a worker that it was not meant for.
- `on_exit` is called once for each process that ends or cannot be spawned, but not for one that
  `stop` ends. Nothing more is heard from a process after that.
- A process is ended when it has been silent for `hang_seconds`, or when progress is expected and
  its report has not changed for its role's multiple of that.
- Each process that was too slow to start doubles the time that all later ones get, up to 32 times
  `hang_seconds`, so a slow host gets there in the end.
- The wait before the next process grows with `failures`: the exits in a row of workers that had
  not yet proved sound. A worker that died while it read an input counts as sound.
"""

import logging
import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from shardfeed.daemon.clock import Clock, back_off
from shardfeed.daemon.workers.heartbeat import Report
from shardfeed.daemon.workers.process import Role, WorkerProcess

log = logging.getLogger(__name__)
_STEADY_SECONDS = 10
_LONGEST_WAIT_SECONDS = 5
_MOST_DOUBLINGS = 5


class Exit(NamedTuple):
    pid: int | None
    reason: str
    """How the worker ended, as the rest of a sentence, such as "was killed by SIGBUS"."""
    report: Report
    """The worker's last report."""


class WorkerSlot:
    def __init__(
        self,
        role: Role,
        greeting: Callable[[], list[object]],
        on_message: Callable[["WorkerSlot", Any], None],
        on_exit: Callable[[Exit], None] = lambda _: None,
        *,
        spawn: Callable[[Role], WorkerProcess] = WorkerProcess,
        clock: Clock = time.monotonic,
    ) -> None:
        self.role = role
        self._greeting, self._on_message, self._on_exit = greeting, on_message, on_exit
        self._spawn, self._clock = spawn, clock
        self.process: WorkerProcess | None = None
        self.report = Report()
        self.failures = 0
        self.last_exit: Exit | None = None
        self._is_started = False
        self._expects_progress = True
        self._slow_starts = 0
        self._next_spawn = self._spawned_at = self._progressed_at = -math.inf
        self._heard_at: float | None = None

    @property
    def due(self) -> float:
        """The time at which `poll` will spawn a process."""
        return self._next_spawn if self._is_started and self.process is None else math.inf

    def start(self) -> None:
        self._is_started = True

    def stop(self) -> None:
        self._is_started = False
        if self.process:
            self.process.end()
        self.process, self.report = None, Report()

    def send(self, message: object) -> None:
        if self.process:
            self.process.link.send(message)

    def expect_progress(self, expected: bool) -> None:
        """Say whether the worker has a task. One that waits between tasks is not ended for stalling."""
        self._expects_progress, self._progressed_at = expected, self._clock()
        self.report = Report()

    def proved_sound(self) -> None:
        """Note that the worker has done its job, so that the next back-off is short again."""
        self.failures = 0

    def poll(self, hang_seconds: float) -> None:
        """Spawn a process if one is due, or end one that hangs."""
        now = self._clock()
        if self.process is None:
            if self.due <= now:
                self._spawn_process()
        elif self._heard_at is None:
            limit = hang_seconds * 2 ** min(self._slow_starts, _MOST_DOUBLINGS)
            if now - self._spawned_at > limit:
                self._slow_starts += 1
                self.exited(f"did not start within {limit:g} s")
        elif now - self._heard_at > hang_seconds:
            self.exited(f"was silent for {hang_seconds:g} s (server.hang_seconds)")
        elif self._expects_progress:
            limit = hang_seconds * self.role.stall_factor
            if now - self._progressed_at > limit:
                self.exited(f"made no progress for {limit:g} s")

    def heard(self, messages: list[Any]) -> None:
        """Take the messages that the process has sent. All but its reports go to `on_message`."""
        process, now = self.process, self._clock()
        if self._heard_at is None:
            self._progressed_at = now
        self._heard_at = now
        for message in messages:
            if self.process is not process:
                break
            if not isinstance(message, Report):
                self._on_message(self, message)
            elif message != self.report:
                self.report, self._progressed_at = message, now

    def exited(self, reason: str | None = None) -> None:
        """Note that the process has ended by itself, or end it now for `reason`."""
        assert self.process is not None
        process, self.process = self.process, None
        how = process.end()
        if self.report.is_input or self._was_steady():
            self.failures = 0
        self._record_exit(Exit(process.pid, reason or how, self.report))

    def _was_steady(self) -> bool:
        return self._heard_at is not None and self._heard_at - self._spawned_at > _STEADY_SECONDS

    def _spawn_process(self) -> None:
        self._spawned_at, self._heard_at = self._clock(), None
        try:
            self.process = self._spawn(self.role)
        except OSError as failure:  # no memory or processes to spare
            self._record_exit(Exit(None, f"could not be started ({failure.strerror})", Report()))
            return
        for message in self._greeting():
            self.send(message)

    def _record_exit(self, exit_: Exit) -> None:
        self.failures += 1
        self._next_spawn = self._clock() + back_off(self.failures, _LONGEST_WAIT_SECONDS)
        self.last_exit, self.report = exit_, Report()
        pid = f" (pid {exit_.pid})" if exit_.pid else ""
        reading = f" while it read {exit_.report.item}" if exit_.report.is_input else ""
        log.warning("A %s%s %s%s.", self.role.name, pid, exit_.reason, reading)
        self._on_exit(exit_)

"""A lane: a feeder's threads for one sort of work, and the queue before them. Only the loop calls it.

Python runs one thread at a time, so more busy threads add no speed. They only take time from the loop,
until it cannot even tell trainers that it is alive. But work may also hang on a disk, and must not hold
up the queue. So two threads work at once, and a thread stops counting as one of the two once it has run:

    for 2 ms     if the process has left the CPU mostly idle, as when it waits for a disk
    for 50 ms    if the process has kept the CPU busy
    for 1 s      if the loop itself is running late
"""

import itertools
import math
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Generic, TypeVar

T = TypeVar("T")
THREADS = 32
_AT_WORK = 2
_IDLE_SECONDS, _BUSY_SECONDS, _OVERLOADED_SECONDS = 0.002, 0.05, 1.0
_IDLE_SHARE = 0.6
"""The process counts as idle while it uses less than this share of one core."""


class Lane(Generic[T]):
    def __init__(
        self,
        run: Callable[[T], None],
        clock: Callable[[], float] = time.monotonic,
        cpu_clock: Callable[[], float] = time.process_time,
    ) -> None:
        self._run, self._clock, self._cpu_clock = run, clock, cpu_clock
        self._threads = ThreadPoolExecutor(THREADS)
        self._waiting: deque[T] = deque()
        self._started: dict[T, tuple[float, float]] = {}
        """For each piece of work under way, the time and the CPU time at its start, oldest first."""
        self._last_pass, self._is_loop_prompt = clock(), False

    def add(self, work: T) -> None:
        self._waiting.append(work)

    def finished(self, work: T) -> None:
        del self._started[work]

    def start_waiting(self, is_wanted: Callable[[T], bool]) -> None:
        """Start as much queued work as may run now, and drop any that is no longer wanted.

        The loop calls this at each pass.
        """
        # A process that is kept from the CPU also looks idle, but its loop comes late.
        now = self._clock()
        self._last_pass, self._is_loop_prompt = now, now - self._last_pass < 2 * _IDLE_SECONDS
        while self.seconds_to_next_start() <= 0:
            if is_wanted(work := self._waiting.popleft()):
                self._started[work] = self._clock(), self._cpu_clock()
                self._threads.submit(self._run, work)

    def seconds_to_next_start(self) -> float:
        """Return the least time until another thread may start, unless a running one finishes first."""
        if not self._waiting or len(self._started) >= THREADS:
            return math.inf
        if len(self._started) < _AT_WORK:
            return 0
        *_, (since, cpu_since) = itertools.islice(reversed(self._started.values()), _AT_WORK)
        taken = self._clock() - since
        is_idle = self._cpu_clock() - cpu_since < _IDLE_SHARE * taken
        allowed = _IDLE_SECONDS if is_idle else _BUSY_SECONDS
        return min(
            _IDLE_SECONDS, (allowed if self._is_loop_prompt else _OVERLOADED_SECONDS) - taken
        )

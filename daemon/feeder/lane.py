"""A feeder's threads for one sort of work, and the queue before them. Only the loop calls this.

Python runs one thread at a time, so more at work add no speed: they take the loop's turns, until
it cannot even say that it is alive. But work may also hang on a disk. So two threads work at once,
and one makes room for another if it has taken long, or if the process has been mostly idle since.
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
_LONG_SECONDS, _IDLE_SECONDS = 0.05, 0.002
_IDLE_SHARE = 0.25
"""Of one core."""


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
        """By both clocks, in order of time."""

    def add(self, work: T) -> None:
        self._waiting.append(work)

    def finished(self, work: T) -> None:
        del self._started[work]

    def start_waiting(self, is_wanted: Callable[[T], bool]) -> None:
        while self.seconds_to_next_start() <= 0:
            if is_wanted(work := self._waiting.popleft()):
                self._started[work] = self._clock(), self._cpu_clock()
                self._threads.submit(self._run, work)

    def seconds_to_next_start(self) -> float:
        """At least, if no work finishes before then."""
        if not self._waiting or len(self._started) >= THREADS:
            return math.inf
        if len(self._started) < _AT_WORK:
            return 0
        *_, (since, cpu_since) = itertools.islice(reversed(self._started.values()), _AT_WORK)
        taken = self._clock() - since
        is_idle = taken >= _IDLE_SECONDS and self._cpu_clock() - cpu_since < _IDLE_SHARE * taken
        return 0 if is_idle else min(_IDLE_SECONDS, _LONG_SECONDS - taken)

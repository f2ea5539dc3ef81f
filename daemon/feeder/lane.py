"""A feeder's threads for one sort of work, and the queue before them. Only the loop calls this.

Python runs one thread at a time, so more at work add no speed: they take the loop's turns, until
it cannot even say that it is alive. But work may also hang on a disk. So two threads work at once,
and one makes room for another as it takes long: the sooner, the freer it leaves the CPU and the loop.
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
        self._last_pass, self._is_loop_prompt = clock(), False

    def add(self, work: T) -> None:
        self._waiting.append(work)

    def finished(self, work: T) -> None:
        del self._started[work]

    def start_waiting(self, is_wanted: Callable[[T], bool]) -> None:
        """The loop calls this at each pass."""
        # A process that is kept from the CPU also looks idle, but its loop comes late.
        now = self._clock()
        self._last_pass, self._is_loop_prompt = now, now - self._last_pass < 2 * _IDLE_SECONDS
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
        is_idle = self._cpu_clock() - cpu_since < _IDLE_SHARE * taken
        allowed = _IDLE_SECONDS if is_idle else _BUSY_SECONDS
        return min(
            _IDLE_SECONDS, (allowed if self._is_loop_prompt else _OVERLOADED_SECONDS) - taken
        )

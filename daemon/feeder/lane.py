"""A feeder's threads for one sort of work, and the queue before them. Only the loop calls this.

Python runs one thread at a time, so more at work add no speed: they take the loop's turns, until
it cannot even say that it is alive. But work may also hang on a disk. So two threads work at once,
and one that has taken long makes room for another.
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
_LONG_SECONDS = 0.05


class Lane(Generic[T]):
    def __init__(
        self, run: Callable[[T], None], clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._run, self._clock = run, clock
        self._threads = ThreadPoolExecutor(THREADS)
        self._waiting: deque[T] = deque()
        self._started: dict[T, float] = {}
        """In order of time."""

    def add(self, work: T) -> None:
        self._waiting.append(work)

    def finished(self, work: T) -> None:
        del self._started[work]

    def start_waiting(self, is_wanted: Callable[[T], bool]) -> None:
        while self.seconds_to_next_start() <= 0:
            if is_wanted(work := self._waiting.popleft()):
                self._started[work] = self._clock()
                self._threads.submit(self._run, work)

    def seconds_to_next_start(self) -> float:
        """If no work finishes before then."""
        if not self._waiting or len(self._started) >= THREADS:
            return math.inf
        if len(self._started) < _AT_WORK:
            return 0
        *_, oldest_of_newest = itertools.islice(reversed(self._started.values()), _AT_WORK)
        return oldest_of_newest + _LONG_SECONDS - self._clock()

"""Caches that do once the work that many ranks need. All but the first to ask wait for the result.

A result is found again for as long as something holds it. Subscriptions hold their results, so
a feeder keeps those of the rounds that are being read, and none once its trainers have left.
"""

import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar
from weakref import WeakValueDictionary

from shardfeed.daemon.clock import Clock

T = TypeVar("T")
_LEAST_BYTES = 1 << 20  # each result counts as at least this, which bounds their number
_RECENT_ANSWERS = 64


class Result(Generic[T]):
    """A cached value. Holding this object keeps the value in its `WeakCache`."""

    value: T

    def __init__(self, key: Hashable) -> None:
        self.key, self.lock = key, threading.Lock()


class WeakCache:
    def __init__(self) -> None:
        self._results: WeakValueDictionary[Hashable, Result[Any]] = WeakValueDictionary()
        self._lock = threading.Lock()
        self._kept_until: dict[Result[Any], float] = {}

    def keep(self, result: Result[Any], seconds: float) -> None:
        """Hold a result for this long from now, for a trainer that has been told to ask again."""
        with self._lock:
            self._kept_until[result] = time.monotonic() + seconds
            self._drop_expired()

    def withdraw(self, result: Result[Any]) -> None:
        """Give a result to no later caller, even though something, such as a traceback, still holds it."""
        with self._lock:
            self._kept_until.pop(result, None)
            if self._results.get(result.key) is result:
                del self._results[result.key]

    def result(self, key: Hashable, make: Callable[[], T]) -> Result[T]:
        """Return the key's result, which is made if need be. If `make` raises, the next caller tries."""
        with self._lock:
            self._drop_expired()
            result = self._results.setdefault(key, Result(key))
        with result.lock:
            if not hasattr(result, "value"):
                result.value = make()
        return result

    def _drop_expired(self) -> None:
        if self._kept_until:
            now = time.monotonic()
            self._kept_until = {one: at for one, at in self._kept_until.items() if at > now}


class RecentCache:
    """Holds the results that were used last, for ranks that come a little later than the first."""

    def __init__(self, most_bytes: int) -> None:
        self._work, self._lock, self._room = WeakCache(), threading.Lock(), most_bytes
        self._held: OrderedDict[Result[Any], int] = OrderedDict()

    def __call__(self, key: Hashable, make: Callable[[], T]) -> T:
        result = self._work.result(key, make)
        with self._lock:
            if result not in self._held:
                self._held[result] = max(_LEAST_BYTES, getattr(result.value, "nbytes", 0))
                self._room -= self._held[result]
            self._held.move_to_end(result)
            while self._room < 0 and len(self._held) > 1:
                self._room += self._held.popitem(last=False)[1]
        return result.value


class RecentAnswers:
    """Keeps the supervisor's answer to one rank for the other ranks that ask within the same second.

    Each question costs a thread's wait and two wake-ups, and all of a job's ranks ask the same ones.
    """

    def __init__(self, clock: Clock = time.monotonic) -> None:
        self._work, self._clock = RecentCache(_RECENT_ANSWERS * _LEAST_BYTES), clock
        self._generation = 0

    def __call__(self, key: Hashable, make: Callable[[], T]) -> T:
        return self._work((key, self._generation, int(self._clock())), make)

    def forget(self) -> None:
        self._generation += 1

"""Work that may take longer than a trainer's timeout, and so is done a slice at a time.

Such work is a generator that yields now and then, and says how far it is. When a request's time
is up, the trainer is told that, and asks again. The next request goes on where the last one stopped.
"""

import threading
import time
from collections.abc import Callable, Generator
from typing import Generic, NamedTuple, TypeVar

from shardfeed.protocol.errors import NotReadyError

T = TypeVar("T")
SLICE_SECONDS = 1.0


class HowFar(NamedTuple):
    sentence: str
    share: float = 0.0


Work = Generator[HowFar, None, T]


class Resumable(Generic[T]):
    """One piece of work, which the threads of many ranks may run in turn."""

    _value: T

    def __init__(self, begin: Callable[[], Work[T]]) -> None:
        self._begin, self._lock = begin, threading.Lock()
        self._work: Work[T] | None = None
        self._steps = 0

    @property
    def is_paused(self) -> bool:
        return self._work is not None

    def run(self, until: float) -> T:
        """Return the result, or raise `NotReadyError` once it is `until`. Work that raises starts over."""
        with self._lock:
            if hasattr(self, "_value"):
                return self._value
            work, self._work = self._work or self._begin(), None
            while True:
                try:
                    how_far = next(work)
                except StopIteration as end:
                    self._value = end.value
                    return self._value
                self._steps += 1
                if time.monotonic() > until:
                    self._work = work
                    raise NotReadyError(how_far.sentence, progress=self._steps, share=how_far.share)

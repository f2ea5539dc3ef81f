"""Calls that touch the root. Its volume may hang, so the supervisor's loop never makes them itself."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Generic, TypeVar

T = TypeVar("T")


class BackgroundCall(Generic[T]):
    """In a thread of its own, not an executor's, which the process would wait for at its exit."""

    def __init__(self, call: Callable[[], T], on_done: Callable[[], None]) -> None:
        self.started = time.monotonic()
        self.future: Future[T] = Future()

        def run() -> None:
            try:
                self.future.set_result(call())
            except Exception as failure:
                self.future.set_exception(failure)
            on_done()

        threading.Thread(target=run, daemon=True).start()

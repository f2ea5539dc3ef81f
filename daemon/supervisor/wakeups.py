"""What wakes the supervisor's loop besides its workers: signals, and calls that end in the background."""

import os
import signal
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Generic, TypeVar

T = TypeVar("T")


class Signals:
    """The signals that have come. A handler only sets a flag, and wakes the loop through `descriptor`."""

    def __init__(self) -> None:
        self.stop = self.reload = False
        self.descriptor, self._wake = os.pipe()
        os.set_blocking(self.descriptor, False)
        os.set_blocking(self._wake, False)
        signal.set_wakeup_fd(self._wake, warn_on_full_buffer=False)
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, self._note)

    def ask_to_reload(self) -> None:
        """Do what SIGHUP does."""
        self.reload = True
        self.wake()

    def wake(self) -> None:
        """Wake the loop, from any thread."""
        with suppress(BlockingIOError):
            os.write(self._wake, b".")

    def drain(self) -> None:
        """Empty the pipe, so that the loop's next wait does not end at once."""
        with suppress(BlockingIOError):
            os.read(self.descriptor, 256)

    def _note(self, number: int, _: object) -> None:
        if number == signal.SIGHUP:
            self.reload = True
        else:
            self.stop = True


class BackgroundCall(Generic[T]):
    """A call that touches the root. That volume may hang, so the loop never makes such a call itself.

    Each call has a thread of its own, because the process would wait for an executor's at its exit.
    """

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

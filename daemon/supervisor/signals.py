"""Signal handlers only take note and wake the loop."""

import os
import signal
from contextlib import suppress


class Signals:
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
        with suppress(BlockingIOError):
            os.read(self.descriptor, 256)

    def _note(self, number: int, _: object) -> None:
        if number == signal.SIGHUP:
            self.reload = True
        else:
            self.stop = True

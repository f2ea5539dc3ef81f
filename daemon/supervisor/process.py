"""The supervisor's own process: its signals, its background threads, systemd, and when it ends."""

import logging
import os
import signal
import socket
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import Generic, TypeVar

from shardfeed.daemon.clock import Clock
from shardfeed.daemon.store.lock import GIVES_WAY

T = TypeVar("T")
log = logging.getLogger(__name__)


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


class Notifier:
    """Speaks sd_notify: readiness, the status line and the watchdog. Outside systemd it does nothing."""

    def __init__(self) -> None:
        address = os.environ.get("NOTIFY_SOCKET", "")
        self._address = "\0" + address[1:] if address.startswith("@") else address
        microseconds = os.environ.get("WATCHDOG_USEC", "")
        self.watchdog_seconds = int(microseconds) / 4e6 if microseconds.isdecimal() else None
        """The time between two messages to the watchdog, which is a quarter of its limit."""
        self._fed_at = 0.0
        self._status = ""

    def send(self, *lines: str) -> None:
        if self._address:
            with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
                sender.sendto("\n".join(lines).encode(), socket.MSG_DONTWAIT, self._address)

    def status(self, line: str) -> None:
        if line != self._status:
            self._status = line
            self.send(f"STATUS={line}")

    def feed_watchdog(self) -> None:
        now = time.monotonic()
        if self.watchdog_seconds and now - self._fed_at >= self.watchdog_seconds:
            self._fed_at = now
            self.send("WATCHDOG=1")


class Lifetime:
    """Decides how long a daemon runs: until it is stopped or, with `idle_seconds`, idle for that long.

    A daemon with `idle_seconds` also gives way to a `shardfeed serve` that wants its root.
    """

    def __init__(self, idle_seconds: float | None, clock: Clock = time.monotonic) -> None:
        self.idle_seconds, self._clock = idle_seconds, clock
        self.gives_way = idle_seconds is not None
        self.command = GIVES_WAY if self.gives_way else "serve"
        self._idle_since: float | None = None

    def used(self) -> None:
        self._idle_since = None

    def unused(self) -> None:
        """Note that the daemon is idle. The time counts from the first such call after a use."""
        if self._idle_since is None:
            self._idle_since = self._clock()

    @property
    def is_over(self) -> bool:
        if self.idle_seconds is None or self._idle_since is None:
            return False
        return self._clock() - self._idle_since >= self.idle_seconds

    def should_end(self, *, is_in_use: bool, is_wanted: bool) -> bool:
        """Return whether a daemon that gives way must end now. It is asked once a second.

        `is_wanted` says that a `shardfeed serve` is waiting for the root's lock.
        """
        if is_in_use:
            self.used()
        else:
            self.unused()
        if self.is_over:
            log.info("No client and no build for %g s.", self.idle_seconds)
        if is_wanted:
            log.info("Giving way to a `shardfeed serve`.")
        return self.is_over or is_wanted

    def on_locked(self, state_dir: Path) -> None:
        """Do nothing. A subclass learns here that the daemon has taken the root's lock."""

    def on_ready(self) -> None:
        """Do nothing. A subclass learns here that the daemon has begun to answer clients."""

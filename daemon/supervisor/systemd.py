"""Telling systemd that the daemon is ready, reloading or alive."""

import os
import socket
import time
from contextlib import suppress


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

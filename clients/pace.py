"""How fast a trainer takes its batches, and whether it waits for them, for the daemon's status."""

import os
import socket
import time

from shardfeed.protocol.messages import Header

_REPORT_SECONDS = 0.25


class Pace:
    def __init__(self) -> None:
        self.due = 0.0
        self._since = time.monotonic()
        self._waited = 0.0
        self._samples = self._shortcut_samples = self._shortcut_bytes = 0

    def took(self, samples: int, waited: float, shortcut_bytes: int) -> None:
        self._samples += samples
        self._waited += waited
        if shortcut_bytes:
            self._shortcut_samples += samples
            self._shortcut_bytes += shortcut_bytes

    def report(self, *, blocked: bool) -> Header:
        """A trainer counts as waiting if it spent over half its time in the stream."""
        now = time.monotonic()
        elapsed = max(now - self._since, _REPORT_SECONDS)
        report = {
            "host": socket.gethostname(),
            "pid": os.getpid(),
            "samples_per_second": self._samples / elapsed,
            "waiting": blocked or self._waited > elapsed / 2,
            "shortcut_samples": self._shortcut_samples,
            "shortcut_bytes": self._shortcut_bytes,
        }
        self._since, self._waited = now, 0.0
        self._samples = self._shortcut_samples = self._shortcut_bytes = 0
        self.due = 0.0 if blocked else now + _REPORT_SECONDS
        return report

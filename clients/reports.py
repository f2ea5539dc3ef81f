"""Telling the daemon where a trainer is, how fast it goes, and how long it waits for its batches.

That feeds `status`, and keeps the snapshots that the trainer needs from being removed. A report goes out
with a batch, at most four times a second. A trainer may then compute for minutes, so a timer sends what
its last few batches have left unreported. The timer also reports a trainer that a slow disk holds up.
"""

import math
import os
import socket
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple, TypeVar

from shardfeed.clients.feeds import Feed
from shardfeed.clients.position import Position, StreamOptions
from shardfeed.clients.transport.channel import Channel
from shardfeed.protocol.errors import ShardfeedError
from shardfeed.protocol.objects import digest_of, versions_in
from shardfeed.protocol.records import pack
from shardfeed.protocol.streams.cursor import Cursor, Step
from shardfeed.protocol.streams.kinds import KINDS
from shardfeed.protocol.streams.outlook import JobProgress, Outlook
from shardfeed.protocol.streams.settings import Settings
from shardfeed.protocol.wire.requests import TrainerReport, write_report

T = TypeVar("T")
_REPORT_SECONDS, _TIMER_SECONDS, _LONG_WAIT_SECONDS = 0.25, 0.3, 0.5
_RECENT_SECONDS = 10
_WAITING_SHARE = 0.1


class _Rates(NamedTuple):
    waiting_share: float = 0.0
    rows_per_second: float = 0.0
    job_rows_per_second: float = 0.0
    """The rate of all ranks together."""

    def after_waiting(self, seconds: float) -> "_Rates":
        kept = math.exp(-seconds / _RECENT_SECONDS)
        return _Rates(
            1 - (1 - self.waiting_share) * kept,
            self.rows_per_second * kept,
            self.job_rows_per_second * kept,
        )


class _Pace:
    """Sums of a trainer's time and rows, in which what is `_RECENT_SECONDS` old counts 1/e as much."""

    def __init__(self) -> None:
        self._since = time.monotonic()
        self.waited = self.rows = self.job_rows = 0.0
        """The seconds waited, this rank's rows and all ranks' rows, since `rates` was last called."""
        self._sums = [0.0] * 4
        """The aged sums up to that call: the seconds that passed, `waited`, `rows` and `job_rows`."""

    def rates(self, now: float) -> _Rates:
        """Call this only as a batch is taken, so that a step's time and its rows are counted together."""
        latest = now - self._since, self.waited, self.rows, self.job_rows
        self._since, self.waited, self.rows, self.job_rows = now, 0.0, 0.0, 0.0
        age = latest[0] / _RECENT_SECONDS
        # The latest counts are taken to be spread evenly over their time, so each has aged by a part of it.
        kept, own = math.exp(-age), -math.expm1(-age) / age if age else 1.0
        self._sums = [old * kept + new * own for old, new in zip(self._sums, latest, strict=True)]
        waited, rows, job_rows = (
            one / max(self._sums[0], _REPORT_SECONDS) for one in self._sums[1:]
        )
        return _Rates(min(1.0, waited), rows, job_rows)


class Reporter:
    def __init__(
        self, channel: Channel, kind: str, options: StreamOptions, position: Position
    ) -> None:
        self._channel, self._kind, self._options, self._position = channel, kind, options, position
        self.asked_at = time.monotonic()
        """When the trainer began to wait for its next step. The stream sets this as the trainer asks."""
        self._due = self._timer_ends = self._sent_at = 0.0
        self._needs: list[str] = []
        self._pace, self._has_had_batch = _Pace(), False
        self._rates = _Rates(waiting_share=1.0)
        self._stream: str | None = None
        self._outlook: Outlook | None = None
        self._rows_in_segment = 0.0
        """The rows of all ranks since the segment was opened."""
        self._is_shortcut, self._shortcut_samples, self._shortcut_bytes = False, 0, 0
        self._unreported: Cursor | None = None

    def opening(self, settings: Settings, cursor: Cursor) -> None:
        """Have later reports name the stream, and the snapshots that it needs besides the cursor's own."""
        snapshots = [*KINDS[self._kind].other_snapshots(settings, cursor), self._options.snapshot]
        versions = {version for one in snapshots if one for version in versions_in(one)}
        self._needs = sorted(versions - {"", *versions_in(cursor.snapshot or "")})
        self._is_shortcut = False
        if self._options.makes_pins and not settings.is_validation:
            self._stream = self._stream or digest_of(pack(settings.to_plain()))

    def opened(self, feed: Feed) -> None:
        self._is_shortcut = feed.reader is not None
        if feed.outlook:
            self._outlook, self._rows_in_segment = feed.outlook, 0.0

    def took(self, step: Step, after: Cursor) -> None:
        # This runs for every batch, so it makes few calls.
        now, pace, rows, size = time.monotonic(), self._pace, 0, 0
        arrays, weight, _, _, following, _, _, totals = step
        for array in arrays.values():
            rows, size = len(array), size + array.nbytes
        job_rows = totals.rows if totals else weight and rows * self._options.world.size / weight
        self._rows_in_segment += job_rows
        pace.job_rows += job_rows
        pace.rows += rows
        pace.waited += now - self.asked_at
        self.asked_at = now
        if self._is_shortcut:
            self._shortcut_samples += rows
            self._shortcut_bytes += size
        self._unreported = after
        if now >= self._due or following:
            self._measure_pace(now)
            self.send_unreported()
        elif now >= self._timer_ends:
            self._start_timer(now)

    def report_wait(self) -> None:
        """Report that the trainer waits for the step at its position, if a report is due."""
        if (now := time.monotonic()) >= self._due:
            rates = self._rates.after_waiting(now - self.asked_at)
            self._send(self._position.cursor, rates, is_waiting=True)

    def report_long_wait(self) -> None:
        """Report a wait that has grown long. Call this as often as you like while it lasts."""
        if time.monotonic() - max(self.asked_at, self._sent_at) >= _LONG_WAIT_SECONDS:
            self.report_wait()

    def while_reading_files(self, read: Callable[[], T]) -> T:
        """Call `read`, which uses no socket. If it takes long, the timer reports that the trainer waits."""
        if (now := time.monotonic()) >= self._timer_ends:
            self._start_timer(now)
        return self._channel.guard.lend(read)

    def send_unreported(self) -> None:
        if self._unreported:
            self._send(self._unreported, self._rates, is_waiting=False)

    def _start_timer(self, now: float) -> None:
        """The timer is a daemon thread only if this one is, so no socket is closed under it at exit."""
        self._timer_ends = now + _TIMER_SECONDS
        timer = threading.Timer(_TIMER_SECONDS, _send_from_timer, [weakref.ref(self)])
        timer.name = "shardfeed-report"
        with suppress(RuntimeError):  # Python is exiting, or the process may have no more threads
            timer.start()

    def send_from_timer(self) -> None:
        if not self._channel.guard.run_between_work(self.send_unreported):
            self._channel.guard.run_while_lent(self._watch_read)

    def _watch_read(self) -> None:
        self.report_long_wait()
        if (now := time.monotonic()) >= self._timer_ends:
            self._start_timer(now)

    def _measure_pace(self, now: float) -> None:
        """The timer never measures the pace, since a burst of batches by itself would seem too fast."""
        self._due = now + _REPORT_SECONDS
        if self._has_had_batch:
            self._rates = self._pace.rates(now)
        else:  # the wait for the first batch may take hours, and says nothing of the training's pace
            self._pace, self._rates, self._has_had_batch = _Pace(), _Rates(), True

    def _send(self, cursor: Cursor, rates: _Rates, *, is_waiting: bool) -> None:
        (share, rows_per_second, job_rows_per_second), world = rates, self._options.world
        self._sent_at = time.monotonic()
        report = TrainerReport(
            host=socket.gethostname(),
            run=self._options.run,
            kind=self._kind,
            snapshot=cursor.snapshot,
            pid=os.getpid(),
            rank=world.rank,
            world_size=world.size,
            epoch=cursor.epoch,
            step=cursor.step,
            samples_per_second=rows_per_second,
            waiting=is_waiting or share > _WAITING_SHARE,
            waiting_share=share,
            shortcut=self._is_shortcut,
            stream=self._stream,
            progress=self._progress(job_rows_per_second),
        )
        read = {"shortcut_samples": self._shortcut_samples, "shortcut_bytes": self._shortcut_bytes}
        self._unreported, self._shortcut_samples, self._shortcut_bytes = None, 0, 0
        if report.shortcut and not self._channel.forked:
            self._channel.drain()
        with suppress(ShardfeedError):  # the next request will meet the same fault, and raise it
            self._channel.tell("report", write_report(report) | read | {"needs": self._needs})

    def _progress(self, rows_per_second: float) -> JobProgress | None:
        if not (self._outlook and self._stream):
            return None
        rows, is_first_rank = round(self._rows_in_segment), self._options.world.rank == 0
        return self._outlook.after(rows, rows_per_second, with_passes=is_first_rank)


def _send_from_timer(reference: weakref.ref[Reporter]) -> None:
    """The timer holds the reporter weakly, so that a stream which is dropped closes at once."""
    if reporter := reference():
        reporter.send_from_timer()

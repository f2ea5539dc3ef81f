"""Telling the daemon where a trainer is, how fast it goes, and whether it waits for its batches.

That feeds `status`, and keeps the snapshots that the trainer needs from being removed.
"""

import os
import socket
import time
from contextlib import suppress

from shardfeed.clients.feeds import Feed
from shardfeed.clients.position import StreamOptions
from shardfeed.clients.transport.channel import Channel
from shardfeed.protocol.errors import ShardfeedError
from shardfeed.protocol.objects import versions_in
from shardfeed.protocol.streams.cursor import Cursor, Step
from shardfeed.protocol.streams.kinds import KINDS
from shardfeed.protocol.streams.settings import Settings
from shardfeed.protocol.wire.requests import TrainerReport

_REPORT_SECONDS = 0.25


class Reporter:
    def __init__(self, channel: Channel, kind: str, options: StreamOptions) -> None:
        self._channel, self._kind, self._options = channel, kind, options
        self._due = 0.0
        self._needs: list[str] = []
        self._since = time.monotonic()
        self._waited = 0.0
        self._samples = self._shortcut_samples = self._shortcut_bytes = 0

    def needs(self, settings: Settings, cursor: Cursor) -> None:
        """Have later reports name the snapshots that a stream at `cursor` needs besides its own."""
        snapshots = [*KINDS[self._kind].other_snapshots(settings, cursor), self._options.snapshot]
        versions = {version for one in snapshots if one for version in versions_in(one)}
        self._needs = sorted(versions - {"", *versions_in(cursor.snapshot or "")})

    def took(self, step: Step, after: Cursor, feed: Feed, asked_at: float) -> None:
        now, rows, size = time.monotonic(), 0, 0
        for array in step.arrays.values():
            rows, size = len(array), size + array.nbytes
        self._samples += rows
        self._waited += now - asked_at
        if feed.reader:
            self._shortcut_samples += rows
            self._shortcut_bytes += size
        if now >= self._due or step.following:
            self.send(after, feed)

    def waiting_at(self, cursor: Cursor) -> None:
        if time.monotonic() >= self._due:
            self.send(cursor, None)

    def send(self, cursor: Cursor, feed: Feed | None) -> None:
        """Send a report. A trainer is waiting if it has no feed, or spent over half its time in `next`."""
        now = time.monotonic()
        elapsed = max(now - self._since, _REPORT_SECONDS)
        report = TrainerReport(
            host=socket.gethostname(),
            run=self._options.run,
            kind=self._kind,
            snapshot=cursor.snapshot,
            pid=os.getpid(),
            rank=self._options.world.rank,
            world_size=self._options.world.size,
            epoch=cursor.epoch,
            step=cursor.step,
            samples_per_second=self._samples / elapsed,
            waiting=feed is None or self._waited > elapsed / 2,
            shortcut=feed is not None and feed.reader is not None,
        )
        read = {"shortcut_samples": self._shortcut_samples, "shortcut_bytes": self._shortcut_bytes}
        self._since, self._waited = now, 0.0
        self._samples = self._shortcut_samples = self._shortcut_bytes = 0
        self._due = now + _REPORT_SECONDS if feed else 0.0
        if report.shortcut and not self._channel.forked:
            self._channel.drain()
        with suppress(ShardfeedError):  # the next request will meet the same fault, and raise it
            self._channel.tell("report", report._asdict() | read | {"needs": self._needs})

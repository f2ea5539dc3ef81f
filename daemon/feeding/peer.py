"""What a feeder remembers about one connection. It is all forgotten when the connection ends."""

import math
import time
from collections import deque
from typing import Any

from shardfeed.daemon.feeding.requests import Subscription
from shardfeed.daemon.feeding.router import Outbox
from shardfeed.protocol.messages import Header, count, field, optional
from shardfeed.protocol.settings import MAX_SNAPSHOT_LENGTH

_TEXTS = {"host": 255, "run": 255, "kind": 20, "snapshot": MAX_SNAPSHOT_LENGTH}
_NUMBERS = ("pid", "rank", "world_size", "epoch", "step")
_REPORT_HOLDS_SECONDS = 5


class Peer:
    def __init__(self, identity: bytes, outbox: Outbox) -> None:
        self.identity, self.outbox = identity, outbox
        self.requests: deque[bytes] = deque()
        """Waiting their turn, still packed, so that what they cost is plain."""
        self.busy = False
        """Whether a thread is working for it. It never has two, so it cannot crowd others out."""
        self.subscription: Subscription | None = None
        self.events_id: int | None = None
        self.events_sent: object = None
        self.last_sent = time.monotonic()
        self._report: dict[str, Any] = {}
        self._reported_at = self._report_gap = 0.0

    @property
    def is_trainer(self) -> bool:
        return bool(self.subscription or self._report)

    @property
    def is_idle(self) -> bool:
        wanted = self.is_trainer or self.events_id is not None
        return not (wanted or self.busy or self.requests or self.outbox.backlog)

    def take_report(self, message: Header) -> None:
        report: dict[str, Any] = {name: count(message, name) for name in _NUMBERS}
        for name, longest in _TEXTS.items():
            text = optional(message, name, str)
            report[name] = text and text[:longest]
        rate = field(message, "samples_per_second", float)
        report["samples_per_second"] = rate if math.isfinite(rate) else 0.0
        report["waiting"] = field(message, "waiting", bool)
        report["shortcut"] = bool(optional(message, "shortcut", bool))
        now = time.monotonic()
        self._report_gap = now - self._reported_at if self._report else 0.0
        self._report, self._reported_at = report, now

    def describe(self, now: float) -> dict[str, Any]:
        """Its row in `status`. A client that sends no reports is described by what it asked for."""
        row: dict[str, Any] = dict.fromkeys([*_TEXTS, *_NUMBERS])
        row |= {"samples_per_second": 0.0, "waiting": False, "shortcut": False}
        if self.subscription:
            wish, cursor = self.subscription.wish, self.subscription.segment.cursor
            row |= {"kind": wish.settings.kind, "epoch": cursor.epoch, "step": cursor.step}
            row |= {"rank": wish.share.rank, "world_size": wish.share.world_size}
        row |= self._report
        if self.subscription:
            row["snapshot"] = self.subscription.segment.cursor.snapshot
        if now - self._reported_at > max(_REPORT_HOLDS_SECONDS, 3 * self._report_gap):
            row |= {"samples_per_second": 0.0, "waiting": self.busy}
        return row

"""What a feeder remembers about one connection. It is all forgotten when the connection ends."""

import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from shardfeed.daemon.feeder.control import PinsInUse
from shardfeed.daemon.feeder.queries import Query
from shardfeed.daemon.feeder.router import Outbox, Reply
from shardfeed.daemon.feeder.subscription import Subscription
from shardfeed.protocol.streams.kinds import KINDS
from shardfeed.protocol.streams.paged_ledger import Page
from shardfeed.protocol.wire.requests import TrainerReport

_REPORT_HOLDS_SECONDS = 5


def lane_of(kind: str, *, is_first: bool) -> str:
    """New streams wait for their files in threads of their own, and so hold up none that is under way."""
    return f"new {kind}" if is_first else kind


class StreamWork(NamedTuple):
    """The rest of a request, to be done in the threads of a kind of stream."""

    lane: str
    request_id: int
    answer: Callable[[], list[Reply]]


class Peer:
    def __init__(self, identity: bytes, outbox: Outbox) -> None:
        self.identity, self.outbox = identity, outbox
        self.requests: deque[bytes] = deque()
        """Waiting their turn, still packed, so that what they cost is plain."""
        self.busy = False
        """Whether a thread is working for it. It never has two, so it cannot crowd others out."""
        self.stream_work: StreamWork | None = None
        self.subscription: Subscription | None = None
        self.pages: list[Page] = []
        """Of a ledger that it has yet to send the rest of."""
        self.last_resolve: object = None
        """It holds the ledger and the work of the last `resolve`, which the `subscribe` needs again."""
        self.query: Query | None = None
        """Its last, which holds the ledger and the plan for the next."""
        self.needs: list[str] = []
        """The keys of the objects that its stream needs besides the snapshot that it reads."""
        self.events_id: int | None = None
        self.events_sent: object = None
        self.last_sent = time.monotonic()
        self._report: TrainerReport | None = None
        self._reported_at = self._report_gap = 0.0

    @property
    def is_trainer(self) -> bool:
        return bool(self.subscription or self._report)

    @property
    def is_idle(self) -> bool:
        wanted = self.is_trainer or self.pages or self.query or self.events_id is not None
        return not (wanted or self.busy or self.stream_work or self.requests or self.outbox.backlog)

    @property
    def pins_in_use(self) -> PinsInUse | None:
        if self.subscription is None or (request := self.subscription.request).run is None:
            return None
        return PinsInUse(
            request.run, request.settings, (request.cursor.epoch, request.cursor.round)
        )

    def take_report(self, report: TrainerReport, needs: list[str]) -> None:
        reads = KINDS[report.kind].reads if report.kind in KINDS else None
        self.needs = [f"{reads}/{version}" for version in needs] if reads else []
        now = time.monotonic()
        self._report_gap = now - self._reported_at if self._report else 0.0
        self._report, self._reported_at = report, now

    def describe(self, now: float) -> TrainerReport:
        """Its row in `status`. A client that sends no reports is described by what it asked for."""
        row = self._report or TrainerReport()
        if subscription := self.subscription:
            request = subscription.request
            row = self._report or TrainerReport(
                run=request.run,
                kind=request.settings.kind,
                rank=request.world.rank,
                world_size=request.world.size,
                epoch=request.cursor.epoch,
                step=request.cursor.step,
            )
            row = row._replace(snapshot=request.snapshot)
        if now - self._reported_at > max(_REPORT_HOLDS_SECONDS, 3 * self._report_gap):
            row = row._replace(samples_per_second=0.0, waiting=self.busy)
        return row

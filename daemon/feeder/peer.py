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

_REPORT_HOLDS_SECONDS, _GAP_HALF_LIFE_SECONDS = 5, 10


def lane_of(kind: str, *, is_first: bool) -> str:
    """Return the name of the lane for a kind of stream.

    New streams wait for their files in a lane of their own, and so hold up no stream that is under way.
    """
    return f"new {kind}" if is_first else kind


class StreamWork(NamedTuple):
    """The part of a request that may be slow, and so is done in the lane of its kind of stream."""

    lane: str
    request_id: int
    answer: Callable[[], list[Reply]]


class Peer:
    def __init__(self, identity: bytes, outbox: Outbox) -> None:
        self.identity, self.outbox = identity, outbox
        self.requests: deque[bytes] = deque()
        """The requests that wait their turn. They stay packed, so that their size is easy to bound."""
        self.busy = False
        """Whether work for this peer is queued or under way. One piece at a time keeps peers fair."""
        self.stream_work: StreamWork | None = None
        self.subscription: Subscription | None = None
        self.pages: list[Page] = []
        """The pages so far of a ledger whose other pages the client has been asked to send."""
        self.last_resolve: object = None
        """The last `resolve`, held so that its ledger and its work stay cached for the `subscribe`."""
        self.query: Query | None = None
        """The last query, held so that its ledger and its plan stay cached for the next one."""
        self.needs: list[str] = []
        """The keys of the objects that the stream needs besides the snapshot that it reads."""
        self.events_id: int | None = None
        """The id of the client's request for events, if it has made one."""
        self.events_sent: object = None
        self.last_sent = time.monotonic()
        self._report: TrainerReport | None = None
        self._reported_at = self._report_gap = 0.0

    @property
    def is_trainer(self) -> bool:
        return bool(self.subscription or self._report)

    @property
    def is_idle(self) -> bool:
        """Whether there is nothing to remember about this peer, so that it can be forgotten."""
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
        kind = KINDS.get(report.kind or "")
        self.needs = [key for version in needs for key in kind.keys_needed(version)] if kind else []
        now = time.monotonic()
        if last := self._report:
            # A trainer reports often while it waits or accumulates gradients, and is then silent for
            # a whole step. So its longest gap is forgotten slowly, and not at all during a wait.
            gap, has_moved = now - self._reported_at, report.step != last.step
            kept = 0.5 ** (gap / _GAP_HALF_LIFE_SECONDS) if has_moved else 1.0
            self._report_gap = max(gap, self._report_gap * kept)
        self._report, self._reported_at = report, now

    def describe(self, now: float) -> TrainerReport:
        """Return the peer's row in `status`. One that sends no reports is described by its subscription."""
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
            row = row._replace(
                samples_per_second=0.0,
                waiting=self.busy,
                waiting_share=float(self.busy),
                progress=row.progress and row.progress._replace(per_second=0.0),
            )
        return row

"""Asking a daemon to open the segment at a stream's position: `resolve` if need be, then `subscribe`.

Whatever decides a run's data is decided by the first endpoint: a pin, and the early end of a round.
A stream with no run prefers that endpoint for the same decisions, but can do without it.
"""

from collections.abc import Iterable

from shardfeed.clients.feeds import FIRST_CREDIT
from shardfeed.clients.log import warn
from shardfeed.clients.pins import RunPins
from shardfeed.clients.position import Position, StreamOptions
from shardfeed.clients.reports import Reporter
from shardfeed.clients.requests import Queries, send_with_pages
from shardfeed.clients.transport.channel import Channel
from shardfeed.protocol.errors import ProtocolError, StateError
from shardfeed.protocol.records import read_record
from shardfeed.protocol.streams.cursor import Cursor
from shardfeed.protocol.streams.kinds import KINDS
from shardfeed.protocol.streams.settings import Settings
from shardfeed.protocol.wire.pages import pages_of
from shardfeed.protocol.wire.requests import (
    Opened,
    Resolved,
    ResolveRequest,
    SubscribeRequest,
    read_opened,
)


class Subscriber:
    """Opens each of a stream's segments at a daemon, and shows the daemon's warnings."""

    def __init__(
        self,
        channel: Channel,
        reporter: Reporter,
        queries: Queries,
        pins: RunPins,
        settings: Settings,
        options: StreamOptions,
        position: Position,
    ) -> None:
        self._channel, self._reporter, self._position = channel, reporter, position
        self.settings = settings
        """The stream replaces these when it loads a state with other settings."""
        self._queries, self._pins = queries, pins
        self._options, self._kind = options, KINDS[settings.kind]
        self._warned: set[str] = set()

    def open(self, *, shortcut: bool, skip: int = 0) -> Opened:
        """Make one attempt to open the segment, at the endpoint that should serve it."""
        position, cursor = self._position, self._position.cursor
        self._reporter.opening(self.settings, cursor)
        if position.is_first and self._options.snapshot:
            self._check_own_snapshot()
        snapshot = position.snapshot or self._resolve()
        is_within = cursor.snapshot is not None
        recover = position.may_recover and is_within and self._kind.can_end_early
        # A rank that resumes within a segment sends no `resolve`, so it gets its receipt from
        # `subscribe`. Only the first endpoint can give one.
        pins = self._pins
        lacks_receipt = self._channel.spreads and pins.are_used and is_within and not pins.receipt
        if recover:
            self._turn_to_first_endpoint()
        elif lacks_receipt:
            self._channel.prefer_first_endpoint()
        else:
            self._channel.prefer_own_replica()
        opened = self._open_here(snapshot, recover=recover, shortcut=shortcut, skip=skip)
        if (
            (recover or lacks_receipt)
            and not opened.ends_early
            and self._channel.prefer_own_replica()
        ):
            return self._open_here(snapshot, recover=False, shortcut=shortcut, skip=skip)
        return opened

    def _open_here(self, snapshot: str, *, recover: bool, shortcut: bool, skip: int) -> Opened:
        position, cursor = self._position, self._position.cursor
        self._reporter.report_wait()
        shortcut = shortcut and self._channel.endpoint.path is not None
        opened = self._subscribe(cursor, snapshot, recover=recover, shortcut=shortcut, skip=skip)
        if opened.shortcut is not None and not shortcut:
            raise ProtocolError("The daemon offers a shortcut that was not asked for.")
        if opened.pins_lost:
            self._pins.were_lost()
        if not opened.ends_early:
            position.may_recover = False
        self._pins.confirmed(opened.receipt)
        return opened

    def ask_for_last_warnings(self, last: Cursor) -> None:
        """Make one attempt to hear what changed during the stream's last segment, which `last` is in."""
        self._subscribe(last, str(last.snapshot), has_ended=True)

    def warn_once(self, warnings: Iterable[str]) -> None:
        for warning in warnings:
            if warning not in self._warned:
                self._warned.add(warning)
                warn(warning)

    def _resolve(self) -> str:
        """Ask which snapshot the next segment reads. With a run, the daemon pins its answer."""
        position, cursor = self._position, self._position.cursor
        if not self._options.makes_pins:
            return self._snapshot_to_replay(cursor)
        self._turn_to_first_endpoint()
        receipt = self._pins.receipt_for_new_segment()
        resolved = self._ask_to_resolve(self._options.run, receipt)
        if resolved.pins_lost and receipt:
            self._pins.were_lost()
            return self._resolve()
        position.resolved(resolved.snapshot)
        self._pins.confirmed(resolved.receipt)
        return resolved.snapshot

    def _snapshot_to_replay(self, cursor: Cursor) -> str:
        """Ask which snapshot the state's own stream read next, without making a pin."""
        snapshot = str(self._queries.ask("snapshot", self.settings, cursor))
        if self._options.run is None and self._position.last_snapshot not in (None, snapshot):
            raise StateError(
                "The state's stream had no run and no snapshot=, and the data has changed, so nothing "
                "records what it read from here on. To go on from the newest data, load the state "
                "into a stream of your own."
            )
        return snapshot

    def _check_own_snapshot(self) -> None:
        """Ask whether a new stream may read the snapshot that the user chose. Any replica can answer."""
        if self._kind.may_refuse_snapshot and self._options.makes_pins:
            self._channel.prefer_first_endpoint()
            self._ask_to_resolve(self._options.run if self._channel.is_at_first_endpoint else None)
        self._position.is_first = False

    def _ask_to_resolve(self, run: str | None, receipt: str | None = None) -> Resolved:
        position, options = self._position, self._options
        self._reporter.report_wait()
        request = ResolveRequest(
            self.settings,
            options.world,
            position.cursor,
            run,
            receipt,
            position.is_first,
            options.snapshot,
        )
        return read_record(Resolved, send_with_pages(self._channel, "resolve", request, "resolved"))

    def _subscribe(
        self,
        cursor: Cursor,
        snapshot: str,
        *,
        recover: bool = False,
        shortcut: bool = False,
        has_ended: bool = False,
        skip: int = 0,
    ) -> Opened:
        has_pins = self._channel.is_at_first_endpoint and self._pins.are_used and not has_ended
        request = SubscribeRequest(
            self.settings,
            self._options.world,
            cursor,
            snapshot,
            0 if has_ended else FIRST_CREDIT,
            recover,
            shortcut,
            run=self._options.run if has_pins else None,
            receipt=self._pins.receipt,
            has_ended=has_ended,
            compact=True,
            skip=skip,
        )
        header = send_with_pages(self._channel, "subscribe", request, "opened")
        opened = read_opened(header, pages_of(cursor))
        self.warn_once(opened.warnings)
        return opened

    def _turn_to_first_endpoint(self) -> None:
        if self._options.run is None:
            self._channel.prefer_first_endpoint()
        else:
            self._channel.use_first_endpoint()

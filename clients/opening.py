"""Asking a daemon to open the segment at a stream's position.

Invariants:
- Whatever decides a run's data is decided by the first endpoint: a pin, and the early end of a
  round. A stream with no run prefers that endpoint for the same decisions.
"""

from collections.abc import Iterable

from shardfeed.clients.feeds import FIRST_CREDIT
from shardfeed.clients.log import warn
from shardfeed.clients.paging import send_with_pages
from shardfeed.clients.pins import RunPins
from shardfeed.clients.position import Position, StreamOptions
from shardfeed.clients.queries import Queries
from shardfeed.clients.reports import Reporter
from shardfeed.clients.transport.channel import Channel
from shardfeed.protocol.cursor import Cursor
from shardfeed.protocol.errors import ProtocolError, StateError
from shardfeed.protocol.requests import Opened, Resolved, ResolveRequest, SubscribeRequest
from shardfeed.protocol.settings import Settings
from shardfeed.protocol.streams.kinds import KINDS


class Opener:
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
        """A loaded state may replace them."""
        self._queries, self._pins = queries, pins
        self._options, self._kind = options, KINDS[settings.kind]
        self._warned: set[str] = set()

    def open(self, *, shortcut: bool, skip: int = 0) -> Opened:
        """One attempt."""
        position, cursor = self._position, self._position.cursor
        self._reporter.needs(self.settings, cursor)
        if position.is_first and self._options.snapshot:
            self._check_own_snapshot()
        snapshot = position.snapshot or self._resolve()
        is_within = cursor.snapshot is not None
        recover = position.may_recover and is_within and self._kind.can_end_early
        # A rank that resumes within a segment makes no pin, and only the first endpoint has marks.
        pins = self._pins
        lacks_mark = self._channel.spreads and pins.are_used and is_within and not pins.mark
        if recover:
            self._turn_to_first_endpoint()
        elif lacks_mark:
            self._channel.prefer_first_endpoint()
        else:
            self._channel.prefer_own_replica()
        opened = self._open_here(snapshot, recover=recover, shortcut=shortcut, skip=skip)
        if (recover or lacks_mark) and not opened.ends_early and self._channel.prefer_own_replica():
            return self._open_here(snapshot, recover=False, shortcut=shortcut, skip=skip)
        return opened

    def _open_here(self, snapshot: str, *, recover: bool, shortcut: bool, skip: int) -> Opened:
        position, cursor = self._position, self._position.cursor
        self._reporter.waiting_at(cursor)
        shortcut = shortcut and self._channel.endpoint.path is not None
        opened = self._subscribe(cursor, snapshot, recover=recover, shortcut=shortcut, skip=skip)
        if opened.shortcut is not None and not shortcut:
            raise ProtocolError("The daemon offers a shortcut that was not asked for.")
        if opened.pins_lost:
            self._pins.were_lost()
        if not opened.ends_early:
            position.may_recover = False
        self._pins.confirmed(opened.mark)
        return opened

    def review(self, last: Cursor) -> None:
        """One attempt to hear what changed in the stream's last segment. `last` stands within it."""
        self._subscribe(last, str(last.snapshot), has_ended=True)

    def warn_once(self, warnings: Iterable[str]) -> None:
        for warning in warnings:
            if warning not in self._warned:
                self._warned.add(warning)
                warn(warning)

    def _resolve(self) -> str:
        position, cursor = self._position, self._position.cursor
        if not self._options.makes_pins:
            return self._snapshot_to_replay(cursor)
        self._turn_to_first_endpoint()
        mark = self._pins.mark_for_new_segment()
        resolved = self._ask_to_resolve(self._options.run, mark)
        if resolved.pins_lost and mark:
            self._pins.were_lost()
            return self._resolve()
        position.resolved(resolved.snapshot)
        self._pins.confirmed(resolved.mark)
        return resolved.snapshot

    def _snapshot_to_replay(self, cursor: Cursor) -> str:
        snapshot = str(self._queries.ask("snapshot", self.settings, cursor))
        if self._options.run is None and self._position.last_snapshot not in (None, snapshot):
            raise StateError(
                "The state's stream had no run and no snapshot=, and the data has changed, so nothing "
                "records what it read from here on. To go on from the newest data, load the state "
                "into a stream of your own."
            )
        return snapshot

    def _check_own_snapshot(self) -> None:
        """Ask whether a new stream may read the snapshot that it was given. Any replica can say."""
        if self._kind.check_start and self._options.makes_pins:
            self._channel.prefer_first_endpoint()
            self._ask_to_resolve(self._options.run if self._channel.is_at_first_endpoint else None)
        self._position.is_first = False

    def _ask_to_resolve(self, run: str | None, mark: str | None = None) -> Resolved:
        position, options = self._position, self._options
        self._reporter.waiting_at(position.cursor)
        request = ResolveRequest(
            self.settings,
            options.share,
            position.cursor,
            run,
            mark,
            position.is_first,
            options.snapshot,
        )
        return Resolved.from_header(send_with_pages(self._channel, "resolve", request, "resolved"))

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
            self._options.share,
            cursor,
            snapshot,
            0 if has_ended else FIRST_CREDIT,
            recover,
            shortcut,
            run=self._options.run if has_pins else None,
            mark=self._pins.mark,
            has_ended=has_ended,
            compact=True,
            skip=skip,
        )
        header = send_with_pages(self._channel, "subscribe", request, "opened")
        opened = Opened.from_header(header, cursor.pages)
        self.warn_once(opened.warnings)
        return opened

    def _turn_to_first_endpoint(self) -> None:
        if self._options.run is None:
            self._channel.prefer_first_endpoint()
        else:
            self._channel.use_first_endpoint()

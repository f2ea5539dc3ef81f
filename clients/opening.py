"""Asking a daemon to open the segment at a stream's position.

Invariants:
- Whatever decides a run's data is decided by the first endpoint: a pin, and the early end of a
  round. A stream with no run prefers that endpoint for the same decisions.
- No segment is read from a daemon that has not confirmed each setting and feature that it needs.
- Once a run's pins are known to be lost, a rank that has others beside it reads no new segment.
"""

from collections.abc import Collection, Iterable

from shardfeed.clients.feeds import FIRST_CREDIT
from shardfeed.clients.log import warn
from shardfeed.clients.position import Position, StreamOptions
from shardfeed.clients.queries import Queries
from shardfeed.clients.reports import Reporter
from shardfeed.clients.subscribing import subscribe
from shardfeed.clients.transport.channel import Channel
from shardfeed.protocol.cursor import Cursor
from shardfeed.protocol.errors import ProtocolError, StateError, VersionMismatchError
from shardfeed.protocol.requests import Opened, Resolved, ResolveRequest, SubscribeRequest
from shardfeed.protocol.settings import Settings
from shardfeed.protocol.streams.interface import SnapshotWanted
from shardfeed.protocol.streams.kinds import KINDS
from shardfeed.protocol.text import listed


class Opener:
    def __init__(
        self,
        channel: Channel,
        reporter: Reporter,
        queries: Queries,
        settings: Settings,
        options: StreamOptions,
        position: Position,
    ) -> None:
        self._channel, self._reporter, self._position = channel, reporter, position
        self.settings = settings
        """A loaded state may replace them."""
        self._queries, self._options, self._kind = queries, options, KINDS[settings.kind]
        self._daemon_reviews = False
        self._warned: set[str] = set()

    def open(self, *, shortcut: bool, skip: int = 0) -> Opened:
        """One attempt."""
        position, cursor = self._position, self._position.cursor
        snapshot = position.snapshot or self._resolve()
        is_within = cursor.snapshot is not None
        recover = position.may_recover and is_within and self._kind.can_end_early
        # A rank that resumes within a segment makes no pin, and only the first endpoint has marks.
        lacks_mark = self._channel.spreads and self._has_pins and is_within and not position.mark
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
        self._require("setting", self.settings.added(), opened.applied)
        if not self._kind.features <= set(opened.features) or cursor.features:
            used = self._kind.features_used(self.settings, cursor, opened.cursor)
            self._require("feature", used, opened.features)
        if opened.pins_lost:
            self._pins_were_lost()
        if not opened.ends_early:
            position.may_recover = False
        position.mark = position.mark or opened.mark
        self._daemon_reviews = bool(opened.features)
        return opened

    def review(self, last: Cursor) -> None:
        """One attempt to hear what changed in the stream's last segment. `last` stands within it."""
        if (
            self._daemon_reviews
            and self._subscribe(last, str(last.snapshot), has_ended=True).pins_lost
        ):
            warn(f"{self._lost_pins_message} Other ranks have read other data in its last steps.")

    def warn_once(self, warnings: Iterable[str]) -> None:
        for warning in warnings:
            if warning not in self._warned:
                self._warned.add(warning)
                warn(warning)

    def _resolve(self) -> str:
        position, cursor = self._position, self._position.cursor
        if not self._options.makes_pins:
            return str(self._queries.ask("snapshot", self.settings, cursor))
        self._turn_to_first_endpoint()
        self._reporter.waiting_at(cursor)
        wanted = SnapshotWanted.at(cursor, self._options.share.world_size)
        run, shared_marks = self._options.run, self._options.shared_marks
        if run and shared_marks:
            position.mark = position.mark or shared_marks.get(run)
        request = ResolveRequest(self.settings, wanted, run, position.mark)
        header, _ = self._channel.request("resolve", request.to_header(), "resolved")
        resolved = Resolved.from_header(header)
        self._require("setting", self.settings.added(), resolved.applied)
        if resolved.pins_lost and request.mark:
            self._pins_were_lost()
            return self._resolve()
        position.resolved(resolved.snapshot)
        position.mark = resolved.mark or position.mark
        if run and position.mark and shared_marks is not None:
            shared_marks[run] = position.mark
        return resolved.snapshot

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
        has_pins = self._channel.is_at_first_endpoint and self._has_pins
        request = SubscribeRequest(
            self.settings,
            self._options.share,
            cursor,
            snapshot,
            0 if has_ended else FIRST_CREDIT,
            recover,
            shortcut,
            self._kind.features,
            run=self._options.run if has_pins else None,
            mark=self._position.mark,
            has_ended=has_ended,
            compact=True,
            skip=skip,
        )
        opened = subscribe(self._channel, request)
        self.warn_once(opened.warnings)
        return opened

    @property
    def _has_pins(self) -> bool:
        options = self._options
        return options.run is not None and options.snapshot is None and options.makes_pins

    def _turn_to_first_endpoint(self) -> None:
        if self._options.run is None:
            self._channel.prefer_first_endpoint()
        else:
            self._channel.use_first_endpoint()

    @property
    def _lost_pins_message(self) -> str:
        return f"The daemon has lost the pins of the run {self._options.run!r}."

    def _pins_were_lost(self) -> None:
        """A lone rank has none to part from, and so goes on."""
        if self._options.shared_marks:
            self._options.shared_marks.pop(str(self._options.run), None)
        if self._options.share.world_size > 1:
            raise StateError(
                f"{self._lost_pins_message} Its ranks might now read different data. Stop the job, "
                "and have every rank load the last checkpoint."
            )
        warn(
            f"{self._lost_pins_message} It goes on under new pins, so a replay may differ. If other "
            "processes read this same stream, have them all load the last checkpoint."
        )
        self._position.mark = None

    def _require(self, what: str, needed: Collection[str], confirmed: Collection[str]) -> None:
        if lacking := [name for name in needed if name not in confirmed]:
            raise VersionMismatchError(
                f"The daemon at {self._channel.endpoint} lacks the {what} {listed(lacking)}, which "
                "this stream's batches depend on. Upgrade shardfeed on its host."
            )

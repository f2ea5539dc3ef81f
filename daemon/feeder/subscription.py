"""One subscriber's segment. Its turns run in a feeder's threads, so they may block."""

import time
from collections.abc import Container, Iterator, MutableMapping

from shardfeed.daemon.feeder.host import DaemonHost
from shardfeed.daemon.feeder.opening import check_pins, open_reader, start_segment
from shardfeed.daemon.feeder.router import Reply, reply
from shardfeed.protocol.cursor import Cursor, Step
from shardfeed.protocol.errors import UsageError
from shardfeed.protocol.messages import MAX_CREDIT, MAX_REQUEST_BYTES, MAX_WHOLE_LEDGER_BYTES
from shardfeed.protocol.pages import Page
from shardfeed.protocol.requests import Opened, SubscribeRequest
from shardfeed.protocol.streams.interface import Reader

_QUICK_TURN_SECONDS = 0.02


class Subscription:
    """Its first turn opens the segment, and each later one gives a few batches."""

    def __init__(
        self,
        request_id: int,
        request: SubscribeRequest,
        host: DaemonHost,
        pages: MutableMapping[str, Page],
        replaces: "Subscription | None",
    ) -> None:
        self.id, self._host, self._pages = request_id, host, pages
        self._cursors: list[Cursor] = []
        """The request's, and each that was sent since. The client has the last one's pages."""
        self.request = request._replace(cursor=self._kept(request.cursor))
        self.is_quick = False
        """Whether its next turn will take only milliseconds."""
        self._previous: Subscription | None = replaces and (replaces._previous or replaces)
        """Held until this one is open, so that a map or a table that stays is not made again."""
        self._reader: Reader | None = None
        self._steps: Iterator[Step] | None = None
        self._sent = self._credit = 0
        self._finished = False
        self.grant(request.credit)

    @property
    def is_unanswered(self) -> bool:
        return not self._finished and self._steps is None

    @property
    def has_work(self) -> bool:
        return not self._finished and (self._steps is None or self._sent < self._credit)

    def grant(self, upto: int) -> None:
        self._credit = max(self._credit, min(upto, self._sent + MAX_CREDIT))

    def end(self) -> None:
        self._finished = True

    def take_turn(self, most_bytes: int) -> list[Reply]:
        try:
            return [self._open()] if self._steps is None else self._batches(self._steps, most_bytes)
        except BaseException:
            self._finished = True
            raise

    def _open(self) -> Reply:
        request, settings = self.request, self.request.settings
        segment = start_segment(request, self._host)
        mark, pins_lost = check_pins(request, self._host)
        shortcut, reader = None, None
        if request.has_ended:
            self._finished = True
        elif segment.skip_to:
            self._steps = iter([Step({}, 0.0, 0, segment.cursor.offset, segment.skip_to)])
        elif request.skip:
            reader = open_reader(settings, request.share, segment, self._host)
            self._steps = _skipping(reader, segment.cursor, request)
        elif request.shortcut:
            shortcut, self._finished = segment.location, True
        else:
            reader = open_reader(settings, request.share, segment, self._host)
            self._steps = reader.steps(segment.cursor, request.share)
        self._reader, self._previous = reader, None
        opened = Opened(
            segment.cursor,
            list(segment.warnings),
            list(reader.sources) if reader else [],
            shortcut,
            mark=mark,
            pins_lost=pins_lost,
            ends_early=segment.skip_to is not None,
        )
        return reply("opened", self.id, opened.to_header(self._left_out_of(segment.cursor)))

    def _batches(self, steps: Iterator[Step], most_bytes: int) -> list[Reply]:
        replies: list[Reply] = []
        size, started = 0, time.monotonic()
        while self.has_work and size < most_bytes:
            step = next(steps)
            left_out = self._left_out_of(step.following) if step.following else None
            header = {"seq": self._sent, **step.to_header(left_out)}
            message = reply("batch", self.id, header, step.arrays, compact=self.request.compact)
            replies.append(Reply(message.frames, step.rows, step.nbytes))
            size += replies[-1].bytes
            self._sent += 1
            self._finished = step.following is not None or not step.arrays
        was_quick = time.monotonic() - started < _QUICK_TURN_SECONDS
        self.is_quick = was_quick and self._reader is not None and self._reader.is_quick
        return replies

    def _left_out_of(self, cursor: Cursor) -> Container[str] | None:
        """The pages that the client has, as `cursor` is sent. None if it takes only whole ledgers."""
        known = self._cursors[-1].pages
        self._kept(cursor)
        if self.request.compact:
            return known
        if cursor.ledger and cursor.ledger.nbytes > MAX_WHOLE_LEDGER_BYTES:
            raise UsageError(
                f"This stream's list of shards passes the limit of {MAX_REQUEST_BYTES >> 20} MiB for "
                "a client that sends it whole. Subscribe with `compact`."
            )
        return None

    def _kept(self, cursor: Cursor) -> Cursor:
        self._cursors.append(cursor.kept_in(self._pages))
        return self._cursors[-1]


def _skipping(reader: Reader, cursor: Cursor, request: SubscribeRequest) -> Iterator[Step]:
    """A generator, so that the work is done after `opened` has been sent."""
    yield reader.skip(cursor, request.share.world_size, request.skip)

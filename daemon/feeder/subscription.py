"""One subscriber's segment. Its turns run in a feeder's threads, so they may block."""

import time
from collections.abc import Container, Iterator, MutableMapping
from contextlib import suppress
from itertools import islice
from typing import Any

from shardfeed.daemon.feeder.cache import RecentCache
from shardfeed.daemon.feeder.host import DaemonHost
from shardfeed.daemon.feeder.resolve import check_pins
from shardfeed.daemon.feeder.router import Reply, reply
from shardfeed.daemon.feeder.segments.interface import Segment, Segments
from shardfeed.daemon.feeder.segments.kinds import segments_of
from shardfeed.protocol.errors import ShardfeedError, SnapshotGoneError, UsageError
from shardfeed.protocol.streams.cursor import Cursor, Step
from shardfeed.protocol.streams.interface import SegmentReader
from shardfeed.protocol.streams.kinds import KINDS
from shardfeed.protocol.streams.paged_ledger import Page
from shardfeed.protocol.streams.settings import Settings
from shardfeed.protocol.streams.world import World
from shardfeed.protocol.wire.batches import write_step, write_steps
from shardfeed.protocol.wire.messages import MAX_CREDIT, MAX_REQUEST_BYTES, MAX_WHOLE_LEDGER_BYTES
from shardfeed.protocol.wire.pages import pages_of, with_pages_from
from shardfeed.protocol.wire.requests import Opened, SubscribeRequest, write_opened

_QUICK_TURN_SECONDS = 0.02
_CACHED_PLAN_BYTES = 128 << 20


class Subscription:
    """A subscriber is served in turns. The first opens the segment, and each later one gives batches."""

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
        """Cursors that are held so that their pages stay in the feeder's weak pool. The client has
        the pages of the last one."""
        self.request = request._replace(cursor=self._hold(request.cursor))
        self.is_quick = False
        """Whether the next turn will take only milliseconds."""
        self._previous: Subscription | None = replaces and (replaces._previous or replaces)
        """The subscription that this one replaces. It is held until this one is open, so that a memory
        map or a table of shards that both need is not made again."""
        self._reader: SegmentReader | None = None
        self._steps: Iterator[Step] | None = None
        self._sent = self._credit = 0
        self._finished = False
        self.grant(request.credit)

    @property
    def is_unanswered(self) -> bool:
        """Whether the client still waits for `opened`."""
        return not self._finished and self._steps is None

    @property
    def has_work(self) -> bool:
        return not self._finished and (self._steps is None or self._sent < self._credit)

    def grant(self, upto: int) -> None:
        """Raise the credit, so that batches may be sent until `upto` of them have been."""
        self._credit = max(self._credit, min(upto, self._sent + MAX_CREDIT))

    def end(self) -> None:
        self._finished = True

    def take_turn(self, most_bytes: int) -> list[Reply]:
        """Open the segment, or make batches until the credit ends or they reach `most_bytes`."""
        try:
            return [self._open()] if self._steps is None else self._batches(self._steps, most_bytes)
        except BaseException:
            self._finished = True
            raise

    def _open(self) -> Reply:
        request, settings = self.request, self.request.settings
        segment = _start_segment(request, self._host)
        receipt, pins_lost = check_pins(request, self._host)
        shortcut, reader, outlook = None, None, None
        if request.has_ended:
            self._finished = True
        elif segment.skip_to:
            self._steps = iter([Step({}, 0.0, 0, segment.cursor.offset, segment.skip_to)])
        elif request.skip:
            reader = open_reader(settings, request.world, segment, self._host)
            self._steps = _skip_step(reader, segment.cursor, request)
        elif request.shortcut:
            shortcut, self._finished = segment.location, True
        else:
            reader = open_reader(settings, request.world, segment, self._host)
            self._steps = reader.steps(segment.cursor, request.world, narrow=request.compact)
            outlook = reader.outlook(segment.cursor)
        self._reader, self._previous = reader, None
        opened = Opened(
            segment.cursor,
            list(segment.warnings),
            list(reader.sources) if reader else [],
            shortcut,
            receipt=receipt,
            pins_lost=pins_lost,
            ends_early=segment.skip_to is not None,
            outlook=outlook,
        )
        return reply(
            "opened", self.id, write_opened(opened, self._pages_to_leave_out(segment.cursor))
        )

    def _batches(self, steps: Iterator[Step], most_bytes: int) -> list[Reply]:
        taken: list[Step] = []
        size, started = 0, time.monotonic()
        for step in islice(steps, self._credit - self._sent):
            taken.append(step)
            size += step.nbytes
            if step.following or not step.arrays:
                self._finished = True
            if self._finished or size >= most_bytes:
                break
        replies = self._messages(taken, size)
        self._sent += len(taken)
        was_quick = time.monotonic() - started < _QUICK_TURN_SECONDS
        self.is_quick = was_quick and self._reader is not None and self._reader.is_quick
        return replies

    def _messages(self, steps: list[Step], size: int) -> list[Reply]:
        following = steps[-1].following
        left_out = self._pages_to_leave_out(following) if following else None
        if self.request.compact:
            fields, frames = write_steps(steps, left_out)
            message = reply("batches", self.id, {"seq": self._sent, **fields}, frames)
            return [Reply(message.frames, sum([step.rows for step in steps]), size)]
        replies = []
        for seq, step in enumerate(steps, self._sent):
            message = reply(
                "batch", self.id, {"seq": seq, **write_step(step, left_out)}, step.arrays
            )
            replies.append(Reply(message.frames, step.rows, step.nbytes))
        return replies

    def _pages_to_leave_out(self, cursor: Cursor) -> Container[str] | None:
        """Return the pages to leave out when `cursor` is sent, or None if the client needs it whole."""
        known = pages_of(self._cursors[-1])
        self._hold(cursor)
        if self.request.compact:
            return known
        if cursor.ledger and cursor.ledger.nbytes > MAX_WHOLE_LEDGER_BYTES:
            raise UsageError(
                f"This stream's list of shards passes the limit of {MAX_REQUEST_BYTES >> 20} MiB for "
                "a client that sends it whole. Subscribe with `compact`."
            )
        return None

    def _hold(self, cursor: Cursor) -> Cursor:
        """Return the cursor with its pages shared through the feeder's pool, and keep them there."""
        self._cursors.append(with_pages_from(self._pages, cursor))
        return self._cursors[-1]


def _skip_step(reader: SegmentReader, cursor: Cursor, request: SubscribeRequest) -> Iterator[Step]:
    """Yield the step that answers a skip. As a generator, this runs only after `opened` has been sent."""
    yield reader.skip(cursor, request.world.size, request.skip)


def open_reader(
    settings: Settings, world: World, segment: Segment, host: DaemonHost
) -> SegmentReader:
    """Return the segment's reader, which all the ranks that read this segment share."""
    cursor, location = segment.cursor, segment.location
    plan_bytes = _CACHED_PLAN_BYTES if world.size > 1 else 0
    return host.cached(
        ("reader", cursor.segment_key, repr(location), plan_bytes),
        lambda: KINDS[settings.kind].open_reader(
            settings, cursor, location, RecentCache(plan_bytes)
        ),
    )


def _start_segment(request: SubscribeRequest, host: DaemonHost) -> Segment:
    """Return the request's segment, with the warnings about the newest data added to its own."""
    segments, segment = segments_of(request.settings, host), Segment(request.cursor, {})
    if not request.has_ended:
        try:
            segment = segments.start(
                request.cursor, request.snapshot, may_end_early=request.recover
            )
        except SnapshotGoneError as gone:
            raise SnapshotGoneError(
                f"{gone} {_remedy_for_loss(segments, request.cursor)}"
            ) from None

    def find_warnings() -> list[str]:
        warnings = host.problems()
        # The segment does not depend on the newest data, so a failure here must not stop it.
        with suppress(ShardfeedError):
            warnings += segments.warnings_about_newest_data(segment.cursor)
        return warnings

    if request.has_ended:  # no later segment would make up for an answer that is a second old
        warnings = find_warnings()
    else:
        key = "warnings", segment.cursor.segment_key
        warnings = host.recent_answer(key, request.world.size, find_warnings)
    return segment._replace(warnings=(*segment.warnings, *warnings))


def _remedy_for_loss(segments: Segments[Any], cursor: Cursor) -> str:
    """Return the remedy for a snapshot that is gone. It is the one that loses the least training."""
    if not segments.needs_its_snapshot(cursor):
        return (
            "To go on from the newest data, load the stream's state under a new run name (or none), "
            "and pass no snapshot= or version=."
        )
    return (
        "To start this epoch again on the newest data, open the stream under a new run name (or "
        f"none), and call skip_to_epoch({cursor.epoch}) in place of loading its state."
    )

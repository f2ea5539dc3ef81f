"""Choosing a segment's snapshot, and starting the segment. This runs in the threads of its kind."""

from contextlib import suppress
from functools import partial

from shardfeed.daemon.feeder.host import DaemonHost
from shardfeed.daemon.feeder.sharing import RecentWork
from shardfeed.protocol.cursor import Cursor
from shardfeed.protocol.errors import (
    NotReadyError,
    ShardfeedError,
    SnapshotGoneError,
)
from shardfeed.protocol.requests import (
    PINS_KEPT,
    PINS_LOST,
    RANKS_PARTED,
    Resolved,
    ResolveRequest,
    SubscribeRequest,
)
from shardfeed.protocol.settings import Settings, Share
from shardfeed.protocol.streams.interface import Pin, Reader, Segment, SegmentWanted, SnapshotWanted
from shardfeed.protocol.streams.kinds import KINDS

_SHARED_PLAN_BYTES = 128 << 20


def resolve(request: ResolveRequest, host: DaemonHost) -> Resolved:
    """The pin comes last, so a request that fails pins nothing."""
    settings, kind = request.settings, KINDS[request.settings.kind]
    wanted = SnapshotWanted(request.cursor, request.share.world_size, request.is_first)
    place = request.cursor.epoch, request.cursor.round

    def choose() -> Pin:
        if wanted.is_first:
            host.catch_up()
        return kind.choose_snapshot(settings, wanted, host)

    def checked(snapshot: str) -> str:
        if wanted.is_first and kind.check_start:
            kind.check_start(settings, snapshot, request.snapshot is None, host)
        return snapshot

    def find_or_make_pin() -> Resolved:
        found = host.find_pin(place, request.mark)
        if found.pins_lost:
            return Resolved("", pins_lost=True)
        if found.pin is not None:
            return Resolved(checked(found.pin.snapshot), found.mark)
        key = "pin", place, wanted.world_size, wanted.is_first
        found = host.together(key, lambda: host.make_pin(place, choose()))
        assert found.pin is not None
        return Resolved(found.pin.snapshot, found.mark)

    if request.snapshot:
        return Resolved(checked(request.snapshot))
    if request.run is None:
        return Resolved(choose().snapshot)
    key = "resolve", place, request.mark, wanted.is_first
    return host.recently(key, wanted.world_size, find_or_make_pin)


def start_segment(request: SubscribeRequest, host: DaemonHost) -> Segment:
    """The kind's segment, with the warnings of its review."""
    settings, cursor = request.settings, request.cursor
    kind = KINDS[settings.kind]
    segment = Segment(cursor, {})
    if not request.has_ended:
        wanted = SegmentWanted(cursor, request.snapshot, request.recover)
        try:
            segment = kind.start_segment(settings, wanted, host)
        except SnapshotGoneError as gone:
            raise SnapshotGoneError(f"{gone} {_without_snapshot(request)}") from None
    return segment._replace(warnings=(*segment.warnings, *_review(request, segment.cursor, host)))


def _review(request: SubscribeRequest, cursor: Cursor, host: DaemonHost) -> list[str]:
    def review() -> list[str]:
        warnings = host.problems()
        # The segment does not depend on the newest data, and the next one is reviewed too.
        with suppress(ShardfeedError):
            warnings += KINDS[request.settings.kind].review(request.settings, cursor, host)
        return warnings

    if request.has_ended:  # no later review would make up for a stale one
        return review()
    return host.recently(("review", cursor.segment_key), request.share.world_size, review)


def open_reader(settings: Settings, share: Share, segment: Segment, host: DaemonHost) -> Reader:
    """One for all the ranks that read this segment."""
    cursor, location = segment.cursor, segment.location
    plan_bytes = _SHARED_PLAN_BYTES if share.world_size > 1 else 0
    return host.shared(
        ("reader", cursor.segment_key, repr(location), plan_bytes),
        lambda: KINDS[settings.kind].open_reader(
            settings, cursor, location, RecentWork(plan_bytes)
        ),
    )


def check_pins(request: SubscribeRequest, host: DaemonHost) -> tuple[str | None, bool]:
    """A mark for a rank that has none, and whether its segment has been pinned anew to other data."""
    if request.run is None:
        return None, False
    try:
        if request.mark is None:
            return host.mark(), False
        cursor = request.cursor._replace(snapshot=request.snapshot)
        key = "pins", cursor.epoch, cursor.round, cursor.snapshot, request.mark
        ask = partial(state_of_pins, cursor, request.mark, host)
        return None, host.recently(key, request.share.world_size, ask) == RANKS_PARTED
    except (NotReadyError, SnapshotGoneError):
        return None, False  # a full disk or damaged pins stop the run only when it needs a pin


def state_of_pins(cursor: Cursor, mark: str, host: DaemonHost) -> str:
    """What has become of the pins that `mark` stands for, for a rank that reads at `cursor`."""
    found = host.find_pin((cursor.epoch, cursor.round), mark)
    if not found.pins_lost:
        return PINS_KEPT
    return RANKS_PARTED if found.pin and found.pin.snapshot != cursor.snapshot else PINS_LOST


def _without_snapshot(request: SubscribeRequest) -> str:
    """The remedy that loses least."""
    if not KINDS[request.settings.kind].needs_its_snapshot(request.settings, request.cursor):
        return (
            "To go on from the newest data, load the stream's state under a new run name (or none), "
            "and pass no snapshot= or version=."
        )
    return (
        "To start this epoch again on the newest data, open the stream under a new run name (or "
        f"none), and call skip_to_epoch({request.cursor.epoch}) in place of loading its state."
    )

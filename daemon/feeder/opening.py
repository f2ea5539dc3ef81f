"""Choosing a segment's snapshot, and starting the segment. This runs in the threads of its kind."""

from functools import partial

from shardfeed.daemon.feeder.host import DaemonHost
from shardfeed.daemon.feeder.sharing import RecentWork
from shardfeed.protocol.cursor import Cursor
from shardfeed.protocol.errors import (
    NotReadyError,
    ShardfeedError,
    SnapshotGoneError,
    VersionMismatchError,
)
from shardfeed.protocol.requests import Resolved, ResolveRequest, SubscribeRequest
from shardfeed.protocol.settings import Settings, Share
from shardfeed.protocol.streams.interface import Reader, Segment, SegmentWanted
from shardfeed.protocol.streams.kinds import KINDS
from shardfeed.protocol.text import listed

_SHARED_PLAN_BYTES = 128 << 20


def resolve(request: ResolveRequest, host: DaemonHost) -> Resolved:
    """The pin comes last, so a request that fails pins nothing."""
    settings, wanted = request.settings, request.wanted
    choose, applied = KINDS[settings.kind].choose_snapshot, list(settings.to_plain())
    if request.run is None:
        return Resolved(choose(settings, wanted, host).snapshot, applied, None, pins_lost=False)
    place = wanted.epoch, wanted.round

    def find_or_make_pin() -> Resolved:
        found = host.find_pin(place, request.mark)
        if found.pins_lost:
            return Resolved("", applied, None, pins_lost=True)
        if found.pin is None:
            found = host.together(
                ("pin", repr(wanted)), lambda: host.make_pin(place, choose(settings, wanted, host))
            )
        assert found.pin is not None
        return Resolved(found.pin.snapshot, applied, found.mark, pins_lost=False)

    return host.recently(("resolve", place, request.mark), wanted.world_size, find_or_make_pin)


def start_segment(request: SubscribeRequest, host: DaemonHost) -> Segment:
    """The kind's segment, with the warnings of its review."""
    settings, cursor = request.settings, request.cursor
    kind = KINDS[settings.kind]
    require_features(settings, cursor)
    segment = Segment(cursor, {})
    if not request.has_ended:
        wanted = SegmentWanted(cursor, request.snapshot, request.recover, request.features)
        try:
            segment = kind.start_segment(settings, wanted, host)
        except SnapshotGoneError as gone:
            raise SnapshotGoneError(f"{gone} {_without_snapshot(request)}") from None
    return segment._replace(warnings=(*segment.warnings, *_review(request, segment.cursor, host)))


def require_features(settings: Settings, cursor: Cursor) -> None:
    known = KINDS[settings.kind].features
    if unknown := [f"{name:.60}" for name in cursor.features if name not in known]:
        raise VersionMismatchError(
            f"This daemon lacks the feature {listed(unknown)}, which the stream's position "
            "depends on. Upgrade shardfeed on the daemon's host."
        )


def _review(request: SubscribeRequest, cursor: Cursor, host: DaemonHost) -> list[str]:
    review = partial(KINDS[request.settings.kind].review, request.settings, cursor, host)
    try:
        if request.has_ended:  # no later review would make up for a stale one
            return review()
        return host.recently(("review", cursor.segment_key), request.share.world_size, review)
    except ShardfeedError:
        return []  # the segment does not depend on the newest data, and the next is reviewed too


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
        asked = (request.cursor.epoch, request.cursor.round), request.mark
        found = host.recently(asked, request.share.world_size, partial(host.find_pin, *asked))
    except (NotReadyError, SnapshotGoneError):
        return None, False  # a full disk or damaged pins stop the run only when it needs a pin
    return (
        None,
        found.pins_lost and found.pin is not None and found.pin.snapshot != request.snapshot,
    )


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

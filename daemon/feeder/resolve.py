"""Finding or making the pin that says which snapshot a run's segment reads, and noticing lost pins."""

from functools import partial

from shardfeed.daemon.feeder.host import DaemonHost
from shardfeed.daemon.feeder.segments.interface import SnapshotWanted
from shardfeed.daemon.feeder.segments.kinds import segments_of
from shardfeed.daemon.store.pins import Pin
from shardfeed.protocol.errors import (
    NotReadyError,
    SnapshotGoneError,
)
from shardfeed.protocol.streams.cursor import Cursor
from shardfeed.protocol.wire.requests import (
    PINS_KEPT,
    PINS_LOST,
    RANKS_PARTED,
    Resolved,
    ResolveRequest,
    SubscribeRequest,
)


def resolve(request: ResolveRequest, host: DaemonHost) -> Resolved:
    """Answer a `resolve` request. The pin is made last, so a request that fails pins nothing."""
    segments = segments_of(request.settings, host)
    wanted = SnapshotWanted(request.cursor, request.world.size, request.is_first)
    segment = request.cursor.epoch, request.cursor.round

    def choose() -> Pin:
        if wanted.is_first:
            host.catch_up()
        return segments.choose_snapshot(wanted)

    def checked(snapshot: str) -> str:
        if wanted.is_first:
            segments.check_first_snapshot(snapshot, is_pinned=request.snapshot is None)
        return snapshot

    def find_or_make_pin() -> Resolved:
        found = host.supervisor.find_pin(host.journal, segment, request.receipt)
        if found.pins_lost:
            return Resolved("", pins_lost=True)
        if found.pin is not None:
            return Resolved(checked(found.pin.snapshot), found.receipt)
        key = "pin", segment, wanted.world_size, wanted.is_first
        found = host.single_flight(
            key, lambda: host.supervisor.make_pin(host.journal, segment, choose())
        )
        assert found.pin is not None
        return Resolved(found.pin.snapshot, found.receipt)

    if request.snapshot:
        return Resolved(checked(request.snapshot))
    if request.run is None:
        return Resolved(choose().snapshot)
    key = "resolve", segment, request.receipt, wanted.is_first
    return host.recent_answer(key, wanted.world_size, find_or_make_pin)


def check_pins(request: SubscribeRequest, host: DaemonHost) -> tuple[str | None, bool]:
    """Return a receipt for a subscriber that has none, and whether the ranks have parted.

    They have parted if the run's pins were lost, and this segment has been pinned anew to other data.
    """
    if request.run is None:
        return None, False
    try:
        if request.receipt is None:
            return host.supervisor.receipt(host.journal), False
        cursor = request.cursor._replace(snapshot=request.snapshot)
        key = "pins", cursor.epoch, cursor.round, cursor.snapshot, request.receipt
        ask = partial(state_of_pins, cursor, request.receipt, host)
        return None, host.recent_answer(key, request.world.size, ask) == RANKS_PARTED
    except (NotReadyError, SnapshotGoneError):
        return None, False  # a full disk or damaged pins stop the run only when it needs a pin


def state_of_pins(cursor: Cursor, receipt: str, host: DaemonHost) -> str:
    """Return what has become of the pins on `receipt`, for a rank that reads at `cursor`."""
    found = host.supervisor.find_pin(host.journal, (cursor.epoch, cursor.round), receipt)
    if not found.pins_lost:
        return PINS_KEPT
    return RANKS_PARTED if found.pin and found.pin.snapshot != cursor.snapshot else PINS_LOST

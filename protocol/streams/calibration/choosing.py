"""Which snapshot a calibration epoch reads.

The ledger's field `last` holds the snapshot of the last epoch that was begun, and its sets' shapes.
The next epoch takes the newest snapshot only if that has the same shapes.
"""

from typing import NamedTuple, Self

from shardfeed.protocol.errors import NotReadyError, ProtocolError, SnapshotGoneError, UsageError
from shardfeed.protocol.messages import field, optional
from shardfeed.protocol.objects import snapshot_name, versions_in
from shardfeed.protocol.streams.calibration.files import locate, open_files
from shardfeed.protocol.streams.calibration.samples import require_samples
from shardfeed.protocol.streams.calibration.settings import CalibrationSettings
from shardfeed.protocol.streams.calibration.shapes import Shape, as_streamed, differences, shape_of
from shardfeed.protocol.streams.interface import Host, Pin, Plain, SnapshotWanted


class Last(NamedTuple):
    snapshot: str
    """After a change of sets, it has an empty version for each that is new."""
    shapes: list[Shape] | None
    """None if the state has format 1, which does not record them."""
    goes_on: bool = False
    """Whether that epoch is not over, so that the sets that it began with must stay as they were."""

    @classmethod
    def from_plain(cls, plain: Plain, sets: int) -> Self:
        last = cls(
            field(plain, "snapshot", str), optional(plain, "shapes", list), "goes_on" in plain
        )
        kinds = [dict] * sets if last.shapes is None else list(map(type, last.shapes))
        if kinds != [dict] * sets or len(versions_in(last.snapshot)) != sets:
            raise ProtocolError("The ledger does not hold one shape for each set.")
        return last

    def to_plain(self) -> Plain:
        return {name: value for name, value in self._asdict().items() if value is not False}

    def filled_from(self, snapshot: str) -> str:
        pairs = zip(versions_in(self.snapshot), versions_in(snapshot), strict=True)
        return snapshot_name(own or other for own, other in pairs)


def choose_snapshot(settings: CalibrationSettings, wanted: SnapshotWanted, host: Host) -> Pin:
    chosen = newest = host.newest()
    last = _last_epoch(settings, wanted, host)
    if last and last.snapshot == newest and settings.changed_at is None:
        return Pin(newest)
    if last and last.goes_on:
        chosen = last.filled_from(newest)
        try:
            locate(host, chosen)
        except SnapshotGoneError as gone:
            raise SnapshotGoneError(f"{gone} {how_to_take(wanted.cursor.epoch)}") from None
    if not (last and last.shapes):
        _require_agreement(shapes_of(settings, chosen, host), newest, host)
    elif changes := differences(last.shapes, shapes_of(settings, chosen, host)):
        chosen = last.filled_from(newest)
        try:
            unlike = differences(last.shapes, shapes_of(settings, chosen, host))
        except SnapshotGoneError:
            raise SnapshotGoneError(
                f"In the newest sets {changes}, and this stream's own snapshot is gone. Put back "
                f"the files and settings that it was built from. {how_to_take(wanted.cursor.epoch)}"
            ) from None
        if unlike:
            raise UsageError(
                f"In a set that this stream is to add, {unlike}. Build it as the others were built. "
                f"{how_to_take(wanted.cursor.epoch)}"
            )
    require_samples(settings, open_files(locate(host, chosen)))
    return Pin(chosen)


def shapes_of(settings: CalibrationSettings, snapshot: str, host: Host) -> list[Shape]:
    files = open_files(locate(host, snapshot))
    return [shape_of(as_streamed(file.trailer, settings)) for file in files]


def how_to_take(epoch: int | str) -> str:
    return (
        "To take the new sets, open the stream under a new run name (or none), and call "
        f"skip_to_epoch({epoch}) in place of loading its state."
    )


def _last_epoch(settings: CalibrationSettings, wanted: SnapshotWanted, host: Host) -> Last | None:
    cursor = wanted.cursor
    if cursor.ledger and "last" in cursor.ledger:
        return Last.from_plain(cursor.ledger["last"], len(settings.sets))
    # A state of format 1 does not name the last epoch's snapshot, but the run's pins do.
    pin = host.pinned(settings.pin_key(), cursor.epoch - 1) if cursor.epoch else None
    try:
        return pin and Last(pin.snapshot, shapes_of(settings, pin.snapshot, host))
    except SnapshotGoneError:
        return None


def _require_agreement(shapes: list[Shape], newest: str, host: Host) -> None:
    """After a reload the sets are rebuilt one at a time. Once they are, only widths can differ."""
    if all(shape == shapes[0] for shape in shapes):
        return
    host.require_up_to_date()
    if host.newest() != newest:
        raise NotReadyError("The sets are being rebuilt.")

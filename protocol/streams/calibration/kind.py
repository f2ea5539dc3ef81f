"""Choosing, starting and opening an epoch of a calibration stream.

The ledger's one field, `last`, holds the snapshot of the last epoch that was begun, and its sets'
shapes. The next epoch takes the newest snapshot only if that has the same shapes.
"""

from typing import NamedTuple

from shardfeed.protocol.cursor import Cursor
from shardfeed.protocol.errors import NotReadyError, ProtocolError, SnapshotGoneError
from shardfeed.protocol.messages import field
from shardfeed.protocol.objects import DamagedObjectError
from shardfeed.protocol.pages import PagedLedger
from shardfeed.protocol.stamp import Stamp
from shardfeed.protocol.streams.calibration.reader import CalibrationReader
from shardfeed.protocol.streams.calibration.settings import CalibrationSettings
from shardfeed.protocol.streams.calibration.shapes import (
    Shape,
    differences,
    require_one_width,
    shape_of,
)
from shardfeed.protocol.streams.calibration.snapshot import (
    CalibrationFile,
    Trailer,
    open_calibration_file,
)
from shardfeed.protocol.streams.interface import (
    Host,
    Location,
    Pin,
    Segment,
    SegmentWanted,
    Shared,
    SnapshotWanted,
    StreamKind,
)

SHAPES = "shapes"


class _Last(NamedTuple):
    snapshot: str
    shapes: list[Shape]


def choose_snapshot(settings: CalibrationSettings, wanted: SnapshotWanted, host: Host) -> Pin:
    newest, last = host.newest(), _last_epoch(settings, wanted, host)
    if last and last.snapshot == newest:
        return Pin(newest)
    trailers = _trailers(host, newest)
    if last is None:
        _require_agreement(trailers, newest, host)
    elif changes := differences(last.shapes, list(map(shape_of, trailers))):
        try:
            host.locate(last.snapshot)
        except SnapshotGoneError:
            raise SnapshotGoneError(
                f"In the newest sets {changes}, and this stream's own snapshot is gone. Put back "
                f"the files and settings that it was built from. {_how_to_take(wanted.epoch)}"
            ) from None
        return Pin(last.snapshot)
    return Pin(newest)


def start_segment(settings: CalibrationSettings, wanted: SegmentWanted, host: Host) -> Segment:
    location, cursor = (
        _locate(host, wanted.snapshot),
        wanted.cursor._replace(snapshot=wanted.snapshot),
    )
    # A released client's states must keep their keys, so it gets no ledger.
    if SHAPES in wanted.features:
        last = _Last(wanted.snapshot, [shape_of(file.trailer) for file in _open(location)])
        ledger = PagedLedger.of({**(cursor.ledger or {}), "last": last._asdict()})
        cursor = cursor._replace(ledger=ledger)
    return Segment(cursor, location)


def open_reader(
    settings: CalibrationSettings, cursor: Cursor, location: Location, shared: Shared
) -> CalibrationReader:
    return CalibrationReader(settings, _open(location), shared)


def review(settings: CalibrationSettings, cursor: Cursor, host: Host) -> list[str]:
    if cursor.snapshot is None or (newest := host.newest()) == cursor.snapshot:
        return []
    ours, others = (list(map(shape_of, _trailers(host, one))) for one in (cursor.snapshot, newest))
    if changes := differences(ours, others):
        return [
            f"In the newest sets {changes}. So this stream keeps its snapshot, and takes no new "
            f"data. {_how_to_take('EPOCH')}"
        ]
    return []


def _how_to_take(epoch: int | str) -> str:
    return (
        "To take the new sets, open the stream under a new run name (or none), and call "
        f"skip_to_epoch({epoch}) in place of loading its state."
    )


def _last_epoch(settings: CalibrationSettings, wanted: SnapshotWanted, host: Host) -> _Last | None:
    if wanted.last:
        last = _Last(field(wanted.last, "snapshot", str), field(wanted.last, "shapes", list))
        if [type(shape) for shape in last.shapes] != [dict] * len(settings.sets):
            raise ProtocolError("The ledger does not hold one shape for each set.")
        return last
    # Released clients and their states do not say, but the run's pins do.
    pin = host.pinned(settings.pin_key(), wanted.epoch - 1) if wanted.epoch else None
    try:
        return pin and _Last(pin.snapshot, list(map(shape_of, _trailers(host, pin.snapshot))))
    except SnapshotGoneError:
        return None


def _require_agreement(trailers: list[Trailer], snapshot: str, host: Host) -> None:
    """After a reload the sets are rebuilt one at a time."""
    first, *others = map(shape_of, trailers)
    if all(shape == first for shape in others):
        return
    host.require_up_to_date()
    if host.newest() != snapshot:
        raise NotReadyError("The sets are being rebuilt.")
    require_one_width(trailers)  # all else comes from the configuration, and so agrees by now


def _locate(host: Host, snapshot: str) -> Location:
    return {"files": [(f"{host.store_dir}/{key}", stamp) for key, stamp in host.locate(snapshot)]}


def _open(location: Location) -> list[CalibrationFile]:
    try:
        return [open_calibration_file(path, Stamp(*stamp)) for path, stamp in location["files"]]
    except FileNotFoundError:
        raise DamagedObjectError from None


def _trailers(host: Host, snapshot: str) -> list[Trailer]:
    return [file.trailer for file in _open(_locate(host, snapshot))]


KIND = StreamKind(
    CalibrationSettings,
    "calibration",
    start_segment,
    open_reader,
    has_shortcut=True,
    features=frozenset({SHAPES}),
    choose_snapshot=choose_snapshot,
    review=review,
)

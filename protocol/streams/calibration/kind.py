"""Starting and opening an epoch of a calibration stream."""

from shardfeed.protocol.cursor import Cursor
from shardfeed.protocol.objects import DamagedObjectError
from shardfeed.protocol.stamp import Stamp
from shardfeed.protocol.streams.calibration.reader import CalibrationReader
from shardfeed.protocol.streams.calibration.settings import CalibrationSettings
from shardfeed.protocol.streams.calibration.snapshot import open_calibration_file
from shardfeed.protocol.streams.interface import Host, Location, Segment, StreamKind


def start_segment(
    settings: CalibrationSettings, cursor: Cursor, snapshot: str, recover: bool, host: Host
) -> Segment:
    files = [(f"{host.store_dir}/{key}", stamp) for key, stamp in host.locate(snapshot)]
    return Segment(cursor._replace(snapshot=snapshot), {"files": files})


def open_reader(
    settings: CalibrationSettings, cursor: Cursor, location: Location
) -> CalibrationReader:
    try:
        files = [open_calibration_file(path, Stamp(*stamp)) for path, stamp in location["files"]]
    except FileNotFoundError:
        raise DamagedObjectError from None
    return CalibrationReader(settings, files)


KIND = StreamKind(CalibrationSettings, "calibration", start_segment, open_reader, has_shortcut=True)

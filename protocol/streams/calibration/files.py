"""From a calibration snapshot's name to its open files, by way of a list that can be sent."""

from typing import Any

from shardfeed.protocol.objects import DamagedObjectError, versions_in
from shardfeed.protocol.stamp import Stamp
from shardfeed.protocol.streams.calibration.snapshot import CalibrationFile, open_calibration_file
from shardfeed.protocol.streams.interface import Host

Located = list[tuple[str, Any]]
"""Each set's path and stamp."""


def locate(host: Host, snapshot: str) -> Located:
    """One of the stream's own sets."""
    return [(f"{host.store_dir}/{key}", stamp) for key, stamp in host.locate(snapshot)]


def locate_any(host: Host, snapshot: str) -> Located:
    """One of whatever sets."""
    stored = (host.locate(version, "calibration")[0] for version in versions_in(snapshot))
    return [(f"{host.store_dir}/{key}", stamp) for key, stamp in stored]


def open_files(located: Located) -> list[CalibrationFile]:
    try:
        return [open_calibration_file(path, Stamp(*stamp)) for path, stamp in located]
    except FileNotFoundError:
        raise DamagedObjectError from None

"""From a calibration snapshot's name to its open files, by way of a list that can be sent."""

from typing import Any

from shardfeed.protocol.objects import DamagedObjectError, versions_in
from shardfeed.protocol.stamp import Stamp
from shardfeed.protocol.streams.calibration.snapshot import CalibrationFile, open_calibration_file
from shardfeed.protocol.streams.interface import Host

Located = list[tuple[str, Any]]
"""Each set's path and stamp."""


def locate(host: Host, snapshot: str, kind: str | None = None) -> Located:
    """One of the stream's own sets; or, given the `kind`, a single version of any set."""
    return [(f"{host.store_dir}/{key}", stamp) for key, stamp in host.locate(snapshot, kind)]


def locate_any(host: Host, snapshot: str) -> Located:
    """One of whatever sets."""
    return [file for one in versions_in(snapshot) for file in locate(host, one, "calibration")]


def open_files(located: Located) -> list[CalibrationFile]:
    try:
        return [open_calibration_file(path, Stamp(*stamp)) for path, stamp in located]
    except FileNotFoundError:
        raise DamagedObjectError from None

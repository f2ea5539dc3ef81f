"""The table of each kind of stream's `Segments`."""

from typing import Any

from shardfeed.daemon.feeder.segments.calibration import CalibrationSegments
from shardfeed.daemon.feeder.segments.interface import Host, Segments
from shardfeed.daemon.feeder.segments.tokens.rounds import TokenSegments
from shardfeed.daemon.feeder.segments.validation import ValidationSegments
from shardfeed.protocol.streams.settings import Settings

SEGMENTS: dict[str, type[Segments[Any]]] = {
    "calibration": CalibrationSegments,
    "tokens": TokenSegments,
    "validation": ValidationSegments,
}


def segments_of(settings: Settings, host: Host) -> Segments[Any]:
    return SEGMENTS[settings.kind](settings, host)

"""A set's shape: all that a trainer depends on besides the samples. It never changes in a stream."""

from collections.abc import Sequence
from typing import Any

from shardfeed.protocol.errors import UsageError
from shardfeed.protocol.streams.calibration.snapshot import Trailer

Shape = dict[str, Any]
_KEYS = {
    "width": "the width (calibration.dim)",
    "query_prefix": "calibration.query_prefix",
    "doc_prefix": "calibration.doc_prefix",
    "eos": "calibration.eos",
    "pad": "calibration.pad",
}


def shape_of(trailer: Trailer) -> Shape:
    return {key: getattr(trailer, key) for key in _KEYS}


def differences(ours: Sequence[Shape], others: Sequence[Shape]) -> str:
    """In words, or "" if the two lists of sets have the same shapes."""
    found = {
        f"{what} is {other.get(key)!r:.100}, not {own.get(key)!r:.100}": None
        for own, other in zip(ours, others, strict=True)
        for key, what in _KEYS.items()
        if own.get(key) != other.get(key)
    }
    return "; ".join(found)


def require_one_width(trailers: Sequence[Trailer]) -> None:
    if len({trailer.width for trailer in trailers}) > 1:
        widths = ", ".join(f"{trailer.name!r} is {trailer.width} wide" for trailer in trailers)
        raise UsageError(
            f"Sets of different widths cannot share a stream: {widths}. "
            "Stream them apart, or lower calibration.dim to the narrowest."
        )

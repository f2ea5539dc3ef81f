"""A set's shape: all that a trainer depends on besides the samples. A stream never changes shape."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from shardfeed.protocol.errors import UsageError
from shardfeed.protocol.streams.calibration.layouts import Manifest, Trailer, has_queries
from shardfeed.protocol.streams.calibration.settings import CalibrationSettings

Shape = dict[str, Any]
_KEYS = {
    "width": "the width (calibration.dim)",
    "query_prefix": "calibration.query_prefix",
    "doc_prefix": "calibration.doc_prefix",
    "eos": "calibration.eos",
    "pad": "calibration.pad",
}
_KEYS_OF_PARTS = {
    "tokenizer": "the tokenizer's digest",
    "has_queries": "whether it has query embeddings",
}
"""The keys that only a set in parts has. They are compared only between two versions of such a set."""


def as_streamed(trailer: Trailer, settings: CalibrationSettings) -> Trailer:
    """Return the set as it would be if it had been built with the stream's own width and prefixes."""
    query, doc = settings.query_prefix, settings.doc_prefix
    return replace(
        trailer,
        width=min(trailer.width, settings.dim or trailer.width),
        query_prefix=trailer.query_prefix if query is None else list(query),
        doc_prefix=trailer.doc_prefix if doc is None else list(doc),
    )


def shape_of(trailer: Trailer) -> Shape:
    keys = _KEYS | _KEYS_OF_PARTS if isinstance(trailer, Manifest) else _KEYS
    return {key: getattr(trailer, key) for key in keys}


def differences(ours: Sequence[Shape], others: Sequence[Shape]) -> str:
    """Describe how two lists of shapes differ, or return an empty string if they do not."""
    found = {
        f"{what} is {other.get(key)!r:.100}, not {own.get(key)!r:.100}": None
        for own, other in zip(ours, others, strict=True)
        for key, what in (_KEYS | _KEYS_OF_PARTS).items()
        if own.get(key) != other.get(key) and (key in _KEYS or (key in own and key in other))
    }
    return "; ".join(found)


def require_servable(trailers: Sequence[Trailer], settings: CalibrationSettings) -> None:
    """Raise unless these sets fit the settings. `trailers` must come from `as_streamed`."""
    if (names := tuple(trailer.name for trailer in trailers)) != settings.sets:
        raise UsageError(
            f"The snapshot is of the sets {list(names)}, not {list(settings.sets)}. "
            "Pass a batch.info.snapshot from a stream over the same sets."
        )
    for trailer in trailers:
        if settings.dim and trailer.width < settings.dim:
            raise UsageError(
                f"dim is {settings.dim:,}, and the set {trailer.name!r} is only {trailer.width:,} wide "
                f"as built. Pass dim={trailer.width} or less, or raise calibration.dim if its "
                "archives are wider."
            )
        if settings.role == "query" and not has_queries(trailer):
            raise UsageError(
                f"The set {trailer.name!r} has one vector for each text, so every sample is a "
                'document. Leave out role="query", or give its parts the columns query_embedding and '
                "doc_embedding."
            )
        prefixes = {"query": trailer.query_prefix, "doc": trailer.doc_prefix}
        longest = max(
            len(one or ()) for role, one in prefixes.items() if settings.role in (role, "random")
        )
        if settings.max_length and settings.max_length <= longest:
            raise UsageError(
                f"max_length is {settings.max_length:,}, which has no room for a prefix of "
                f"{longest:,} tokens and eos. Pass max_length={longest + 1} or more."
            )
    if len({trailer.width for trailer in trailers}) > 1:
        widths = ", ".join(f"{trailer.name!r} is {trailer.width} wide" for trailer in trailers)
        raise UsageError(
            f"Sets of different widths cannot share a stream: {widths}. "
            "Stream them apart, or lower calibration.dim to the narrowest, or pass that as dim=."
        )

"""The table of the kinds of stream."""

from typing import Any

from shardfeed.protocol.errors import ProtocolError
from shardfeed.protocol.records import required
from shardfeed.protocol.streams.calibration.kind import KIND as CALIBRATION
from shardfeed.protocol.streams.interface import StreamKind
from shardfeed.protocol.streams.settings import Settings
from shardfeed.protocol.streams.tokens.kind import KIND as TOKENS
from shardfeed.protocol.streams.validation.kind import KIND as VALIDATION

KINDS: dict[str, StreamKind[Any]] = {
    "calibration": CALIBRATION,
    "tokens": TOKENS,
    "validation": VALIDATION,
}


def settings_from_plain(plain: dict[str, Any]) -> Settings:
    name = required(plain, "kind", str)
    if name not in KINDS:
        raise ProtocolError(f"There is no stream of the kind {name!r:.60}.")
    settings: Settings = KINDS[name].settings.from_plain(plain)
    return settings

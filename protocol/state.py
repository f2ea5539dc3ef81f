"""The stream state that goes into a checkpoint: plain JSON, with a format version and a checksum."""

import copy
import hashlib
import json
from collections.abc import Mapping
from typing import Any

from shardfeed.protocol.cursor import Cursor
from shardfeed.protocol.errors import ProtocolError, StateError
from shardfeed.protocol.messages import field, optional
from shardfeed.protocol.settings import Settings

STATE_FORMAT = 1
_CHECKED_KEYS = ("format", "settings", "run", "cursor")


def dump_state(settings: Settings, run: str | None, cursor: Cursor) -> dict[str, Any]:
    state = {
        "format": STATE_FORMAT,
        "settings": settings.to_plain(),
        "run": run,
        "cursor": cursor.to_plain(),
    }
    text = _canonical(state)
    return {**json.loads(text), "checksum": _checksum(text)}


def load_state(state: object, settings: Settings) -> tuple[str | None, Cursor]:
    """The run and the cursor of a state that a stream with these settings saved."""
    saved = _verified(state)
    try:
        _require_same(field(saved, "settings", dict), settings.to_plain())
        return optional(saved, "run", str), Cursor.from_plain(copy.deepcopy(saved["cursor"]))
    except ProtocolError as error:
        raise _damaged(str(error)) from None


def saved_seed(state: object) -> int | None:
    seed: int | None = _verified(state)["settings"].get("seed")
    return seed


def _verified(state: object) -> dict[str, Any]:
    if not isinstance(state, Mapping):
        raise _damaged(f"It is a {type(state).__name__}, not a dict.")
    version = state.get("format")
    if isinstance(version, int) and version > STATE_FORMAT:
        raise StateError(
            f"The stream state has format {version}, from a newer shardfeed; this one reads up to "
            f"format {STATE_FORMAT}. Upgrade shardfeed."
        )
    if missing := [key for key in (*_CHECKED_KEYS, "checksum") if key not in state]:
        raise _damaged(f"It lacks {', '.join(missing)}.")
    saved = {key: state[key] for key in _CHECKED_KEYS}
    try:
        intact = _checksum(_canonical(saved)) == state["checksum"]
    except (TypeError, ValueError):
        intact = False
    if not intact:
        raise _damaged("Its content does not match its checksum.")
    return saved


def _require_same(saved: dict[str, Any], wanted: dict[str, Any]) -> None:
    keys = ["kind"] if saved.get("kind") != wanted["kind"] else list(wanted)
    differences = [
        f"{key} is {saved.get(key)!r} in the state and {wanted[key]!r} here"
        for key in keys
        if saved.get(key) != wanted[key]
    ]
    if differences:
        raise StateError(
            f"The state is from a stream with other settings: {'; '.join(differences)}. "
            "Open the stream with the state's settings, or start without the state."
        )


def _canonical(state: dict[str, Any]) -> str:
    return json.dumps(state, sort_keys=True, separators=(",", ":"))


def _checksum(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _damaged(cause: str) -> StateError:
    return StateError(
        f"The stream state is damaged. {cause} Pass what state_dict() returned, unchanged, "
        "or use an earlier checkpoint."
    )

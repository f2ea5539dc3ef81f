"""The stream state that goes into a checkpoint: plain JSON, with a format version and a checksum.

Formats 2 and 3 have exactly the keys of format 1, wherever the stream stands, because
`torch.distributed.checkpoint` loads a state by the keys of a new stream's. So all that is new or
varies is in `cursor.ledger`, as one string: JSON with the cursor's `ledger`, and with the
`settings` from after format 1 that the stream uses. Format 3 adds the `snapshot` that the stream
was held to, the `last_snapshot` that it read, and more counts in a token stream's ledger.
"""

import hashlib
import json
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

from shardfeed.protocol.cursor import Cursor
from shardfeed.protocol.errors import ProtocolError, StateError
from shardfeed.protocol.messages import field, optional
from shardfeed.protocol.pages import PagedLedger
from shardfeed.protocol.settings import Settings

STATE_FORMAT = 3
_CHECKED_KEYS = ("format", "settings", "run", "cursor")


class SavedState(NamedTuple):
    settings: dict[str, Any]
    """As `Settings.to_plain` gives them."""
    run: str | None
    cursor: Cursor
    snapshot: str | None = None
    """The one that the stream was opened with, if it was."""
    last_snapshot: str | None = None
    """The one that it read last. Between segments, only a stream with no run records this."""


class StateWriter:
    """One stream's states. It writes a field of the ledger out only when that has changed."""

    def __init__(self, settings: Settings, run: str | None, snapshot: str | None = None) -> None:
        self._settings, self._run, self._snapshot = settings, run, snapshot
        self._fields: dict[Hashable, str] = {}
        self._pack(None, None)

    def dump(self, cursor: Cursor, last_snapshot: str | None = None) -> dict[str, Any]:
        last = None if cursor.snapshot or self._run else last_snapshot
        if cursor.ledger is not self._ledger or last != self._last:
            self._pack(cursor.ledger, last)
        state = {
            "format": STATE_FORMAT,
            "settings": self._settings.format_1(),
            "run": self._run,
            "cursor": {**cursor._asdict(), "ledger": self._packed},
        }
        return {**state, "checksum": _checksum(state, self._digest)}

    def _pack(self, ledger: PagedLedger | None, last: str | None) -> None:
        fields = {}
        for name in sorted(ledger or ()):
            assert ledger is not None
            key = ledger.key(name)
            fields[key] = self._fields.get(key) or _canonical({name: ledger[name]})[1:-1]
        text = "null" if ledger is None else f"{{{','.join(fields.values())}}}"
        snapshots = {"snapshot": self._snapshot, "last_snapshot": last}
        rest = _canonical({"settings": self._settings.added(), **snapshots})
        packed = f'{{"ledger":{text},{rest[1:]}'
        digest, self._last = _sha256(packed), last
        self._ledger, self._fields, self._packed, self._digest = ledger, fields, packed, digest


def read_state(state: object) -> SavedState:
    """A state of any format so far."""
    saved = _verified(state)
    try:
        settings, cursor = field(saved, "settings", dict), field(saved, "cursor", dict)
        snapshot = last = None
        if saved["format"] != 1:
            packed = json.loads(cursor["ledger"])
            settings = settings | field(packed, "settings", dict)
            cursor = {**cursor, "ledger": packed.get("ledger")}
            snapshot, last = (optional(packed, key, str) for key in ("snapshot", "last_snapshot"))
        run, place = optional(saved, "run", str), Cursor.from_plain(cursor)
        return SavedState(settings, run, place, snapshot, place.snapshot or last)
    except (ProtocolError, ValueError, OverflowError) as error:
        raise _damaged(str(error)) from None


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
        intact = _checksum(saved, _ledger_digest(saved)) == state["checksum"]
    except (TypeError, ValueError, LookupError, AttributeError):
        intact = False
    if not intact:
        raise _damaged("Its content does not match its checksum.")
    return saved


def _ledger_digest(state: dict[str, Any]) -> str | None:
    """From format 2 on, the ledger enters the checksum by its digest, which holds for a whole round."""
    return None if state["format"] == 1 else _sha256(state["cursor"]["ledger"])


def _checksum(state: dict[str, Any], ledger_digest: str | None) -> str:
    if ledger_digest:
        state = {**state, "cursor": {**state["cursor"], "ledger": ledger_digest}}
    return _sha256(_canonical(state))[:16]


def _canonical(value: dict[str, Any]) -> str:
    return json.dumps(value, sort_keys=True, separators=(",", ":"))


def _sha256(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def _damaged(cause: str) -> StateError:
    return StateError(
        f"The stream state is damaged. {cause} Pass what state_dict() returned, unchanged, "
        "or use an earlier checkpoint."
    )

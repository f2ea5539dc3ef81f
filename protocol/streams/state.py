"""The stream state that goes into a checkpoint, and resuming from it.

A state is plain JSON, with a format version and a checksum. Formats 2 and 3 have exactly the keys of
format 1, wherever the stream stands, because `torch.distributed.checkpoint` loads a state by the keys
of a new stream's. So everything that is new or that varies is in `cursor.ledger`, as one string of
JSON. That string has the cursor's `ledger`, and the `settings` that were added after format 1. Format 3
adds the `snapshot` that the user chose, the `last_snapshot` that was read, and more counts in a token
stream's ledger.

A stream resumes under the state's own settings, or under others if `allow` permits the difference.
"""

import hashlib
import json
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from shardfeed.protocol.checks import one_of
from shardfeed.protocol.errors import ProtocolError, StateError, UsageError
from shardfeed.protocol.records import optional, required
from shardfeed.protocol.streams.cursor import Cursor
from shardfeed.protocol.streams.kinds import KINDS
from shardfeed.protocol.streams.paged_ledger import PagedLedger
from shardfeed.protocol.streams.settings import Settings
from shardfeed.protocol.text import listed

Allow = str | Iterable[str]
STATE_FORMAT = 3
_CHECKED_KEYS = ("format", "settings", "run", "cursor")


class SavedState(NamedTuple):
    settings: dict[str, Any]
    """The settings, in the form that `Settings.to_plain` gives."""
    run: str | None
    cursor: Cursor
    snapshot: str | None = None
    """The snapshot that the user chose for the stream, if any."""
    last_snapshot: str | None = None
    """The snapshot that was read last. Between segments, only a stream with no run records it."""


class StateWriter:
    """Writes one stream's states. It serialises a ledger's field again only when that has changed."""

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
        rest = _canonical({"settings": self._settings.non_default(), **snapshots})
        packed = f'{{"ledger":{text},{rest[1:]}'
        digest, self._last = _sha256(packed), last
        self._ledger, self._fields, self._packed, self._digest = ledger, fields, packed, digest


def read_state(state: object) -> SavedState:
    """Verify and read a state of any format so far."""
    saved = _verified(state)
    try:
        settings, cursor = required(saved, "settings", dict), required(saved, "cursor", dict)
        snapshot = last = None
        if saved["format"] != 1:
            packed = json.loads(cursor["ledger"])
            settings = settings | required(packed, "settings", dict)
            cursor = {**cursor, "ledger": packed.get("ledger")}
            snapshot, last = (optional(packed, key, str) for key in ("snapshot", "last_snapshot"))
        run, position = optional(saved, "run", str), Cursor.from_plain(cursor)
        return SavedState(settings, run, position, snapshot, position.snapshot or last)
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
    """Return the digest that stands for the ledger in the checksum, from format 2 on.

    The ledger stays the same for a whole round, so each state need not hash it again.
    """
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


class Resumed(NamedTuple):
    settings: Settings
    """The stream's own settings, with `changed_at` filled in."""
    state: SavedState


def checked_allow(allow: Allow) -> tuple[str, ...]:
    """Check `allow`. A name that belongs to another kind of stream is accepted, and has no effect."""
    if not isinstance(allow, Iterable):
        raise UsageError(f'allow is {allow!r:.60}. Give names, as in allow=["batch_size"].')
    names = (allow,) if isinstance(allow, str) else tuple(allow)
    known = sorted({name for kind in KINDS.values() for name in kind.settings.changeable})
    for name in names:
        one_of("A name in allow", name, tuple(known))
    return names


def resume(state: object, settings: Settings, allow: Allow = ()) -> Resumed:
    """Return the settings and the position with which a stream goes on from `state`."""
    allowed, saved = checked_allow(allow), read_state(state)
    changed_at = saved.settings.get("changed_at")
    if changed_at != settings.changed_at:
        settings = replace(settings, changed_at=changed_at)
    if not _differs(saved.settings, settings, allowed):
        return Resumed(settings, saved)
    before, now = (
        settings.from_plain(saved.settings),
        replace(settings, changed_at=_id_of_change(saved)),
    )
    cursor = KINDS[now.kind].cursor_after_change(before, now, saved.cursor)
    return Resumed(now, saved._replace(cursor=cursor))


def _id_of_change(saved: SavedState) -> str:
    """Return the `changed_at` for a change made at this state. Every rank computes the same one."""
    checkpoint = json.dumps([saved.settings, saved.cursor[:-1]], sort_keys=True)
    digest = hashlib.sha256(checkpoint.encode()).hexdigest()[:16]
    return f"{saved.cursor.epoch}.{saved.cursor.step}.{digest}"


def _differs(saved: dict[str, Any], settings: Settings, allowed: tuple[str, ...]) -> bool:
    """Return whether the settings differ from the saved ones. Raise if `allowed` does not cover that."""
    defaults = settings.defaults()
    before, now = defaults | saved, defaults | settings.to_plain()
    if before.get("kind") != settings.kind:
        names = ["kind"]
    elif unknown := sorted(before.keys() - now.keys()):
        raise StateError(
            f"The state uses the setting {listed(unknown)}, which is from a newer shardfeed. "
            "Upgrade shardfeed."
        )
    else:
        names = [name for name in now if before.get(name) != now[name]]
    under = {name: key for key, own in settings.changeable.items() for name in own}
    if not (refused := [name for name in names if under.get(name) not in allowed]):
        return bool(names)
    differences = (
        f"{name} is {before.get(name)!r:.300} in the state and {now[name]!r:.300} here"
        for name in refused
    )
    remedy = "start without the state"
    if all(name in under for name in names):
        remedy = (
            f"if the change is meant, pass allow={json.dumps(sorted({under[n] for n in names}))}"
        )
    raise StateError(
        f"The state is from a stream with other settings: {'; '.join(differences)}. "
        f"Open the stream with the state's settings, or {remedy}."
    )

"""Going on from a saved state, under its own settings or under others that `allow` permits. No I/O."""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple

from shardfeed.protocol.errors import StateError, UsageError
from shardfeed.protocol.settings import Settings, one_of
from shardfeed.protocol.state import SavedState, read_state
from shardfeed.protocol.streams.kinds import KINDS
from shardfeed.protocol.text import listed

Allow = str | Iterable[str]


class Resumed(NamedTuple):
    settings: Settings
    """The stream's, with the `changed_at` that it must go on under."""
    state: SavedState


def checked_allow(allow: Allow) -> tuple[str, ...]:
    """A name that only another kind of stream has may be given, and allows nothing."""
    if not isinstance(allow, Iterable):
        raise UsageError(f'allow is {allow!r:.60}. Give names, as in allow=["batch_size"].')
    names = (allow,) if isinstance(allow, str) else tuple(allow)
    known = sorted({name for kind in KINDS.values() for name in kind.settings.changeable})
    for name in names:
        one_of("A name in allow", name, tuple(known))
    return names


def resume(state: object, settings: Settings, allow: Allow = ()) -> Resumed:
    allowed, saved = checked_allow(allow), read_state(state)
    changed_at = saved.settings.get("changed_at")
    if changed_at != settings.changed_at:
        settings = replace(settings, changed_at=changed_at)
    if not _differs(saved.settings, settings, allowed):
        return Resumed(settings, saved)
    before, now = settings.from_plain(saved.settings), replace(settings, changed_at=_name_of(saved))
    cursor = KINDS[now.kind].cursor_after_change(before, now, saved.cursor)
    return Resumed(now, saved._replace(cursor=cursor))


def _name_of(saved: SavedState) -> str:
    """The same on every rank, and each time that this change is made from this state."""
    place = json.dumps([saved.settings, saved.cursor[:-1]], sort_keys=True)
    digest = hashlib.sha256(place.encode()).hexdigest()[:16]
    return f"{saved.cursor.epoch}.{saved.cursor.step}.{digest}"


def _differs(saved: dict[str, Any], settings: Settings, allowed: tuple[str, ...]) -> bool:
    """Raise unless each difference is allowed."""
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

"""Stream settings, which decide the order and content of a job's batches, and a rank's share.

Both sides build these from what they were given, so both apply the same limits.

The settings of format 1 have no default, and are always written. A setting that is added later has
a default, which must give the batches that there were without it, and is written only when it
differs from that. So a stream that uses none keeps its states and its pins.
"""

import operator
import re
from collections.abc import Hashable, Mapping
from dataclasses import MISSING, dataclass, field, fields
from numbers import Real
from typing import Any, ClassVar, Self

from shardfeed.protocol.errors import UsageError, VersionMismatchError
from shardfeed.protocol.text import listed

MAX_BATCH_TOKENS = 1 << 24
MAX_SEQ_LEN = 1 << 22
MAX_WORLD_SIZE = 1 << 16
MAX_STEP_WINDOWS = 1 << 19
MAX_EPOCHS = 1 << 61
MAX_INPUTS = 256
MAX_NAME_LENGTH = 255
MAX_SNAPSHOT_LENGTH = 33 * MAX_INPUTS
SEED_RANGE = -(1 << 63), (1 << 64) - 1
# U+DC80 to U+DCFF pass: they stand for the bytes of a file name that is not UTF-8.
_NOT_TEXT = re.compile(r"[\0\ud800-\udc7f\udd00-\udfff]")


def whole_number(name: str, value: Any, low: int, high: int) -> int:
    """`value` as an int. numpy's integers pass; bools and floats do not."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise UsageError(f"{name} must be a whole number, not {value!r:.60}.")
    number = operator.index(value)
    if number < low:
        raise UsageError(f"{name} is {number:,}; it must be at least {low:,}.")
    if number > high:
        raise UsageError(f"{name} is {number:,}; the limit is {high:,}.")
    return number


def is_number(value: object) -> bool:
    """numpy's numbers pass, and bools do not."""
    return isinstance(value, Real) and not isinstance(value, bool)


def one_of(name: str, value: object, choices: tuple[object, ...]) -> None:
    if not isinstance(value, Hashable) or value not in choices:
        raise UsageError(
            f"{name} is {value!r:.60}. Give one of {listed(list(map(repr, choices)))}."
        )


def short_name(name: str, value: object, longest: int = MAX_NAME_LENGTH) -> str:
    if not isinstance(value, str) or not 0 < len(value) <= longest:
        raise UsageError(
            f"{name} must be a string of 1 to {longest} characters, not {value!r:.60}."
        )
    require_text(name, value)
    return value


def require_text(name: str, value: str) -> None:
    """Refuse what can be neither in a file's name nor on the wire."""
    if found := _NOT_TEXT.search(value):
        what = "a NUL" if found[0] == "\0" else "a lone surrogate"
        raise UsageError(
            f"{name} is {value!r:.60}, which has {what} at index {found.start()}. Leave that out."
        )


def within(low: int, high: int, *, default: Any = MISSING) -> Any:
    """Declares a setting that is a whole number from `low` to `high`."""
    return field(default=default, metadata={"range": (low, high)})


@dataclass(frozen=True)
class Settings:
    kind: ClassVar[str]
    changeable: ClassVar[Mapping[str, tuple[str, ...]]] = {}
    """By their name under `allow`, the settings that may differ from a state's."""
    changed_at: str | None = field(default=None, kw_only=True)
    """Stands for where and from what they last changed, so that a change has pins of its own.
    A stream takes it from the state that it loads."""

    def __post_init__(self) -> None:
        if self.changed_at is not None:
            short_name("changed_at", self.changed_at)
        for setting in fields(self):
            is_left_out = setting.default is None and getattr(self, setting.name) is None
            if (bounds := setting.metadata.get("range")) and not is_left_out:
                number = whole_number(setting.name, getattr(self, setting.name), *bounds)
                object.__setattr__(self, setting.name, number)

    @property
    def inputs(self) -> tuple[str | None, ...]:
        """The name of each object in a snapshot. None, where the daemon has only one of the kind."""
        return (None,)

    @property
    def is_validation(self) -> bool:
        """Whether a loader gives the same whole pass in every loop."""
        return False

    def check_world_size(self, world_size: int) -> None:
        """Raise if a step on this many ranks would pass a limit."""

    def pin_key(self) -> dict[str, Any]:
        """Streams of one run share their pins if this is equal."""
        return self.to_plain()

    def format_1(self) -> dict[str, Any]:
        names = [setting.name for setting in fields(self) if setting.default is MISSING]
        return {"kind": self.kind, **{name: _plain(getattr(self, name)) for name in names}}

    def added(self) -> dict[str, Any]:
        """The settings from after format 1 that differ from their defaults."""
        return {
            one.name: _plain(value)
            for one in fields(self)
            if one.default is not MISSING and (value := getattr(self, one.name)) != one.default
        }

    def to_plain(self) -> dict[str, Any]:
        return self.format_1() | self.added()

    @classmethod
    def defaults(cls) -> dict[str, Any]:
        return {one.name: _plain(one.default) for one in fields(cls) if one.default is not MISSING}

    @classmethod
    def from_plain(cls, plain: dict[str, Any]) -> Self:
        """An unknown setting is refused: to ignore it would be to serve other batches."""
        defaults, names = cls.defaults(), [setting.name for setting in fields(cls)]
        if unknown := [f"{name!s:.60}" for name in plain if name not in ("kind", *names)]:
            raise VersionMismatchError(
                f"This daemon does not know the setting {listed(unknown)} of a {cls.kind} stream. "
                "Upgrade shardfeed on the daemon's host, or leave the setting out."
            )
        return cls(**{name: plain.get(name, defaults.get(name)) for name in names})


def _plain(value: Any) -> Any:
    """`value` as it comes back from JSON or msgpack, where a tuple is a list."""
    return [_plain(item) for item in value] if isinstance(value, tuple) else value


@dataclass(frozen=True)
class WindowSettings(Settings):
    """What the streams of fixed-length rows have in common."""

    seq_len: int = within(1, MAX_SEQ_LEN)
    batch_size: int = within(1, MAX_STEP_WINDOWS)
    documents: bool = field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        one_of("documents", self.documents, (True, False))
        object.__setattr__(self, "documents", bool(self.documents))
        whole_number("batch_size * seq_len", self.batch_size * self.seq_len, 1, MAX_BATCH_TOKENS)

    def check_world_size(self, world_size: int) -> None:
        whole_number("batch_size * world_size", self.batch_size * world_size, 1, MAX_STEP_WINDOWS)


@dataclass(frozen=True)
class Share:
    """Which of each step's batches one trainer takes."""

    rank: int = 0
    world_size: int = 1

    @classmethod
    def checked(cls, rank: object, world_size: object, settings: Settings) -> "Share":
        world = whole_number("world_size", world_size, 1, MAX_WORLD_SIZE)
        own = whole_number("rank", rank, 0, 1 << 62)
        if own >= world:
            raise UsageError(
                f"rank {own} is outside a world_size of {world}: ranks go from 0 to {world - 1}."
            )
        settings.check_world_size(world)
        return cls(own, world)

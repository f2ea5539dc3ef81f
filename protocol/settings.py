"""Stream settings, which decide the order and content of a job's batches, and a rank's share.

Both sides build these from what they were given, so both apply the same limits.
"""

import operator
from dataclasses import asdict, dataclass, fields
from typing import Any, ClassVar

from shardfeed.protocol.errors import ProtocolError, UsageError
from shardfeed.protocol.messages import field

MAX_BATCH_TOKENS = 1 << 24
MAX_SEQ_LEN = 1 << 22
MAX_SORT_WINDOW = 1 << 22
MAX_REFRESH_WINDOWS = 1 << 36
MAX_WORLD_SIZE = 1 << 16
MAX_STEP_WINDOWS = 1 << 19
MAX_SETS = 256
MAX_NAME_LENGTH = 255
MAX_SNAPSHOT_LENGTH = 33 * MAX_SETS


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


def short_name(name: str, value: object, longest: int = MAX_NAME_LENGTH) -> str:
    if not isinstance(value, str) or not 0 < len(value) <= longest:
        raise UsageError(
            f"{name} must be a string of 1 to {longest} characters, not {value!r:.60}."
        )
    return value


_RANGES = {
    "batch_tokens": (1, MAX_BATCH_TOKENS),
    "seed": (-(1 << 63), (1 << 64) - 1),
    "sort_window": (1, MAX_SORT_WINDOW),
    "pad_to_multiple": (1, 1 << 16),
    "seq_len": (1, MAX_SEQ_LEN),
    "batch_size": (1, MAX_STEP_WINDOWS),
    "refresh_windows": (1, MAX_REFRESH_WINDOWS),
}


@dataclass(frozen=True)
class Settings:
    kind: ClassVar[str]

    def __post_init__(self) -> None:
        for name in (item.name for item in fields(self) if item.name in _RANGES):
            object.__setattr__(self, name, whole_number(name, getattr(self, name), *_RANGES[name]))

    def to_plain(self) -> dict[str, Any]:
        values = {k: list(v) if isinstance(v, tuple) else v for k, v in asdict(self).items()}
        return {"kind": self.kind, **values}


@dataclass(frozen=True)
class CalibrationSettings(Settings):
    kind = "calibration"
    sets: tuple[str, ...]
    batch_tokens: int
    seed: int
    sort_window: int
    pad_to_multiple: int

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.sets, list | tuple) or not 0 < len(self.sets) <= MAX_SETS:
            raise UsageError(f"Give one set's name, or a list of 1 to {MAX_SETS} names.")
        object.__setattr__(self, "sets", tuple(short_name("A set's name", s) for s in self.sets))


@dataclass(frozen=True)
class WindowSettings(Settings):
    """What the streams of fixed-length rows have in common."""

    seq_len: int
    batch_size: int

    def __post_init__(self) -> None:
        super().__post_init__()
        whole_number("batch_size * seq_len", self.batch_size * self.seq_len, 1, MAX_BATCH_TOKENS)


@dataclass(frozen=True)
class TokenSettings(WindowSettings):
    kind = "tokens"
    seed: int
    refresh_windows: int


@dataclass(frozen=True)
class ValidationSettings(WindowSettings):
    kind = "validation"


def settings_from_plain(plain: dict[str, Any]) -> Settings:
    kind = field(plain, "kind", str)
    for known in (CalibrationSettings, TokenSettings, ValidationSettings):
        if known.kind == kind:
            values: dict[str, Any] = {item.name: plain.get(item.name) for item in fields(known)}
            return known(**values)
    raise ProtocolError(f"There is no stream of the kind {kind!r:.60}.")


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
        if isinstance(settings, WindowSettings):
            whole_number(
                "batch_size * world_size", settings.batch_size * world, 1, MAX_STEP_WINDOWS
            )
        return cls(own, world)

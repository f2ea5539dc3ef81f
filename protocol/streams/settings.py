"""What all stream settings have in common. Settings decide the order and content of a job's batches.

Each kind of stream declares its settings as the fields of a dataclass. The wire, the saved states
and the keys of pins all take them from there. So each value must be a plain one that JSON can hold:
`within` and `flag` convert numpy's numbers and bools.

The settings of the first release have no default, and are always written. A setting that is added
later has a default, which must give the batches that there were without it, and is written only when
it differs from that default. So a stream that does not use it keeps its states and its pins.
"""

from collections.abc import Mapping
from dataclasses import KW_ONLY, MISSING, dataclass, field, fields
from typing import Any, ClassVar, Self

from shardfeed.protocol.checks import one_of, short_name, whole_number
from shardfeed.protocol.errors import VersionMismatchError
from shardfeed.protocol.text import listed

MAX_BATCH_TOKENS = 1 << 24
MAX_SEQ_LEN = 1 << 22
MAX_STEP_WINDOWS = 1 << 19
MAX_EPOCHS = 1 << 61
MAX_INPUTS = 256
MAX_SNAPSHOT_LENGTH = 33 * MAX_INPUTS  # 32 hex digits and a plus sign for each
SEED_RANGE = -(1 << 63), (1 << 64) - 1


def within(low: int, high: int, *, default: Any = MISSING) -> Any:
    """Declare a setting that is a whole number from `low` to `high`."""
    return field(default=default, metadata={"range": (low, high)})


def flag(*, default: bool) -> Any:
    """Declare a setting that is true or false."""
    return field(default=default, metadata={"is_flag": True})


@dataclass(frozen=True)
class Settings:
    kind: ClassVar[str]
    changeable: ClassVar[Mapping[str, tuple[str, ...]]] = {}
    """For each name that `allow=` takes, the settings that may then differ from a loaded state's."""
    changed_at: str | None = field(default=None, kw_only=True)
    """An id of the checkpoint at which the settings were last changed. It is part of the pin key,
    so the changed stream gets new pins. A stream takes it from the state that it loads."""

    def __post_init__(self) -> None:
        if self.changed_at is not None:
            short_name("changed_at", self.changed_at)
        for setting in fields(self):
            is_left_out = setting.default is None and getattr(self, setting.name) is None
            if (bounds := setting.metadata.get("range")) and not is_left_out:
                number = whole_number(setting.name, getattr(self, setting.name), *bounds)
                object.__setattr__(self, setting.name, number)
            elif setting.metadata.get("is_flag"):
                one_of(setting.name, getattr(self, setting.name), (True, False))
                object.__setattr__(self, setting.name, bool(getattr(self, setting.name)))

    @property
    def inputs(self) -> tuple[str | None, ...]:
        """The name of each object in a snapshot, or None if the daemon has only one of that kind."""
        return (None,)

    @property
    def is_validation(self) -> bool:
        """Whether this stream is for evaluation, so that a loader repeats it whole in every loop."""
        return False

    def check_world_size(self, world_size: int) -> None:
        """Raise if a step on this many ranks would pass a limit."""

    def pin_key(self) -> dict[str, Any]:
        """Return the key of this stream's pins. A run's streams with equal keys share their pins."""
        return self.to_plain()

    def format_1(self) -> dict[str, Any]:
        """Return the settings that have no default, which are all that a state of format 1 has."""
        names = [setting.name for setting in fields(self) if setting.default is MISSING]
        return {"kind": self.kind, **{name: _plain(getattr(self, name)) for name in names}}

    def non_default(self) -> dict[str, Any]:
        """Return the settings that have a default and differ from it."""
        return {
            one.name: _plain(value)
            for one in fields(self)
            if one.default is not MISSING and (value := getattr(self, one.name)) != one.default
        }

    def to_plain(self) -> dict[str, Any]:
        return self.format_1() | self.non_default()

    @classmethod
    def defaults(cls) -> dict[str, Any]:
        return {one.name: _plain(one.default) for one in fields(cls) if one.default is not MISSING}

    @classmethod
    def from_plain(cls, plain: dict[str, Any]) -> Self:
        """Read what `to_plain` gave. An unknown setting is refused, since it may change the batches."""
        defaults, names = cls.defaults(), [setting.name for setting in fields(cls)]
        if unknown := [f"{name!s:.60}" for name in plain if name not in ("kind", *names)]:
            raise VersionMismatchError(
                f"This daemon does not know the setting {listed(unknown)} of a {cls.kind} stream. "
                "Upgrade shardfeed on the daemon's host, or leave the setting out."
            )
        return cls(**{name: plain.get(name, defaults.get(name)) for name in names})


def _plain(value: Any) -> Any:
    """Return `value` as it would come back from JSON or msgpack, where a tuple becomes a list."""
    return [_plain(item) for item in value] if isinstance(value, tuple) else value


@dataclass(frozen=True)
class WindowSettings(Settings):
    """The settings that token streams and validation streams share, whose rows have one length."""

    seq_len: int = within(1, MAX_SEQ_LEN)
    batch_size: int = within(1, MAX_STEP_WINDOWS)
    _: KW_ONLY
    documents: bool = flag(default=False)
    pack: bool = flag(default=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.pack:
            # Packed rows have `position_ids` either way, so the setting makes no difference.
            object.__setattr__(self, "documents", False)
        whole_number("batch_size * seq_len", self.batch_size * self.seq_len, 1, MAX_BATCH_TOKENS)

    @property
    def has_positions(self) -> bool:
        """Whether the batches have `position_ids`."""
        return self.documents or self.pack

    def check_world_size(self, world_size: int) -> None:
        whole_number("batch_size * world_size", self.batch_size * world_size, 1, MAX_STEP_WINDOWS)

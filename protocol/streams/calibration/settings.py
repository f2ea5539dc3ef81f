"""What decides a calibration stream's batches."""

from dataclasses import dataclass

from shardfeed.protocol.errors import UsageError
from shardfeed.protocol.settings import (
    MAX_BATCH_TOKENS,
    MAX_INPUTS,
    SEED_RANGE,
    Settings,
    short_name,
    within,
)

MAX_SORT_WINDOW = 1 << 22


@dataclass(frozen=True)
class CalibrationSettings(Settings):
    kind = "calibration"
    sets: tuple[str, ...]
    batch_tokens: int = within(1, MAX_BATCH_TOKENS)
    seed: int = within(*SEED_RANGE)
    sort_window: int = within(1, MAX_SORT_WINDOW)
    pad_to_multiple: int = within(1, 1 << 16)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.sets, list | tuple) or not 0 < len(self.sets) <= MAX_INPUTS:
            raise UsageError(f"Give one set's name, or a list of 1 to {MAX_INPUTS} names.")
        object.__setattr__(self, "sets", tuple(short_name("A set's name", s) for s in self.sets))

    @property
    def inputs(self) -> tuple[str, ...]:
        return self.sets

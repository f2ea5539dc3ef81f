"""What decides a token stream's batches."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

from shardfeed.protocol.settings import SEED_RANGE, WindowSettings, one_of, within
from shardfeed.protocol.streams.tokens.mix import Stage, checked_mix, keys_of

MAX_REFRESH_WINDOWS = 1 << 36


@dataclass(frozen=True)
class TokenSettings(WindowSettings):
    kind = "tokens"
    changeable: ClassVar[Mapping[str, tuple[str, ...]]] = {
        "batch_size": ("batch_size",),
        "mix": ("mix", "exhausted"),
    }
    seed: int = within(*SEED_RANGE)
    refresh_windows: int = within(1, MAX_REFRESH_WINDOWS)
    mix: tuple[Stage, ...] | None = None
    exhausted: str = "repeat"

    def __post_init__(self) -> None:
        super().__post_init__()
        one_of("exhausted", self.exhausted, ("repeat", "drop", "stop"))
        if self.mix is None:  # all three then give the same batches
            object.__setattr__(self, "exhausted", "repeat")
        else:
            object.__setattr__(self, "mix", checked_mix(self.mix))

    @cached_property
    def sources(self) -> tuple[str, ...]:
        """The keys of `mix`, in the order in which they first appear."""
        return keys_of(self.mix or ())

"""What decides a token stream's batches."""

from dataclasses import dataclass

from shardfeed.protocol.settings import SEED_RANGE, WindowSettings, within

MAX_REFRESH_WINDOWS = 1 << 36


@dataclass(frozen=True)
class TokenSettings(WindowSettings):
    kind = "tokens"
    seed: int = within(*SEED_RANGE)
    refresh_windows: int = within(1, MAX_REFRESH_WINDOWS)

"""What the daemon's state machines share about time."""

from collections.abc import Callable

Clock = Callable[[], float]
"""Seconds, as from `time.monotonic`. Tests pass their own."""


def back_off(failures: int, longest: float) -> float:
    """How long to wait after this many failures in a row."""
    return min(longest, 0.1 * 2.0 ** min(failures - 1, 20))

"""Clocks and back-off, for the daemon's state machines."""

from collections.abc import Callable

Clock = Callable[[], float]
"""A function that returns the time in seconds, as `time.monotonic` does. Tests pass their own."""


def back_off(failures: int, longest: float) -> float:
    """Return the seconds to wait after this many failures in a row, which are at most `longest`."""
    return min(longest, 0.1 * 2.0 ** min(failures - 1, 20))

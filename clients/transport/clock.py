"""Which time counts against the timeout, and which as a daemon's silence. This module does no I/O.

Neither includes time in which this process was suspended, or in which a message was crossing the link.
Such time is **excused**. The exception is the `alive` message, by which a daemon says that it is still
working: however slowly that arrives, its time counts against the timeout.
"""

import time
from collections.abc import Callable
from typing import NamedTuple

SLICE_SECONDS = 0.05
"""How long a waiting thread blocks before it reads the clock, and looks for a `close`."""
_LONGEST_SLICE_SECONDS = 0.3
_LONGEST_STEP_SECONDS = 0.5


class Movement(NamedTuple):
    """Whether bytes crossed the link in one slice."""

    sent: bool = False
    received: bool = False


class WaitClock:
    """A clock that stands still while this process is suspended.

    No system clock stops for SIGSTOP. But a waiting thread reads this clock after every slice, so a much
    longer gap between two readings means that the thread did not run.
    """

    def __init__(self, monotonic: Callable[[], float] = time.monotonic) -> None:
        self._monotonic = monotonic
        self._read_at = monotonic()
        self._awake = self._excused = 0.0

    def awake(self) -> float:
        """Return the seconds for which this process has run."""
        now = self._monotonic()
        self._awake += min(now - self._read_at, _LONGEST_STEP_SECONDS)
        self._read_at = now
        return self._awake

    def waited(self) -> float:
        """Return the seconds that count against the timeout."""
        return self.awake() - self._excused

    def excuse(self, seconds: float) -> None:
        """Keep `seconds` from counting against the timeout."""
        self._excused += seconds


class Transfer:
    """When bytes last moved on the link, during the wait for one answer."""

    def __init__(self, clock: WaitClock) -> None:
        self._clock = clock
        self._began = self._sent_at = self._received_at = self._message_at = clock.awake()

    @property
    def slice_seconds(self) -> float:
        """The length of the next slice, which grows with the wait.

        Otherwise hundreds of ranks that wait on the daemon's host would take its CPU.
        """
        waited = self._clock.awake() - self._began
        return min(max(SLICE_SECONDS, waited / 4), _LONGEST_SLICE_SECONDS)

    @property
    def silent_seconds(self) -> float:
        return self._clock.awake() - max(self._sent_at, self._received_at)

    @property
    def arriving_seconds(self) -> float:
        """How long the next message has been coming in. It may yet turn out to be an `alive`."""
        return self._received_at - self._message_at

    def moved(self, movement: Movement) -> None:
        """Record one slice's movement. The time that a request took to leave is excused at once."""
        now = self._clock.awake()
        if movement.sent:
            self._clock.excuse(now - self._sent_at)
            self._sent_at = now
        if movement.received:
            self._received_at = now

    def excuse_arrival(self) -> None:
        """Excuse the time in which bytes were arriving, once the answer has come or the link has broken."""
        self._clock.excuse(self.arriving_seconds)

    def passed_over(self, *, excused: bool) -> None:
        """Record that a message has come which is not the answer, and excuse its time if so told."""
        now = self._clock.awake()
        if excused:
            self._clock.excuse(now - self._message_at)
        self._received_at = self._message_at = now

"""What one rank knows of its run's pins, and how it notices that they were lost.

With each pin the daemon gives the rank a **receipt**, by which it can later tell whether it still has
those pins. They are lost if its state folder is wiped. A rank that starts afterwards may then pin
other data than the rest are reading, and the ranks have **parted**.

These rules always hold:

- A rank of a job with several ranks begins no segment once the pins on its receipt are lost.
- Within a segment it goes on until the ranks have parted. It asks about that after a lost
  connection, for as long as the answer is in doubt, and always before its last batch.
- A loaded state has no receipt, so ranks that all load one checkpoint can go on at a daemon that has
  never heard of the run.
"""

import time

from shardfeed.clients.log import warn
from shardfeed.clients.position import StreamOptions
from shardfeed.clients.requests import Queries
from shardfeed.clients.transport.channel import Channel
from shardfeed.protocol.errors import StateError
from shardfeed.protocol.streams.cursor import Cursor
from shardfeed.protocol.streams.settings import Settings
from shardfeed.protocol.wire.requests import PINS_KEPT, RANKS_PARTED

_CHECK_SECONDS = 1.0
_SHARE_OF_TIME = 0.01
"""Checks take no more of the trainer's time than this, even while the first endpoint is silent."""


class RunPins:
    """One stream's view of its run's pins.

    A job opens a new validation stream for each evaluation, and all of them read under one pin. So those
    streams pass their receipts on through `handed_on`, which has the last receipt of each run.
    """

    def __init__(
        self,
        channel: Channel,
        queries: Queries,
        options: StreamOptions,
        handed_on: dict[str, str] | None = None,
    ) -> None:
        self._channel, self._queries, self._options = channel, queries, options
        self.receipt: str | None = None
        self._handed_on = handed_on
        self._losses_when_sure = 0
        """How many connections the channel had lost when the pins were last known to be there."""
        self._next_check = 0.0

    @property
    def are_used(self) -> bool:
        options = self._options
        return options.run is not None and options.snapshot is None and options.makes_pins

    def forget(self) -> None:
        self.receipt = None

    def receipt_for_new_segment(self) -> str | None:
        """Return this stream's receipt, or else the one that an earlier stream handed on."""
        if self.are_used and self._handed_on:
            self.receipt = self.receipt or self._handed_on.get(str(self._options.run))
        return self.receipt

    def confirmed(self, receipt: str | None) -> None:
        """Take the receipt that the daemon has just given, if it gave one."""
        if receipt:
            self.receipt, self._losses_when_sure = receipt, self._channel.losses
            if self._handed_on is not None:
                self._handed_on[str(self._options.run)] = receipt

    def check(self, settings: Settings, cursor: Cursor, *, is_last: bool) -> None:
        """Raise if the ranks have parted in the segment that `cursor` stands in."""
        losses = self._channel.losses
        if not self.receipt or (losses == self._losses_when_sure and not is_last):
            return
        if (began := time.monotonic()) < self._next_check and not is_last:
            return
        answer = self._queries.state_of_pins(settings, cursor, self.receipt)
        self._next_check = began + max(_CHECK_SECONDS, (time.monotonic() - began) / _SHARE_OF_TIME)
        if answer == PINS_KEPT:
            self._losses_when_sure = losses
        elif answer == RANKS_PARTED:
            self._next_check = 0.0
            self.were_lost()

    def were_lost(self) -> None:
        """Raise, unless this is the job's only rank. A lone rank has none to part from, and only warns."""
        lost = f"The daemon has lost the pins of the run {self._options.run!r}."
        if self._handed_on:
            self._handed_on.pop(str(self._options.run), None)
        if self._options.world.size > 1:
            raise StateError(
                f"{lost} Its ranks might now read different data. Stop the job, and have every rank "
                "load the last checkpoint."
            )
        warn(
            f"{lost} It goes on under new pins, so a replay may differ. If other processes read this "
            "same stream, have them all load the last checkpoint."
        )
        self.forget()

"""What one rank knows of its run's pins, and how it notices that they were lost.

The daemon gives a rank a **mark**, which stands for the pins as they were then. If the state folder
is wiped, a rank that starts afterwards pins other data, and the ranks have **parted**.

Invariants:
- A rank with others beside it begins no segment once its mark has stopped holding.
- Within a segment it goes on until the ranks have parted. It asks about that after a lost
  connection, for as long as the answer is in doubt, and always before its last batch.
- A loaded state has no mark, so ranks that all load one checkpoint can go on at a daemon that has
  never heard of the run.
"""

import time

from shardfeed.clients.log import warn
from shardfeed.clients.position import StreamOptions
from shardfeed.clients.queries import Queries
from shardfeed.clients.transport.channel import Channel
from shardfeed.protocol.cursor import Cursor
from shardfeed.protocol.errors import StateError
from shardfeed.protocol.requests import PINS_KEPT, RANKS_PARTED
from shardfeed.protocol.settings import Settings

_CHECK_SECONDS = 1.0
_SHARE_OF_TIME = 0.01
"""Checks take no more of the trainer's time than this, even while the first endpoint is silent."""


class RunPins:
    def __init__(self, channel: Channel, queries: Queries, options: StreamOptions) -> None:
        self._channel, self._queries, self._options = channel, queries, options
        self.mark: str | None = None
        self._losses_when_sure = 0
        self._next_check = 0.0

    @property
    def are_used(self) -> bool:
        options = self._options
        return options.run is not None and options.snapshot is None and options.makes_pins

    def forget(self) -> None:
        self.mark = None

    def mark_for_new_segment(self) -> str | None:
        """A client's validation streams follow one another under one pin, and so share their mark."""
        if self.are_used and self._options.shared_marks:
            self.mark = self.mark or self._options.shared_marks.get(str(self._options.run))
        return self.mark

    def confirmed(self, mark: str | None) -> None:
        """The daemon has given this mark just now, or none."""
        if mark:
            self.mark, self._losses_when_sure = mark, self._channel.losses
            if self._options.shared_marks is not None:
                self._options.shared_marks[str(self._options.run)] = mark

    def check(self, settings: Settings, cursor: Cursor, *, is_last: bool) -> None:
        """Raise if the ranks have parted in the segment that `cursor` stands in."""
        losses = self._channel.losses
        if not self.mark or (losses == self._losses_when_sure and not is_last):
            return
        if (began := time.monotonic()) < self._next_check and not is_last:
            return
        answer = self._queries.state_of_pins(settings, cursor, self.mark)
        self._next_check = began + max(_CHECK_SECONDS, (time.monotonic() - began) / _SHARE_OF_TIME)
        if answer == PINS_KEPT:
            self._losses_when_sure = losses
        elif answer == RANKS_PARTED:
            self._next_check = 0.0
            self.were_lost()

    def were_lost(self) -> None:
        """Raise, unless this rank is alone: it then has none to part from, and so goes on."""
        lost = f"The daemon has lost the pins of the run {self._options.run!r}."
        if self._options.shared_marks:
            self._options.shared_marks.pop(str(self._options.run), None)
        if self._options.share.world_size > 1:
            raise StateError(
                f"{lost} Its ranks might now read different data. Stop the job, and have every rank "
                "load the last checkpoint."
            )
        warn(
            f"{lost} It goes on under new pins, so a replay may differ. If other processes read this "
            "same stream, have them all load the last checkpoint."
        )
        self.forget()

"""Where a stream stands, and every way in which that changes. There is no I/O here.

These rules always hold:

- The cursor stands just after the last batch that was handed out. Whatever was read ahead, or
  failed halfway, leaves it alone. So every recovery is the same: ask again from the cursor.
- A cursor with no snapshot stands at a segment's start. Only then is a snapshot chosen, and a
  run's choice is kept until the cursor leaves that segment, so that it survives a failover.
- A segment whose data is gone may be ended early (`may_recover`) only just after a state is loaded
  under another run, or under none. That permission ends once a daemon has opened the segment
  normally, or a step is taken.
- A stream that starts again reads the snapshot that it first began with, with a run or without.
"""

from dataclasses import dataclass

from shardfeed.protocol.records import quickly
from shardfeed.protocol.streams.cursor import Cursor, Step
from shardfeed.protocol.streams.paged_ledger import PagedLedger
from shardfeed.protocol.streams.state import SavedState
from shardfeed.protocol.streams.world import World


@dataclass(frozen=True)
class StreamOptions:
    """How one trainer reads a stream. Unlike the settings, none of this need match a loaded state."""

    world: World
    epochs: int | None
    run: str | None
    snapshot: str | None
    prefetch: int
    shortcut: bool
    makes_pins: bool = True
    """False for a replay, which follows the run's pins as far as they go, and then the newest data."""


class Position:
    def __init__(self, options: StreamOptions) -> None:
        self._options = options
        self.cursor = Cursor()
        self.may_recover = False
        self.is_first = True
        """Whether the daemon has yet to let this stream begin. It may refuse only such a stream."""
        self.last_snapshot: str | None = None
        """The snapshot of the last step, or of the state that was loaded."""
        self._pinned: str | None = None
        self._first_snapshot: str | None = None

    @property
    def is_at_end(self) -> bool:
        return self._options.epochs is not None and self.cursor.epoch >= self._options.epochs

    @property
    def snapshot(self) -> str | None:
        """The snapshot that the next step reads, or None if the daemon must be asked."""
        return self.cursor.snapshot or self._options.snapshot or self._pinned

    def ends_with(self, step: Step) -> bool:
        """Return whether `step` is the stream's last."""
        following, epochs = step.following, self._options.epochs
        return following is not None and epochs is not None and following.epoch >= epochs

    def resolved(self, snapshot: str) -> None:
        """Keep a run's snapshot. With no run it is not kept, so any replica can offer its newest."""
        if self._options.run is not None:
            self._pinned, self.is_first = snapshot, False

    def load(self, state: SavedState) -> None:
        self._move_to(state.cursor)
        self.last_snapshot = state.last_snapshot
        self.is_first = state.cursor == Cursor()
        same_run = self._options.run is not None and self._options.run == state.run
        self.may_recover = self._options.snapshot is None and not same_run

    def start_again(self) -> None:
        self._move_to(Cursor())
        self.last_snapshot = None
        self.may_recover = False
        if self._options.run is None:
            self._pinned = self._first_snapshot

    def skip_to_epoch(self, epoch: int, ledger: PagedLedger | None = None) -> None:
        if epoch > self.cursor.epoch:
            self._move_to(Cursor(epoch=epoch, ledger=ledger))

    def after(self, opened: Cursor, step: Step) -> Cursor:
        """Return the cursor just past `step`, within the segment that was opened at `opened`."""
        epoch, round_, _, snapshot, _, _, ledger = opened
        steps = self.cursor.step + step.steps
        return quickly(Cursor, (epoch, round_, steps, snapshot, step.block, step.offset, ledger))

    def advance(self, step: Step, after: Cursor) -> None:
        """Move past `step`, which is being handed to the trainer."""
        self.may_recover = self.is_first = False
        self.last_snapshot = after.snapshot
        if after.epoch == after.round == 0:
            self._first_snapshot = after.snapshot
        self._move_to(step.following or after)

    def _move_to(self, cursor: Cursor) -> None:
        self.cursor, self._pinned = cursor, None

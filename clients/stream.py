"""A stream of batches. `Position` holds where it stands, and this opens the feeds that move it on.

Invariants:
- `_feed`, if there is one, gives the step at the position next. It is taken out before a step is
  read, and put back only once the position has moved, so no error or Ctrl-C can skip a batch.
- A snapshot is resolved only when the trainer asks for a segment's first batch, so reading ahead
  makes no pin.
- If the shortcut fails, the rest of that segment comes over the socket. So the daemon has the last
  word on errors.
"""

import functools
import time
from collections.abc import Callable, Mapping
from typing import Any, Self

from shardfeed.clients.batch import Batch, BatchInfo, Place
from shardfeed.clients.feeds import Feed, local_feed, socket_feed
from shardfeed.clients.opening import Opener
from shardfeed.clients.position import Position, StreamOptions
from shardfeed.clients.reports import Reporter
from shardfeed.clients.transport.channel import Channel
from shardfeed.clients.transport.endpoints import Route
from shardfeed.protocol.cursor import Cursor, Step
from shardfeed.protocol.errors import (
    ShardfeedError,
    StreamExhaustedError,
    UsageError,
)
from shardfeed.protocol.pages import PagedLedger
from shardfeed.protocol.settings import Settings
from shardfeed.protocol.state import StateWriter, load_state
from shardfeed.protocol.streams.interface import Reader
from shardfeed.protocol.streams.kinds import KINDS

_SHORTCUT_FAULTS = OSError, UnicodeError, ShardfeedError


class Stream:
    """One pass over `epochs` epochs. Use it from one thread at a time."""

    def __init__(self, route: Route, settings: Settings, options: StreamOptions) -> None:
        self.settings, self.options = settings, options
        self._identity = object()
        self._position = Position(options)
        self._states = StateWriter(settings, options.run)
        self._channel = Channel(route, options.share.rank)
        self._reporter = Reporter(self._channel, settings.kind, options)
        self._opener = Opener(self._channel, self._reporter, settings, options, self._position)
        self._feed: Feed | None = None
        self._last_reader: Reader | None = None
        """Held until the next is open, so that a map or a table that stays is not made again."""
        self._shortcut_failed = False
        self._exhausted = False

    @property
    def epoch(self) -> int:
        """The epoch that the next batch belongs to."""
        return self._position.cursor.epoch

    @property
    def has_ended(self) -> bool:
        return self._position.is_at_end

    def state_dict(self, after: Batch | None = None) -> dict[str, Any]:
        """The position after the batches handed out so far, or just after one of them.

        It is the same on every rank.
        """
        if after is None:
            return self._states.dump(self._position.cursor)
        place = after.place if isinstance(after, Batch) else None
        if place is None or place.stream is not self._identity:
            raise UsageError(
                "after= takes a batch as this stream or its Loader gave it: not a copy, and not "
                "one of another stream. Keep the batch from before it is moved or rebuilt."
            )
        return self._states.dump(place.after)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from `state`, earlier or later. It may come from any rank of any `world_size`."""
        self._jump(functools.partial(self._position.load, load_state(state, self.settings)))
        self._exhausted = False

    def start_again(self) -> None:
        """Go back to the start, and to the snapshot that was read there."""
        self._jump(self._position.start_again)
        self._exhausted = False

    def skip_to_epoch(self, epoch: int) -> None:
        """Give up whatever is left before `epoch`."""
        if epoch > self.epoch:
            ledger = self._ledger_after_epoch(self._position.cursor)
            self._jump(functools.partial(self._position.skip_to_epoch, epoch, ledger))

    def _jump(self, move: Callable[[], None]) -> None:
        def leave_and_move() -> None:
            self._leave_segment()
            move()

        self._channel.guard.run(leave_and_move, self._release)

    def close(self) -> None:
        """Release the connection and the maps. The position stays, and iterating opens them again.

        Any thread or signal handler may call this. A `next` that is waiting then raises.
        """
        self._channel.guard.close(self._release)

    def _release(self) -> None:
        feed = self._feed
        if feed and feed.reader and not self._channel.forked:
            self._reporter.send(self._position.cursor, feed)
        self._feed = self._last_reader = None
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        options, cursor = self.options, self._position.cursor
        arguments = {
            name: value for name, value in self.settings.to_plain().items() if name != "kind"
        }
        arguments |= {"epochs": options.epochs, **vars(options.share)}
        arguments |= {
            name: value for name in ("run", "snapshot") if (value := getattr(options, name))
        }
        listed = ", ".join(f"{name}={value!r}" for name, value in arguments.items())
        where = "its end" if self.has_ended else f"epoch {cursor.epoch}, step {cursor.step}"
        return f"<Stream {self.settings.kind}({listed}) at {where}>"

    def __reduce__(self) -> Any:
        raise UsageError("A stream cannot be copied or pickled. Save its state_dict() instead.")

    def __iter__(self) -> Self:
        if self._exhausted:
            raise StreamExhaustedError(
                f"This stream has ended: it was opened with epochs={self.options.epochs}. Loop over "
                "it once with epochs=N or epochs=None; batch.info.epoch tells the epochs apart."
            )
        return self

    def __next__(self) -> Batch:
        return self._channel.guard.run(self._next_batch, self._release)

    def _next_batch(self) -> Batch:
        asked_at, position = time.monotonic(), self._position
        while not position.is_at_end:
            feed, step = self._step_by_shortcut() or self._channel.retry(self._step)
            after = position.after(feed.opened, step)
            if step.following and step.following.epoch > after.epoch and not step.following.ledger:
                # The first release's daemons pass nothing on to the next epoch.
                step = step._replace(following=after.next_epoch(self._ledger_after_epoch(after)))
            self._reporter.took(step, after, feed, asked_at)
            info = BatchInfo(
                after.epoch, position.cursor.step, str(after.snapshot), step.weight, feed.sources
            )
            batch = Batch.of(step.arrays, info, Place(self._identity, step.following or after))
            if position.ends_with(step):
                self._channel.try_once(functools.partial(self._opener.review, after))
            position.advance(step, after)
            if step.following:
                self._leave_segment()
            else:
                self._feed = feed
            if batch:
                return batch
        self._exhausted = True
        self._release()
        raise StopIteration

    def _ledger_after_epoch(self, cursor: Cursor) -> PagedLedger | None:
        return KINDS[self.settings.kind].ledger_after_epoch(self.settings, cursor)

    def _leave_segment(self) -> None:
        self._feed, self._shortcut_failed = None, False

    def _step_by_shortcut(self) -> tuple[Feed, Step] | None:
        if (feed := self._feed) is None or feed.reader is None:
            return None
        self._feed = None
        try:
            return feed, next(feed.steps)
        except _SHORTCUT_FAULTS:
            self._shortcut_failed = True
            return None

    def _step(self) -> tuple[Feed, Step]:
        """One attempt, which subscribes first if need be."""
        if self._channel.forked:
            self._feed = None
        while self._feed is None:
            self._feed = self._open()
            if taken := self._step_by_shortcut():
                return taken
        feed, self._feed = self._feed, None
        return feed, next(feed.steps)

    def _open(self) -> Feed | None:
        """None if the shortcut was offered, and failed."""
        opened = self._opener.open(shortcut=self.options.shortcut and not self._shortcut_failed)
        if opened.shortcut is None:
            return socket_feed(self._channel, opened, self.options.prefetch)
        try:
            feed = local_feed(self.settings, self.options.share, opened.cursor, opened.shortcut)
        except _SHORTCUT_FAULTS:
            self._shortcut_failed = True
            return None
        self._last_reader = feed.reader
        return feed

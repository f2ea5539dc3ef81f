"""A stream of batches. `Position` holds where it stands, and `Stream` opens the feeds that move it on.

These rules always hold:

- `_feed`, if there is one, always yields the step at the current position. It is taken out before a
  step is read, and put back only once the position has moved. So no error or Ctrl-C can skip a batch.
- A snapshot is resolved only when the trainer asks for a segment's first batch, so reading ahead
  makes no pin.
- If the shortcut fails, the rest of that segment comes over the socket. So the daemon has the last
  word on errors.
"""

import dataclasses
import functools
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self, TypeVar

from shardfeed.clients.batch import Batch, BatchInfo, BatchPosition
from shardfeed.clients.callers import USE_DATA_MODULE, is_called_by_fit, raise_at_first_batch
from shardfeed.clients.feeds import Feed, local_feed, socket_feed
from shardfeed.clients.pins import RunPins
from shardfeed.clients.position import Position, StreamOptions
from shardfeed.clients.reports import Reporter
from shardfeed.clients.requests import Queries
from shardfeed.clients.subscription import Subscriber
from shardfeed.clients.transport.channel import Channel
from shardfeed.clients.transport.endpoints import Route
from shardfeed.protocol.checks import whole_number
from shardfeed.protocol.errors import (
    ShardfeedError,
    StreamExhaustedError,
    UsageError,
)
from shardfeed.protocol.records import quickly
from shardfeed.protocol.streams.cursor import Step
from shardfeed.protocol.streams.interface import SegmentReader
from shardfeed.protocol.streams.kinds import KINDS
from shardfeed.protocol.streams.settings import MAX_EPOCHS, Settings
from shardfeed.protocol.streams.state import Allow, StateWriter, resume

T = TypeVar("T")
_SHORTCUT_FAULTS = OSError, UnicodeError, ShardfeedError
_MOST_STEPS_PER_SKIP = 1 << 16
"""A long skip is split into several requests, so that each is answered well within the timeout."""


class Stream:
    """An iterator over the batches of `epochs` epochs. Use it from one thread at a time."""

    def __init__(
        self,
        route: Route,
        settings: Settings,
        options: StreamOptions,
        receipts: dict[str, str] | None = None,
    ) -> None:
        self.settings, self.options = settings, options
        self._identity = object()
        self._position = Position(options)
        self._states = self._state_writer(settings)
        self._channel = Channel(route, options.world.rank)
        self._reporter = Reporter(self._channel, settings.kind, options, self._position)
        self._queries = Queries(Channel(route, options.world.rank, self._channel.guard), options)
        self._pins = RunPins(self._channel, self._queries, options, receipts)
        self._subscriber = Subscriber(
            self._channel,
            self._reporter,
            self._queries,
            self._pins,
            settings,
            options,
            self._position,
        )
        self._feed: Feed | None = None
        self._last_reader: SegmentReader | None = None
        """The last segment's reader is held until the next is open, so that a memory map or a table
        of shards that both need is not made again."""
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
        """Return the position after the batches handed out so far, or just after one of them.

        It is the same on every rank.
        """
        if after is None:
            return self._states.dump(self._position.cursor, self._position.last_snapshot)
        position = self._position_of(after, "after=")
        is_current = position.settings is self.settings
        states = self._states if is_current else self._state_writer(position.settings)
        return states.dump(position.after, position.segment.snapshot)

    def load_state_dict(self, state: Mapping[str, Any], allow: Allow = ()) -> None:
        """Continue from `state`, earlier or later. It may come from any rank of any `world_size`.

        `allow` names the settings that may differ from the state's: "batch_size", "batch_tokens", "mix".
        """
        settings, saved = resume(state, self.settings, allow)
        self._jump(functools.partial(self._position.load, saved), settings)
        self._pins.forget()
        self._exhausted = False

    def start_again(self) -> None:
        """Go back to the start, and to the snapshot that was read there."""
        self._jump(self._position.start_again, dataclasses.replace(self.settings, changed_at=None))
        self._exhausted = False

    def skip(self, steps: int) -> None:
        """Move on as if that many batches had been taken, or all that are left. No data is read."""
        steps = whole_number("steps", steps, 0, 1 << 62)
        self._guarded(functools.partial(self._skip, steps))

    def steps_left(self) -> int:
        """Return the steps to this epoch's end, on today's data. For a token mixture it is an estimate."""
        return 0 if self.has_ended else int(self._ask("steps_left"))

    def origins(self, batch: Batch) -> list[tuple[str, int]]:
        """Return each row's shard and token offset, or for a calibration batch each row's set and index."""
        position = self._position_of(batch, "origins")
        ask = functools.partial(self._queries.ask, "origins", position.settings, position.start)
        return [(name, at) for name, at in self._guarded(ask)]

    def step_rows(self, batch: Batch) -> int:
        """Return how many rows all ranks together have in this batch's step, not counting filler rows."""
        position = self._position_of(batch, "step_rows")
        if position.settings.is_validation:
            raise UsageError("step_rows takes a batch for training, and not one for validation.")
        if position.totals:
            return position.totals.rows
        if weight := position.weight:
            return round(len(next(iter(batch.values()))) * self.options.world.size / weight)
        # A weight of 0 tells nothing of the other ranks, so the daemon counts the step's samples.
        ask = functools.partial(self._queries.ask, "progress", position.settings)
        before, after = self._guarded(lambda: (ask(position.start), ask(position.after)))
        return int(sum(after[name]["samples"] - before[name]["samples"] for name in before))

    def progress(self) -> dict[str, dict[str, Any]]:
        """Return the whole job's `tokens` or `samples` from each source, and how many `passes` that is."""
        return dict(self._ask("progress"))

    def skip_to_epoch(self, epoch: int) -> None:
        """Give up whatever is left before `epoch`."""
        epoch = whole_number("epoch", epoch, 0, MAX_EPOCHS)
        if epoch > self.epoch:
            kind = KINDS[self.settings.kind]
            ledger = kind.ledger_after_epoch(self.settings, self._position.cursor)
            self._jump(functools.partial(self._position.skip_to_epoch, epoch, ledger))
            self._exhausted = self.has_ended

    def _jump(self, move: Callable[[], None], settings: Settings | None = None) -> None:
        def leave_and_move() -> None:
            self._leave_segment()
            if settings and settings != self.settings:
                self._states = self._state_writer(settings)
                self.settings = self._subscriber.settings = settings
            move()

        self._guarded(leave_and_move)

    def _state_writer(self, settings: Settings) -> StateWriter:
        return StateWriter(settings, self.options.run, self.options.snapshot)

    def _ask(self, question: str) -> Any:
        return self._guarded(
            lambda: self._queries.ask(question, self.settings, self._position.cursor)
        )

    def _guarded(self, work: Callable[[], T]) -> T:
        return self._channel.guard.run(work, self._release)

    def _position_of(self, batch: Batch, taker: str) -> BatchPosition:
        position = batch.position if isinstance(batch, Batch) else None
        if not isinstance(position, BatchPosition) or position.stream is not self._identity:
            raise UsageError(
                f"{taker} takes a batch as this stream or its Loader gave it: not a copy, and not "
                "one of another stream. Keep the batch from before it is moved or rebuilt."
            )
        return position

    def close(self) -> None:
        """Release the connection and the maps. The position stays, and iterating opens them again.

        Any thread or signal handler may call this. A `next` that is waiting then raises.
        """
        self._channel.guard.close(self._release)

    def _release(self) -> None:
        if not self._channel.forked:
            self._reporter.send_unreported()
        self._feed = self._last_reader = None
        self._channel.close()
        self._queries.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        options, cursor = self.options, self._position.cursor
        arguments = {
            name: value
            for name, value in self.settings.to_plain().items()
            if name not in ("kind", "changed_at")
        }
        arguments |= {
            "epochs": options.epochs,
            "rank": options.world.rank,
            "world_size": options.world.size,
        }
        arguments |= {
            name: value for name in ("run", "snapshot") if (value := getattr(options, name))
        }
        listed = ", ".join(f"{name}={value!r:.300}" for name, value in arguments.items())
        where = "its end" if self.has_ended else f"epoch {cursor.epoch}, step {cursor.step}"
        return f"<Stream {self.settings.kind}({listed}) at {where}>"

    def __reduce__(self) -> Any:
        raise UsageError("A stream cannot be copied or pickled. Save its state_dict() instead.")

    def __iter__(self) -> Iterator[Batch]:
        if is_called_by_fit():
            return raise_at_first_batch(
                "Lightning's fit cannot read a bare stream. It reads ahead, so a resume would skip a "
                "batch, and a validation would miss the batches of the sanity check. "
                f"{USE_DATA_MODULE}"
            )
        if self._exhausted:
            raise StreamExhaustedError(
                f"This stream has ended: it was opened with epochs={self.options.epochs}. Loop over "
                "it once with epochs=N or epochs=None; batch.info.epoch tells the epochs apart."
            )
        return self

    def __next__(self) -> Batch:
        return self._channel.guard.run(self._next_batch, self._release)

    def _next_batch(self) -> Batch:
        self._reporter.asked_at = time.monotonic()
        while not self._position.is_at_end:
            feed, step = self._step_by_shortcut() or self._channel.retry(self._step)
            if batch := self._take(feed, step):
                return batch
        self._exhausted = True
        self._release()
        raise StopIteration

    def _skip(self, steps: int) -> None:
        self._reporter.asked_at = time.monotonic()
        if steps:
            self._leave_segment()
        while steps and not self._position.is_at_end:
            attempt = functools.partial(self._step, min(steps, _MOST_STEPS_PER_SKIP))
            feed, step = self._channel.retry(attempt)
            self._take(feed, step)
            steps -= step.steps
        if steps:  # so that a loop over what is left raises, and does not train on nothing
            self._exhausted = True

    def _take(self, feed: Feed, step: Step) -> Batch:
        """Move past `step`. The batch is empty if the step has no arrays."""
        # This runs for every batch, so it makes few calls.
        position, (_, opened, sources, _, _) = self._position, feed
        arrays, weight, _, _, following, _, _, totals = step
        before, after = position.cursor, position.after(opened, step)
        self._reporter.took(step, after)
        batch = Batch(arrays)
        batch.info = quickly(BatchInfo, (after.epoch, before.step, after.snapshot, weight, sources))
        batch.position = quickly(
            BatchPosition,
            (self._identity, self.settings, opened, before, following or after, weight, totals),
        )
        if step.warnings:
            self._subscriber.warn_once(step.warnings)
        is_last = following is not None and position.ends_with(step)
        self._pins.check(self.settings, after, is_last=is_last)
        if is_last:
            self._channel.try_once(functools.partial(self._subscriber.ask_for_last_warnings, after))
        position.advance(step, after)
        if following or not arrays:
            self._leave_segment()
        else:
            self._feed = feed
        return batch

    def _leave_segment(self) -> None:
        self._feed, self._shortcut_failed = None, False

    def _step_by_shortcut(self) -> tuple[Feed, Step] | None:
        """Read the next step from the files, or return None if the feed is no shortcut or it fails."""
        if (feed := self._feed) is None or feed.reader is None:
            return None
        self._feed = None
        try:
            return feed, self._reporter.while_reading_files(feed.steps.__next__)
        except _SHORTCUT_FAULTS:
            self._shortcut_failed = True
            return None

    def _step(self, skip: int = 0) -> tuple[Feed, Step]:
        """Make one attempt to get the next step, subscribing first if there is no feed."""
        if self._channel.forked:
            self._feed = None
        while self._feed is None:
            if feed := self._open(skip):
                self._reporter.opened(feed)
            self._feed = feed
            if taken := self._step_by_shortcut():
                return taken
        feed, self._feed = self._feed, None
        return feed, next(feed.steps)

    def _open(self, skip: int) -> Feed | None:
        """Open the current segment. Return None if the shortcut was offered and failed."""
        shortcut = self.options.shortcut and not (self._shortcut_failed or skip)
        opened = self._subscriber.open(shortcut=shortcut, skip=skip)
        if opened.shortcut is None:
            return socket_feed(
                self._channel, opened, self.options.prefetch, self._reporter.report_long_wait
            )
        open_files = functools.partial(
            local_feed, self.settings, self.options.world, opened.cursor, opened.shortcut
        )
        try:
            feed = self._reporter.while_reading_files(open_files)
        except _SHORTCUT_FAULTS:
            self._shortcut_failed = True
            return None
        self._last_reader = feed.reader
        return feed

"""A stream of batches. It holds the cursor, so every recovery is the same: ask again from there."""

import logging
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from shardfeed.clients.batch import Batch, BatchInfo
from shardfeed.clients.channel import Channel, Route
from shardfeed.clients.feeds import FIRST_CREDIT, Shortcut, published_steps
from shardfeed.clients.pace import Pace
from shardfeed.protocol.cursor import Cursor, Step
from shardfeed.protocol.errors import ShardfeedError, StateError, StreamExhaustedError, UsageError
from shardfeed.protocol.messages import field, optional
from shardfeed.protocol.settings import Settings, Share
from shardfeed.protocol.state import dump_state, load_state
from shardfeed.protocol.text import printable

log = logging.getLogger("shardfeed")
_SHORTCUT_FAULTS = OSError, UnicodeError, ShardfeedError


@dataclass(frozen=True)
class Reading:
    """How one trainer reads a stream. None of it changes the job's batches."""

    share: Share
    epochs: int | None
    run: str | None
    snapshot: str | None
    prefetch: int
    shortcut: bool


class _Feed(NamedTuple):
    steps: Iterator[Step]
    opened: Cursor
    sources: tuple[str, ...]
    is_shortcut: bool


class Stream:
    """One pass over `epochs` epochs. Use it from one thread at a time."""

    def __init__(self, route: Route, settings: Settings, reading: Reading) -> None:
        self._channel = Channel(route)
        self._settings, self._reading = settings, reading
        self._cursor = Cursor()
        """After the last batch that was handed out."""
        self._feed: _Feed | None = None
        self._shortcut = Shortcut()
        self._pace = Pace()
        self._pinned: str | None = None
        self._warned: set[str] = set()
        self._started = self._exhausted = self._may_recover = self._shortcut_failed = False

    @property
    def epoch(self) -> int:
        """The epoch that the next batch belongs to."""
        return self._cursor.epoch

    def state_dict(self) -> dict[str, Any]:
        """The position after the batches handed out so far. It is the same on every rank."""
        return dump_state(self._settings, self._reading.run, self._cursor)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from `state`, which may come from any rank of any `world_size`."""
        if self._started:
            raise StateError("This stream has handed out batches. Load the state into a new one.")
        run, cursor = load_state(state, self._settings)
        self._move_to(cursor)
        self._exhausted = False
        own = self._reading
        self._may_recover = own.snapshot is None and (own.run is None or own.run != run)

    def skip_to_epoch(self, epoch: int) -> None:
        """Give up whatever is left before `epoch`."""
        if epoch > self._cursor.epoch:
            self._move_to(Cursor(epoch=epoch))

    def close(self) -> None:
        """Release the connection and the maps. The position stays, and iterating opens them again."""
        if self._feed and self._feed.is_shortcut and not self._channel.forked:
            self._report(self._cursor, self._feed)
        self._feed, self._shortcut = None, Shortcut()
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> Any:
        raise UsageError("A stream cannot be copied or pickled. Save its state_dict() instead.")

    def __iter__(self) -> Self:
        if self._exhausted:
            raise StreamExhaustedError(
                f"This stream has ended: it was opened with epochs={self._reading.epochs}. Loop over "
                "it once with epochs=N or epochs=None; batch.info.epoch tells the epochs apart."
            )
        return self

    def __next__(self) -> Batch:
        asked = time.monotonic()
        while self._reading.epochs is None or self._cursor.epoch < self._reading.epochs:
            # The feed is put back only with the cursor moved, so no error or Ctrl-C can skip a batch.
            feed, step = self._step_by_shortcut() or self._channel.persist(self._step)
            epoch, round_, _, snapshot, _, _, ledger = feed.opened
            info = BatchInfo(epoch, self._cursor.step, str(snapshot), step.weight, feed.sources)
            after = Cursor(epoch, round_, info.step + 1, snapshot, step.block, step.offset, ledger)
            now = time.monotonic()
            self._pace.took(step.rows, now - asked, step.nbytes if feed.is_shortcut else 0)
            if now >= self._pace.due or step.following:
                self._report(after, feed)
            batch, self._may_recover = Batch.of(step.arrays, info), False
            if step.following:
                self._move_to(step.following)
            else:
                self._cursor, self._feed = after, feed
            if batch:
                self._started = True
                return batch
        self._exhausted = True
        self.close()
        raise StopIteration

    def _move_to(self, cursor: Cursor) -> None:
        self._cursor, self._feed, self._pinned, self._shortcut_failed = cursor, None, None, False

    def _step_by_shortcut(self) -> tuple[_Feed, Step] | None:
        """If reading the files fails here, the daemon takes over, and has the last word on errors."""
        if (feed := self._feed) is None or not feed.is_shortcut:
            return None
        self._feed = None
        try:
            return feed, next(feed.steps)
        except _SHORTCUT_FAULTS:
            self._shortcut_failed = True
            return None

    def _step(self) -> tuple[_Feed, Step]:
        """One attempt, which subscribes first if need be."""
        if self._channel.forked:
            self._feed = None
        while self._feed is None:
            self._feed = self._open()
            if taken := self._step_by_shortcut():
                return taken
        feed, self._feed = self._feed, None
        return feed, next(feed.steps)

    def _open(self) -> _Feed | None:
        reading, settings = self._reading, self._settings
        snapshot = self._cursor.snapshot or reading.snapshot or self._resolve()
        shortcut = (
            reading.shortcut and not self._shortcut_failed and bool(self._channel.endpoint.path)
        )
        request = {
            "settings": settings.to_plain(),
            "cursor": self._cursor.to_plain(),
            "snapshot": snapshot,
            "rank": reading.share.rank,
            "world_size": reading.share.world_size,
            "credit": FIRST_CREDIT,
            "recover": self._may_recover,
            "shortcut": shortcut,
        }
        self._report_if_blocked()
        reply, _ = self._channel.request("subscribe", request, "opened")
        opened = Cursor.from_plain(field(reply, "cursor", dict))
        for warning in set(map(str, field(reply, "warnings", list))) - self._warned:
            self._warned.add(warning)
            log.warning("shardfeed: %s", printable(warning))
        sources = tuple(field(reply, "sources", list))
        offer = optional(reply, "shortcut", dict)
        if not (shortcut and offer):
            return _Feed(published_steps(self._channel, reading.prefetch), opened, sources, False)
        try:
            steps = self._shortcut.reader(settings, opened, offer).steps(opened, reading.share)
        except _SHORTCUT_FAULTS:
            self._shortcut_failed = True
            return None
        return _Feed(steps, opened, sources, True)

    def _resolve(self) -> str:
        """The snapshot for the segment that starts here. Only now, so prefetching makes no pin."""
        if self._pinned:
            return self._pinned
        run, cursor = self._reading.run, self._cursor
        if run is not None:
            self._channel.use_first_endpoint()
        self._report_if_blocked()
        place = {"epoch": cursor.epoch, "round": cursor.round}
        request = {"settings": self._settings.to_plain(), "run": run, **place}
        snapshot = field(self._channel.request("resolve", request, "resolved")[0], "snapshot", str)
        self._pinned = snapshot if run is not None else None
        return snapshot

    def _report_if_blocked(self) -> None:
        if time.monotonic() >= self._pace.due:
            self._report(self._cursor, None)

    def _report(self, cursor: Cursor, feed: _Feed | None) -> None:
        """Say where this trainer is. That also keeps its snapshot from being removed."""
        reading, is_shortcut = self._reading, feed is not None and feed.is_shortcut
        if is_shortcut and not self._channel.forked:
            self._channel.drain()
        report = {
            **self._pace.report(blocked=feed is None),
            "kind": self._settings.kind,
            "run": reading.run,
            "rank": reading.share.rank,
            "world_size": reading.share.world_size,
            "snapshot": cursor.snapshot,
            "epoch": cursor.epoch,
            "step": cursor.step,
            "shortcut": is_shortcut,
        }
        with suppress(ShardfeedError):  # the next request will meet the same fault, and raise it
            self._channel.tell("report", report)

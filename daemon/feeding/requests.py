"""Answering requests. This runs in a feeder's threads, so it may block, and touches no socket."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from shardfeed.daemon.feeding.fetching import read_chunk
from shardfeed.daemon.feeding.orders import FeedOrder, GetStatus, LocateOutput, Question, Resolve
from shardfeed.daemon.feeding.segments import Segment, Segments, Wish
from shardfeed.daemon.store.objects import Store, version_of
from shardfeed.protocol.batches.shard import ShardFolder
from shardfeed.protocol.cursor import Cursor
from shardfeed.protocol.errors import ProtocolError
from shardfeed.protocol.messages import MAX_CREDIT, Arrays, Header, count, encode, field, optional
from shardfeed.protocol.settings import (
    MAX_SNAPSHOT_LENGTH,
    CalibrationSettings,
    Share,
    settings_from_plain,
    short_name,
)

_BYTES_A_TURN = 2 << 20
_QUICK_TURN_SECONDS = 0.02
_QUICK_SORT_WINDOW = 65_536


class Reply(NamedTuple):
    frames: list[Any]
    samples: int = 0
    bytes: int = 0


def reply(kind: str, request_id: int, body: Header, arrays: Arrays | None = None) -> Reply:
    return Reply([encode(kind, request_id, body, arrays), *(arrays or {}).values()])


@dataclass
class Subscription:
    id: int
    wish: Wish
    segment: Segment
    credit: int
    """How many batches the subscriber allows in all."""
    sent: int = 0
    finished: bool = False
    is_quick: bool = False
    """Whether its next turn will take milliseconds: it reads cached files, and its plans are small."""

    @property
    def has_work(self) -> bool:
        return not self.finished and self.sent < self.credit

    def grant(self, upto: int) -> None:
        self.credit = max(self.credit, min(upto, self.sent + MAX_CREDIT))

    def produce(self) -> list[Reply]:
        """The next few batches."""
        replies: list[Reply] = []
        size, started = 0, time.monotonic()
        while self.has_work and size < _BYTES_A_TURN:
            self.finished = True  # and so it stays, if the step raises
            step = next(self.segment.steps)
            body: Header = {
                "seq": self.sent,
                "weight": step.weight,
                "block": step.block,
                "offset": step.offset,
            }
            if step.following:
                body["next"] = step.following.to_plain()
            frames = reply("batch", self.id, body, step.arrays).frames
            replies.append(Reply(frames, step.rows, step.nbytes))
            size += replies[-1].bytes
            self.sent += 1
            self.finished = step.following is not None
        settings = self.wish.settings
        small = (
            isinstance(settings, CalibrationSettings) and settings.sort_window <= _QUICK_SORT_WINDOW
        )
        self.is_quick = small and time.monotonic() - started < _QUICK_TURN_SECONDS
        return replies


class Requests:
    def __init__(self, order: FeedOrder, ask: Callable[[Question], Any]) -> None:
        self._ask = ask
        self._store = Store(order.state_dir)
        self._segments = Segments(self._store, ShardFolder(str(order.shards_dir)), ask)

    def answer(self, request: Header) -> Reply:
        kind, request_id = request["type"], request["id"]
        if kind == "status":
            return reply("status", request_id, {"status": self._ask(GetStatus())})
        if kind == "resolve":
            run = request.get("run")
            question = Resolve(
                settings_from_plain(field(request, "settings", dict)),
                None if run is None else short_name("run", run),
                count(request, "epoch"),
                count(request, "round"),
            )
            return reply("resolved", request_id, {"snapshot": self._ask(question)})
        if kind == "fetch":
            return self._fetch(request)
        raise ProtocolError(f"There is no request of the type {kind!r:.60}.")

    def subscribe(self, request: Header) -> tuple[Subscription, Reply]:
        settings = settings_from_plain(field(request, "settings", dict))
        cursor = Cursor.from_plain(field(request, "cursor", dict))
        snapshot = cursor.snapshot or field(request, "snapshot", str)
        if len(snapshot) > MAX_SNAPSHOT_LENGTH or cursor.snapshot == "":
            raise ProtocolError("That is not the name of a snapshot.")
        share = Share.checked(request.get("rank"), request.get("world_size"), settings)
        wish = Wish(settings, share, cursor, snapshot, bool(optional(request, "recover", bool)))
        credit = count(request, "credit")
        segment = self._segments.open(wish)
        shortcut = segment.shortcut if optional(request, "shortcut", bool) else None
        subscription = Subscription(request["id"], wish, segment, 0, finished=shortcut is not None)
        subscription.grant(credit)
        body = {
            "cursor": segment.cursor.to_plain(),
            "warnings": segment.warnings,
            "sources": segment.sources,
            "shortcut": shortcut,
        }
        return subscription, reply("opened", request["id"], body)

    def _fetch(self, request: Header) -> Reply:
        name, version = short_name("name", request.get("name")), request.get("version")
        offset = count(request, "offset")
        key = self._ask(
            LocateOutput(name, None if version is None else short_name("version", version))
        )
        chunk = read_chunk(self._store, name, key, offset)
        body = {"version": version_of(key), "size": chunk.size, "sha256": chunk.sha256}
        return reply("chunk", request["id"], body, {"data": np.frombuffer(chunk.data, np.uint8)})

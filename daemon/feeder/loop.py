"""The feeder process. Its loop moves messages, and leaves whatever may be slow to threads."""

import functools
import math
import os
import queue
import resource
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

# `np.unique` would otherwise import this module while a trainer waits for its first batch.
import numpy.ma  # noqa: F401
import zmq

from shardfeed.daemon.feeder.control import (
    Answer,
    CurrentEvents,
    DamageFound,
    FeederConfig,
    NewData,
)
from shardfeed.daemon.feeder.lane import Lane
from shardfeed.daemon.feeder.peer import Peer, lane_of
from shardfeed.daemon.feeder.requests import Requests
from shardfeed.daemon.feeder.router import MAX_TURN_BYTES, Outbox, Reply, open_router, reply
from shardfeed.daemon.feeder.supervisor_link import SupervisorLink
from shardfeed.daemon.problems import log_traceback
from shardfeed.daemon.workers.heartbeat import Progress
from shardfeed.daemon.workers.link import Link
from shardfeed.protocol.errors import NotReadyError, ProtocolError, ShardfeedError
from shardfeed.protocol.objects import DamagedObjectError
from shardfeed.protocol.records import count, read_record, texts
from shardfeed.protocol.streams.kinds import KINDS
from shardfeed.protocol.streams.tokens.tables import TableLostError
from shardfeed.protocol.wire.messages import MAX_REQUEST_BYTES, Header, decode, encode, error_body
from shardfeed.protocol.wire.requests import TrainerReport

MAX_BACKLOG_BYTES = 16 << 20
_ALL_BACKLOGS_BYTES = 128 << 20
_MAX_WAITING_REQUESTS = 8
_MESSAGES_PER_PASS = 4096
_QUICK_SECONDS_PER_PASS = 0.02
_ALIVE, _ALIVE_SECONDS = encode("alive", 0, {}), 1.0
_TICK_SECONDS, _IDLE_TICK_SECONDS = 0.25, 0.5
_SMALL_MESSAGE_BYTES = 1 << 16
_REQUESTS, _LOOP = "requests", "loop"
"""The values of `_Work.lane` besides those of `lane_of`: the lane that decodes requests, and the loop."""


class _Work(NamedTuple):
    peer: Peer
    do: Callable[[], list[Reply]]
    lane: str


class Feeder:
    def __init__(self, link: Link, progress: Progress, config: FeederConfig) -> None:
        self._link, self._progress = link, progress
        self._router = open_router(config)
        self._supervisor = SupervisorLink(link)
        self._requests = Requests(config, self._supervisor.service)
        # Each kind has its own lanes, so streams that hang on one volume leave threads for the others.
        names = [lane_of(kind, is_first=is_first) for kind in KINDS for is_first in (False, True)]
        self._lanes = {name: Lane(self._work_in_thread) for name in (_REQUESTS, *names)}
        self._quick_work: deque[_Work] = deque()
        self._finished: queue.SimpleQueue[tuple[_Work, list[Reply]]] = queue.SimpleQueue()
        self._wake_read, self._wake_write = os.pipe()
        self._peers: dict[bytes, Peer] = {}
        self._backlogged: dict[Peer, float] = {}
        self._events: list[dict[str, Any]] | None = None
        self._next_tick = 0.0

    def run(self, early: list[Any]) -> None:
        """Loop for ever. `early` has the supervisor's messages that came along with the configuration."""
        poller = zmq.Poller()
        for source in (self._router, self._link.fileno(), self._wake_read):
            poller.register(source, zmq.POLLIN)
        self._from_supervisor(early)
        while True:
            ready = dict(poller.poll(math.ceil(self._poll_timeout() * 1000)))
            if self._wake_read in ready:
                self._deliver_finished()
            if self._link.fileno() in ready:
                self._from_supervisor(self._link.receive())
            if self._router in ready:
                self._receive()
            for peer in list(self._backlogged):
                self._serve(peer)
            self._link.flush()
            if (now := time.monotonic()) >= self._next_tick:
                self._tick(now)
            # New work starts last, so that under any load the steps above soon get the CPU again.
            for lane in self._lanes.values():
                lane.start_waiting(self._is_wanted)
            self._do_quick_work()

    def _poll_timeout(self) -> float:
        if self._quick_work:
            return 0
        now = time.monotonic()
        wait = 0.01 if self._link.has_unsent else self._next_tick - now
        wait = min(wait, *[lane.seconds_to_next_start() for lane in self._lanes.values()])
        if self._backlogged:
            # Nothing signals that a queue has drained. Look often at first, then less and less.
            wait = min(wait, 0.001 + (now - max(self._backlogged.values())) / 4)
        return max(0, wait)

    def _receive(self) -> None:
        for _ in range(_MESSAGES_PER_PASS):
            try:
                identity = self._router.recv(zmq.DONTWAIT)
            except zmq.Again:
                return
            frame, extra = self._router.recv(), False
            while self._router.rcvmore:
                self._router.recv(copy=False)
                extra = True
            peer = self._peers.get(identity)
            if peer is None:
                peer = self._peers[identity] = Peer(identity, Outbox(self._router, identity))
            try:
                if extra:
                    raise ProtocolError("A request is one frame.")
                self._accept(peer, frame)
            except ShardfeedError as error:
                self._send(peer, [reply("error", 0, error_body(error))])
            self._serve(peer)

    def _accept(self, peer: Peer, frame: bytes) -> None:
        """Act on a message that takes no work, and queue one that does. A flood is dropped."""
        message: Header = decode(frame) if len(frame) <= _SMALL_MESSAGE_BYTES else {"type": ""}
        if message["type"] == "credit":
            if peer.subscription and peer.subscription.id == message["id"]:
                peer.subscription.grant(count(message, "upto"))
        elif message["type"] == "report":
            if not peer.is_trainer:
                # A new trainer shows in `status` as soon as the supervisor may be told.
                self._next_tick = min(self._next_tick, self._supervisor.activity_due)
            peer.take_report(read_record(TrainerReport, message), texts(message, "needs"))
            read = count(message, "shortcut_samples"), count(message, "shortcut_bytes")
            self._supervisor.count_served(*read)
        elif message["type"] == "events":
            peer.events_id, peer.events_sent = message["id"], None
        elif (
            len(peer.requests) < _MAX_WAITING_REQUESTS
            and sum(map(len, peer.requests)) + len(frame) <= MAX_REQUEST_BYTES
        ):
            peer.requests.append(frame)

    def _serve(self, peer: Peer) -> None:
        """Start the peer's next piece of work, if it has any and may have more."""
        if self._peers.get(peer.identity) is not peer:
            return
        if peer.outbox.backlog > self._backlog_bytes:
            self._backlogged.setdefault(peer, time.monotonic())
            return
        self._backlogged.pop(peer, None)
        self._send_events(peer)
        if peer.busy:
            return
        subscription = peer.subscription
        if work := peer.stream_work:
            peer.stream_work = None
            rest = functools.partial(self._guarded, work.request_id, work.answer)
            self._queue(_Work(peer, rest, work.lane))
        elif peer.requests and not (subscription and subscription.is_unanswered):
            frame = peer.requests.popleft()
            self._queue(_Work(peer, lambda: self._answer(peer, frame), _REQUESTS))
        elif subscription and subscription.has_work:
            take_turn = functools.partial(subscription.take_turn, self._turn_bytes)
            turn = functools.partial(self._guarded, subscription.id, take_turn)
            # A quick turn runs in the loop, since a thread's hand-over would add a fifth to it.
            lane = _LOOP if subscription.is_quick else subscription.request.settings.kind
            self._queue(_Work(peer, turn, lane))
        elif peer.is_idle:
            self._forget(peer)

    @property
    def _backlog_bytes(self) -> int:
        """The bytes that may be queued for one peer before it is given no more work."""
        return min(MAX_BACKLOG_BYTES, _ALL_BACKLOGS_BYTES // (len(self._peers) or 1))

    @property
    def _turn_bytes(self) -> int:
        return min(MAX_TURN_BYTES, self._backlog_bytes // 2)

    def _queue(self, work: _Work) -> None:
        work.peer.busy = True
        if work.lane == _LOOP:
            self._quick_work.append(work)
        else:
            self._lanes[work.lane].add(work)

    def _is_wanted(self, work: _Work) -> bool:
        """Return whether the work's peer is still known, and so waits for the result."""
        return self._peers.get(work.peer.identity) is work.peer

    def _work_in_thread(self, work: _Work) -> None:
        self._finished.put((work, work.do()))
        os.write(self._wake_write, b".")

    def _do_quick_work(self) -> None:
        """Take the quick turns that are queued, for as long as one pass of the loop can spare."""
        until = time.monotonic() + _QUICK_SECONDS_PER_PASS
        for _ in range(len(self._quick_work)):
            if self._is_wanted(work := self._quick_work.popleft()):
                self._deliver(work.peer, work.do())
            if time.monotonic() > until:
                return

    def _answer(self, peer: Peer, frame: bytes) -> list[Reply]:
        try:
            header = decode(frame)
        except ShardfeedError as error:
            return [reply("error", 0, error_body(error))]
        return self._guarded(header["id"], lambda: self._requests.answer(peer, header))

    def _guarded(self, request_id: int, work: Callable[[], list[Reply]]) -> list[Reply]:
        """Run `work`, and turn whatever goes wrong into an error reply, so that it harms no other peer."""
        error: ShardfeedError
        try:
            return work()
        except ShardfeedError as failure:
            if isinstance(failure, DamagedObjectError):
                self._link.send(DamageFound())
            elif isinstance(failure, TableLostError):
                with suppress(OSError):
                    os.unlink(failure.path)
            error = failure
        except (OSError, MemoryError) as failure:
            error = NotReadyError(f"The daemon cannot read its store: {failure!r}. Check its host.")
        except Exception as failure:
            log_traceback()
            error = ShardfeedError(f"The daemon failed on this request ({failure!r}). See its log.")
        return [reply("error", request_id, error_body(error))]

    def _deliver_finished(self) -> None:
        for _ in os.read(self._wake_read, 256):
            work, replies = self._finished.get()
            self._lanes[work.lane].finished(work)
            self._deliver(work.peer, replies)

    def _deliver(self, peer: Peer, replies: list[Reply]) -> None:
        peer.busy = False
        self._send(peer, replies)
        self._serve(peer)

    def _send(self, peer: Peer, replies: list[Reply]) -> None:
        turn_bytes = self._turn_bytes
        for frames, samples, size in replies:
            peer.last_sent = time.monotonic()
            if not peer.outbox.send(frames, turn_bytes):
                self._forget(peer)  # a client that is still there will ask again after the silence
                return
            self._supervisor.count_served(samples, size)

    def _send_events(self, peer: Peer) -> None:
        """Send the current events if the peer lacks them. A peer that lags gets only the latest."""
        if peer.events_id is None or peer.events_sent is self._events:
            return
        if peer.outbox.takes_notices and peer not in self._backlogged:
            peer.events_sent = self._events
            self._send_notice(peer, encode("events", peer.events_id, {"events": self._events}))

    def _send_notice(self, peer: Peer, frame: bytes) -> None:
        peer.last_sent = time.monotonic()
        if not peer.outbox.send_notice(frame):
            self._forget(peer)

    def _forget(self, peer: Peer) -> None:
        self._backlogged.pop(peer, None)
        if self._peers.get(peer.identity) is peer:
            del self._peers[peer.identity]

    def _from_supervisor(self, messages: list[Answer | CurrentEvents | NewData]) -> None:
        for message in messages:
            if isinstance(message, CurrentEvents):
                self._events = message.current
                for peer in list(self._peers.values()):
                    self._serve(peer)
            elif isinstance(message, NewData):
                self._requests.forget_answers()
            else:
                self._supervisor.answered(message)

    def _tick(self, now: float) -> None:
        """Send `alive` to quiet peers, forget idle ones, and report to the supervisor."""
        # `alive` tells a waiting client that it is not forgotten, and tells us if it has left.
        for peer in list(self._peers.values()):
            self._send_events(peer)
            if peer.is_idle:
                self._forget(peer)
            elif now - peer.last_sent >= _ALIVE_SECONDS and peer.outbox.takes_notices:
                self._send_notice(peer, _ALIVE)
        self._supervisor.tell_activity(self._peers.values(), now)
        self._progress.tick()
        self._next_tick = now + (_TICK_SECONDS if self._peers else _IDLE_TICK_SECONDS)


def run(link: Link, progress: Progress) -> None:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):  # each connection takes a descriptor
        resource.setrlimit(
            resource.RLIMIT_NOFILE,
            (10_240 if most == resource.RLIM_INFINITY else min(most, 1 << 20), most),
        )
    config, *early = link.wait()
    Feeder(link, progress, config).run(early)

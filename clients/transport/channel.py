"""Asking until some daemon answers. `Failover` decides whom to ask, and for how long.

Invariants:
- One connection is in use. It is to the endpoint that `Failover` names, and belongs to this
  process. One that may hold half a message is never used again.
- Under `spread`, the connection to a replica is set aside while the first endpoint is asked, since
  a feeder forgets a stream's table of shards when its ranks have all left.
- Each request has a higher id than the last. Only messages under that id are returned, so what a
  daemon still sends for an earlier request is dropped.
- Every request can be repeated, so `retry` recovers from any failure by calling its attempt again.
- A daemon is lost when no byte has moved for `SILENCE_SECONDS`. A message may take any time.
- Nothing blocks for longer than a slice, so a wait notices a `close`, and its own suspension.
- It is for one thread at a time. Its owner sees to that, with `guard`.
"""

import os
import time
from collections.abc import Callable
from typing import TypeVar

from shardfeed.clients.log import warn
from shardfeed.clients.transport.autostart import Starter
from shardfeed.clients.transport.connection import Connection, ConnectionLostError
from shardfeed.clients.transport.endpoints import Endpoint, Route
from shardfeed.clients.transport.failover import PASSING_FAILURES, Failover
from shardfeed.clients.transport.guard import Guard
from shardfeed.clients.transport.spread import Spread
from shardfeed.clients.transport.waiting import SLICE_SECONDS, Transfer, WaitClock
from shardfeed.protocol.errors import NotReadyError, ShardfeedError
from shardfeed.protocol.streams.cursor import Arrays
from shardfeed.protocol.wire.messages import Header, encode, error_in

T = TypeVar("T")
SILENCE_SECONDS = 2.5


class Channel:
    def __init__(self, route: Route, rank: int = 0, guard: Guard | None = None) -> None:
        self._route = route
        self.guard = guard or Guard()
        self._clock = WaitClock()
        spread = Spread(rank, len(route.endpoints)) if route.spread else None
        self._failover = Failover(route, self._clock.waited, spread)
        self._connection: Connection | None = None
        self._set_aside: Connection | None = None
        self._starter = Starter()
        self._request_id = 0
        self.losses = 0
        """How many connections have failed. After each, the daemon may be another one."""

    @property
    def endpoint(self) -> Endpoint:
        return self._route.endpoints[self._failover.index]

    @property
    def is_at_first_endpoint(self) -> bool:
        return self._failover.index == 0

    @property
    def spreads(self) -> bool:
        return self._route.spread

    @property
    def forked(self) -> bool:
        return self._connection is not None and self._connection.pid != os.getpid()

    def close(self) -> None:
        self._keep_only(None)

    def _keep_only(self, kept: Connection | None) -> None:
        for connection in (self._connection, self._set_aside):
            if connection and connection is not kept:
                connection.close()
        self._connection, self._set_aside = kept, None

    def use_first_endpoint(self) -> None:
        """For a pin, which no other endpoint may make. It holds until a request is answered."""
        if self._failover.index:
            self._keep_only(self._connection if self.spreads else None)
            self._connection, self._set_aside = None, self._connection
        self._failover.use_first()

    def prefer_own_replica(self) -> bool:
        """For reads under `spread`. Whether that is another endpoint than the last."""
        index, aside = self._failover.index, self._set_aside
        self._failover.prefer_own()
        if self._failover.index == index:
            self._keep_only(self._connection)
            return False
        self._keep_only(aside if aside and aside.endpoint == self.endpoint else None)
        if not self.forked:
            self.drain()
        return True

    def prefer_first_endpoint(self) -> None:
        """For the newest snapshot, which a replica may be late to get."""
        index = self._failover.index
        self._failover.prefer_first()
        if self._failover.index != index:
            self.close()
        elif not self.forked:
            self.drain()  # a connection from before a restart does not show that the daemon is down

    def tell(self, kind: str, body: Header) -> None:
        """Send a message that has no answer, under the id of the last request."""
        if self._connection is None or self.forked:
            self._connection = Connection(self.endpoint, self._route.keys)
        self._connection.send(encode(kind, self._request_id, body))

    def request(self, kind: str, body: Header, answer: str) -> tuple[Header, Arrays]:
        self._request_id += 1
        self.tell(kind, body)
        message = self.receive(answer)
        self._failover.answered()
        return message

    def receive(self, kind: str, *, patient: bool = False) -> tuple[Header, Arrays]:
        """The next `kind` for the last request. A patient wait lasts while the daemon is alive."""
        if self._connection is None:
            raise ConnectionLostError("is not connected")
        connection, transfer = self._connection, None
        while True:
            message = connection.receive(SLICE_SECONDS)
            if message is None:
                transfer = transfer or Transfer(self._clock)
                message = self._await_message(connection, transfer, patient)
            header, arrays = message
            if header["type"] == "error" and header["id"] in (0, self._request_id):
                raise error_in(header)
            if header["type"] == kind and header["id"] == self._request_id:
                if transfer:
                    transfer.excuse_arrival()
                return message
            transfer = transfer or Transfer(self._clock)
            # The batches of an earlier request must cross the link before the answer can.
            transfer.passed_over(excused=bool(arrays))
            self.guard.raise_if_closing()
            if not (patient or arrays) and self._failover.seconds_left <= 0:
                raise NotReadyError("It is still working on the request.")

    def _await_message(
        self, connection: Connection, transfer: Transfer, patient: bool
    ) -> tuple[Header, Arrays]:
        """Only a message that takes longer than a slice pays for watching the link."""
        try:
            while True:
                self.guard.raise_if_closing()
                movement = connection.watch(transfer.slice_seconds)
                if message := connection.receive(0):
                    return message
                transfer.moved(movement)
                is_late = self._failover.seconds_left + transfer.arriving_seconds <= 0
                if transfer.silent_seconds >= SILENCE_SECONDS or (is_late and not patient):
                    raise ConnectionLostError("does not answer")
        except ConnectionLostError:
            transfer.excuse_arrival()
            raise

    def drain(self) -> None:
        """Discard what has arrived. A connection that has ended is replaced at the next message."""
        try:
            while self._connection and self._connection.receive(0):
                pass
        except (ConnectionLostError, ShardfeedError):
            self.losses += 1
            self.close()

    def try_once(self, attempt: Callable[[], T]) -> T | None:
        """For what is not worth a wait. A failure is dropped, and gives None."""
        self._failover.begin_wait()
        if not self.forked:
            self.drain()  # a connection from before a restart does not show that the daemon is down
        try:
            return attempt()
        except (ConnectionLostError, ShardfeedError):
            self.close()
            return None
        except BaseException:
            self.close()
            raise

    def retry(self, attempt: Callable[[], T]) -> T:
        """Call `attempt` until it succeeds, on each replica in turn, for at most the timeout."""
        self._failover.begin_wait()
        try:
            while True:
                try:
                    return attempt()
                except PASSING_FAILURES as failure:
                    tried, is_lost = self.endpoint, isinstance(failure, ConnectionLostError)
                    reconnect, pause, warning = self._failover.failed(failure)
                if reconnect:
                    self.losses += 1
                    self.close()
                if warning:
                    warn(warning)
                if is_lost and self._route.autostart and tried.is_root and tried.path:
                    self._starter.start(tried.path, self._has_time_left)
                self._pause(pause)
        except BaseException:
            self.close()
            raise

    def _has_time_left(self) -> bool:
        self.guard.raise_if_closing()
        return self._failover.seconds_left > 0

    def _pause(self, seconds: float) -> None:
        until = self._clock.awake() + seconds
        while (left := until - self._clock.awake()) > 0:
            self.guard.raise_if_closing()
            time.sleep(min(left, SLICE_SECONDS))

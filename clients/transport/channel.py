"""A client's requests and their answers, retried until some daemon answers.

`Failover` decides which endpoint to ask, and for how long.

Invariants:
- One connection is in use at a time. It goes to the endpoint that `Failover` names, and belongs to this
  process. A connection that may hold half a message is never used again.
- Under `spread`, the connection to a replica is set aside, not closed, while the first endpoint is
  asked. That is because a feeder forgets a stream's table of shards when its ranks have all left.
- Each request has a higher id than the last. Only messages under that id are returned, so what a
  daemon still sends for an earlier request is dropped.
- Every request can be repeated, so `retry` recovers from a passing failure by calling its attempt again.
- A daemon is lost when no byte has moved for `SILENCE_SECONDS`. A message may take any time.
- Nothing blocks for longer than a slice. So a waiting thread notices a `close`, and notices when the
  process has been suspended.
- Only one thread uses a channel at a time. The channel's owner ensures that with `guard`.
"""

import os
import time
from collections.abc import Callable
from typing import TypeVar

from shardfeed.clients.log import warn
from shardfeed.clients.transport.autostart import DaemonStarter
from shardfeed.clients.transport.clock import SLICE_SECONDS, Transfer, WaitClock
from shardfeed.clients.transport.connection import Connection, ConnectionLostError
from shardfeed.clients.transport.endpoints import Endpoint, Route
from shardfeed.clients.transport.failover import PASSING_FAILURES, Failover, Spread
from shardfeed.clients.transport.guard import Guard
from shardfeed.clients.transport.wait_bar import WaitBar
from shardfeed.protocol.errors import NotReadyError, ShardfeedError
from shardfeed.protocol.streams.cursor import Arrays
from shardfeed.protocol.wire.messages import Header, encode, error_in

T = TypeVar("T")
SILENCE_SECONDS = 2.5


class Channel:
    def __init__(self, route: Route, rank: int = 0, guard: Guard | None = None) -> None:
        self._route, self._rank = route, rank
        self.guard = guard or Guard()
        self._clock = WaitClock()
        spread = Spread(rank, len(route.endpoints)) if route.spread else None
        self._failover = Failover(route, self._clock.waited, spread)
        self._connection: Connection | None = None
        self._set_aside: Connection | None = None
        self._starter = DaemonStarter()
        self._request_id = 0
        self.losses = 0
        """The number of connections that have failed. After a failure, another daemon may be answering."""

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
        """Whether the connection was opened by a parent process, and so must not be used."""
        return self._connection is not None and self._connection.pid != os.getpid()

    def close(self) -> None:
        self._keep_only(None)

    def _keep_only(self, kept: Connection | None) -> None:
        """Close every connection except `kept`, which becomes the one in use."""
        for connection in (self._connection, self._set_aside):
            if connection and connection is not kept:
                connection.close()
        self._connection, self._set_aside = kept, None

    def use_first_endpoint(self) -> None:
        """Send only to the first endpoint until a request is answered, since no other may make a pin."""
        if self._failover.index:
            self._keep_only(self._connection if self.spreads else None)
            self._connection, self._set_aside = None, self._connection
        self._failover.use_first()

    def prefer_own_replica(self) -> bool:
        """Under `spread`, turn to this rank's replica for reads. Return whether the endpoint changed."""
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
        """Turn to the first endpoint unless it is failing, since a replica may lack the newest snapshot."""
        index = self._failover.index
        self._failover.prefer_first()
        if self._failover.index != index:
            self.close()
        elif not self.forked:
            # Drop a connection that ended at a restart, or the daemon would seem to be down.
            self.drain()

    def tell(self, kind: str, body: Header) -> None:
        """Send a message that has no answer, under the id of the last request."""
        self._connected().send(encode(kind, self._request_id, body))

    def _connected(self) -> Connection:
        if self._connection is None or self.forked:
            self._connection = Connection(self.endpoint, self._route.keys)
        return self._connection

    def request(self, kind: str, body: Header, answer: str) -> tuple[Header, Arrays]:
        """Send a request once, and return the first message of the type `answer` that comes for it."""
        self._request_id += 1
        self._connected().send(encode(kind, self._request_id, body), is_request=True)
        message = self.receive(answer)
        self._failover.answered()
        return message

    def receive(
        self, kind: str, *, patient: bool = False, on_wait: Callable[[], None] | None = None
    ) -> tuple[Header, Arrays]:
        """Return the next message of the type `kind` that answers the last request.

        With `patient`, ignore the timeout, and wait for as long as the daemon shows that it is alive.
        `on_wait` is called for each slice of a wait but the first, and may `tell` the daemon something.
        """
        if self._connection is None:
            raise ConnectionLostError("is not connected")
        connection, transfer = self._connection, None
        while True:
            message = connection.receive(SLICE_SECONDS)
            if message is None:
                transfer = transfer or Transfer(self._clock)
                message = self._await_message(connection, transfer, patient, on_wait)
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
        self,
        connection: Connection,
        transfer: Transfer,
        patient: bool,
        on_wait: Callable[[], None] | None,
    ) -> tuple[Header, Arrays]:
        """Wait for the next message, and watch the link for silence meanwhile.

        Watching costs system calls, so it begins only once a message has taken longer than a slice.
        """
        try:
            while True:
                self.guard.raise_if_closing()
                if on_wait:
                    on_wait()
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
        """Call `attempt` once, for a request that is not worth waiting for. Return None if it fails."""
        self._failover.begin_wait()
        if not self.forked:
            # Drop a connection that ended at a restart, or the daemon would seem to be down.
            self.drain()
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
        bar: WaitBar | None = None
        try:
            while True:
                try:
                    return attempt()
                except PASSING_FAILURES as failure:
                    tried, is_lost = self.endpoint, isinstance(failure, ConnectionLostError)
                    reconnect, pause, warning = self._failover.failed(failure)
                    is_shown = (bar := bar or WaitBar(self._rank)).show(failure)
                if reconnect:
                    self.losses += 1
                    self.close()
                if warning and not is_shown:
                    warn(warning)
                if is_lost and self._route.autostart and tried.is_root and tried.path:
                    self._starter.start(tried.path, self._has_time_left)
                self._pause(pause)
        except BaseException:
            self.close()
            raise
        finally:
            if bar:
                bar.close()

    def _has_time_left(self) -> bool:
        self.guard.raise_if_closing()
        return self._failover.seconds_left > 0

    def _pause(self, seconds: float) -> None:
        until = self._clock.awake() + seconds
        while (left := until - self._clock.awake()) > 0:
            self.guard.raise_if_closing()
            time.sleep(min(left, SLICE_SECONDS))

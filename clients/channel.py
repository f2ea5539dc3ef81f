"""Asking until some daemon answers: retries, failover, the timeout, and the one warning."""

import logging
import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from shardfeed.clients.connection import Connection, ConnectionLostError, HandshakeDroppedError
from shardfeed.clients.endpoints import CurveKeys, Endpoint
from shardfeed.protocol import errors
from shardfeed.protocol.messages import Arrays, Header, encode, error_in

log = logging.getLogger("shardfeed")
T = TypeVar("T")
SILENCE_SECONDS = 2.5
_WARN_AFTER_SECONDS = 1.0
_HANDSHAKES_TO_BE_SURE = 4
# What another replica, or the same daemon a little later, may be able to do better.
_NOT_HERE = (errors.SnapshotGoneError, errors.ShardChangedError)
_NO_SUCH = (errors.UnknownNameError, errors.RejectedInputError)


@dataclass(frozen=True)
class Route:
    endpoints: list[Endpoint]
    keys: CurveKeys | None
    timeout: float


class Channel:
    def __init__(self, route: Route) -> None:
        self.route = route
        self._index = 0
        self._connection: Connection | None = None
        self._request_id = 0
        self._deadline = 0.0
        self._first_only = self._was_answered = False

    @property
    def endpoint(self) -> Endpoint:
        return self.route.endpoints[self._index]

    @property
    def forked(self) -> bool:
        return self._connection is not None and self._connection.pid != os.getpid()

    def close(self) -> None:
        if self._connection:
            self._connection.close()
        self._connection = None

    def use_first_endpoint(self) -> None:
        """For a pin, which no other endpoint may make. It holds until a request is answered."""
        if self._index:
            self.close()
        self._index, self._first_only = 0, True

    def tell(self, kind: str, body: Header) -> None:
        """Send a message that has no answer, under the id of the last request."""
        if self._connection is None or self.forked:
            self._connection = Connection(self.endpoint, self.route.keys)
        self._connection.send(encode(kind, self._request_id, body))

    def request(self, kind: str, body: Header, answer: str) -> tuple[Header, Arrays]:
        self._request_id += 1
        self.tell(kind, body)
        message = self.receive(answer)
        self._first_only, self._was_answered = False, True
        return message

    def receive(self, kind: str, *, patient: bool = False) -> tuple[Header, Arrays]:
        """The next `kind` for the last request. A patient wait lasts while the daemon is alive."""
        if self._connection is None:
            raise ConnectionLostError("is not connected")
        while True:
            left = self._deadline - time.monotonic()
            wait = SILENCE_SECONDS if patient else min(SILENCE_SECONDS, max(left, 0.05))
            if (message := self._connection.receive(wait)) is None:
                raise ConnectionLostError("does not answer")
            header = message[0]
            if header["type"] == "error" and header["id"] in (0, self._request_id):
                raise error_in(header)
            if header["type"] == kind and header["id"] == self._request_id:
                return message
            if left <= 0 and not patient:
                raise errors.NotReadyError("It is still working on the request.")

    def drain(self) -> None:
        """Discard what has arrived. A connection that has ended is replaced at the next message."""
        try:
            while self._connection and self._connection.receive(0):
                pass
        except (ConnectionLostError, errors.ShardfeedError):
            self.close()

    def persist(self, attempt: Callable[[], T]) -> T:
        """Call `attempt` until it succeeds, on each replica in turn, for at most the timeout."""
        self._deadline = time.monotonic() + self.route.timeout
        wait: _Wait | None = None
        while True:
            try:
                return attempt()
            except (ConnectionLostError, errors.NotReadyError, *_NOT_HERE, *_NO_SUCH) as failure:
                wait = wait or _Wait(self.route, self._deadline - self.route.timeout)
                self._failed(failure, wait)
            except BaseException:
                self.close()  # it may be in the middle of a message
                raise

    def _failed(self, failure: Exception, wait: "_Wait") -> None:
        first_only, self._first_only = self._first_only, False
        lost = isinstance(failure, ConnectionLostError)
        index, replicas = self._index, len(self.route.endpoints)
        if lost or (replicas > 1 and not first_only):
            self.close()
            self._index = (index + 1) % replicas
        wait.note(index, failure, first_only)
        if (left := self._deadline - time.monotonic()) <= 0:
            raise wait.timed_out() from None
        wait.warn_once(index, at_once=lost and self._was_answered)
        time.sleep(min(left, wait.pause()))


class _Wait:
    """What went wrong at each endpoint during one wait."""

    def __init__(self, route: Route, started: float) -> None:
        self._route, self._started = route, started
        self._failures: dict[int, Exception] = {}
        self._dropped_handshakes: dict[int, int] = {}
        self._warned = self._for_pin = False

    def note(self, index: int, failure: Exception, for_pin: bool) -> None:
        """Raise if waiting cannot help."""
        if isinstance(failure, ConnectionLostError) and self._is_moments_from_the_end(index):
            return
        self._failures[index], self._for_pin = failure, for_pin
        dropped = isinstance(failure, HandshakeDroppedError)
        self._dropped_handshakes[index] = (
            self._dropped_handshakes.get(index, 0) + 1 if dropped else 0
        )
        endpoint = self._route.endpoints[index]
        if self._dropped_handshakes[index] >= _HANDSHAKES_TO_BE_SURE and endpoint.path is None:
            raise _unsuited_keys(endpoint, self._route.keys is not None) from None
        if len(self._failures) == len(self._route.endpoints) or for_pin:
            refused = all(isinstance(one, _NOT_HERE + _NO_SUCH) for one in self._failures.values())
            if refused or isinstance(self._failures.get(0), _NO_SUCH):
                raise self._failures[0] from None

    def _is_moments_from_the_end(self, index: int) -> bool:
        """A last attempt that the deadline cut short must not hide what the daemon said before."""
        ended = time.monotonic() - self._started >= self._route.timeout
        return ended and index in self._failures

    def pause(self) -> float:
        return min(0.25, 0.005 + (time.monotonic() - self._started) / 40)

    def warn_once(self, index: int, at_once: bool) -> None:
        if not self._warned and (at_once or time.monotonic() - self._started > _WARN_AFTER_SECONDS):
            self._warned = True
            log.warning(
                "shardfeed: waiting up to %g s. %s", self._route.timeout, self._describe(index)
            )

    def timed_out(self) -> errors.ShardfeedError:
        indices = [0] if self._for_pin else sorted(self._failures)
        answered = [
            one for i in indices if isinstance(one := self._failures[i], errors.ShardfeedError)
        ]
        text = " ".join(self._describe(index) for index in indices)
        if answered:
            advice = "Raise timeout if it only needs longer."
        elif self._for_pin and len(self._route.endpoints) > 1:
            advice = (
                "Only this first endpoint makes a run's pins. Bring it back, or pass snapshot=."
            )
        else:
            advice = self._route.endpoints[indices[0]].remedy
        kind = type(answered[0]) if answered else errors.UnreachableError
        return kind(f"Gave up after {self._route.timeout:g} s (timeout). {text} {advice}")

    def _describe(self, index: int) -> str:
        endpoint, failure = self._route.endpoints[index], self._failures[index]
        if isinstance(failure, ConnectionLostError):
            return f"No daemon answers at {endpoint}: it {failure}."
        return f"At {endpoint}: {failure}"


def _unsuited_keys(endpoint: Endpoint, has_keys: bool) -> errors.AccessError:
    if has_keys:
        return errors.AccessError(
            f"{endpoint} refuses this client's CURVE handshake. Check that server_key is that "
            "daemon's public key. If it is plain there, as on loopback, connect without keys."
        )
    return errors.AccessError(
        f"{endpoint} refuses a plain connection: it needs CURVE keys, or is not a shardfeed daemon. "
        "Pass server_key and secret_key, or set SHARDFEED_SERVER_KEY and SHARDFEED_SECRET_KEY."
    )

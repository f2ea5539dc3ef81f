"""A feeder's ROUTER socket.

Every feeder accepts from the same listening sockets, which the supervisor opened. So there is one
endpoint, a connection stays with one feeder, and no batch passes through a second process.
"""

import logging
from collections import deque
from typing import Any, NamedTuple

import zmq

from shardfeed.daemon.feeder.control import FeederConfig, Keys
from shardfeed.protocol.streams.cursor import Arrays
from shardfeed.protocol.wire.messages import MAX_CREDIT, MAX_REQUEST_BYTES, Header, encode

MAX_TURN_BYTES = 2 << 20
_DOMAIN = "shardfeed"
_QUEUED_MESSAGES = 4 * MAX_CREDIT
_TRACKED_NOTICES = 16
_MORE, _LAST = int(zmq.SNDMORE | zmq.DONTWAIT), int(zmq.DONTWAIT)


class Reply(NamedTuple):
    """The frames of one message, and the samples and bytes that it adds to what has been served."""

    frames: list[Any]
    samples: int = 0
    bytes: int = 0


def reply(kind: str, request_id: int, body: Header, arrays: Arrays | None = None) -> Reply:
    return Reply([encode(kind, request_id, body, arrays), *(arrays or {}).values()])


class _AllowedKeys:
    def __init__(self, keys: frozenset[bytes]) -> None:
        self._keys = keys

    def callback(self, domain: str, key: bytes) -> bool:
        return key in self._keys


def open_router(config: FeederConfig) -> "zmq.Socket[bytes]":
    context: zmq.Context[zmq.Socket[bytes]] = zmq.Context.instance()
    router = context.socket(zmq.ROUTER)
    router.router_mandatory = 1
    router.linger = 0
    router.sndhwm = _QUEUED_MESSAGES
    router.rcvhwm = 8
    router.maxmsgsize = MAX_REQUEST_BYTES
    router.tcp_keepalive = 1
    # Each bind takes the options of the moment, so the plain ones go first.
    for listener in sorted(config.listeners, key=lambda listener: listener.curve):
        if listener.curve and config.keys and not router.curve_server:
            _require_curve(router, config.keys)
        router.use_fd = listener.descriptor
        # With a descriptor given, the address only names the transport.
        router.bind(
            f"ipc://inherited-{listener.descriptor}" if listener.transport == "ipc" else "tcp://*:*"
        )
    return router


def _require_curve(router: "zmq.Socket[bytes]", keys: Keys) -> None:
    from zmq.auth.thread import ThreadAuthenticator

    quiet = logging.getLogger(__name__)
    authenticator = ThreadAuthenticator(router.context, log=quiet)
    authenticator.start()
    authenticator.configure_curve_callback(_DOMAIN, _AllowedKeys(keys.allowed))
    router.curve_publickey, router.curve_secretkey = keys.public, keys.secret
    router.curve_server = True
    # Without these two, libzmq admits every key whenever the authenticator is not running.
    router.zap_domain = _DOMAIN.encode()
    router.set(zmq.ZAP_ENFORCE_DOMAIN, 1)


class _TrackedFrame(NamedTuple):
    tracker: zmq.MessageTracker
    size: int
    """The bytes of this frame, and of all the frames since the last tracked one."""


class Outbox:
    """Sends to one peer without blocking, and knows how many bytes libzmq still holds for it.

    That count, and not the peer's word, bounds its memory. Frames are copied, but for one
    in every `turn_bytes`: libzmq says when it lets go of that one, and so of all before it.

    A **notice** is a message that no request or credit bounds: `alive`, or `events`. One in every
    16 is tracked too, so that they do not fill the queue behind a batch that takes long to cross.
    """

    def __init__(self, router: "zmq.Socket[bytes]", identity: bytes) -> None:
        self._router, self._identity = router, identity
        self._tracked: deque[_TrackedFrame] = deque()
        self._bytes = self._untracked = self._notices = 0
        self._tracked_notice: zmq.MessageTracker | None = None

    @property
    def backlog(self) -> int:
        """The bytes that libzmq has yet to send to this peer, to within one turn."""
        while self._tracked and self._tracked[0].tracker.done:
            self._bytes -= self._tracked.popleft().size
        return self._bytes

    @property
    def takes_notices(self) -> bool:
        """Whether libzmq has let go of the last tracked notice. It also does so when the peer has left."""
        return self._tracked_notice is None or self._tracked_notice.done

    def send_notice(self, frame: bytes) -> bool:
        self._notices += 1
        if self._notices % _TRACKED_NOTICES:
            return self.send([frame])
        tracked = zmq.Frame(frame, track=True, copy=False)
        self._tracked_notice = tracked.tracker
        return self.send([tracked])

    def send(self, frames: list[Any], turn_bytes: int = MAX_TURN_BYTES) -> bool:
        """Queue a message. Return False if the peer has left, or if its queue is full."""
        try:
            self._router.send(self._identity, _MORE)
        except zmq.ZMQError as failure:
            if failure.errno in (zmq.EAGAIN, zmq.EHOSTUNREACH):
                return False
            raise
        sizes = [memoryview(frame).nbytes for frame in frames]
        self._untracked += sum(sizes)
        if self._untracked >= turn_bytes:
            largest = sizes.index(max(sizes))
            frames = [*frames]
            frames[largest] = tracked = zmq.Frame(frames[largest], track=True, copy=False)
            assert tracked.tracker is not None
            self._tracked.append(_TrackedFrame(tracked.tracker, self._untracked))
            self._bytes, self._untracked = self._bytes + self._untracked, 0
        for frame in frames[:-1]:
            self._router.send(frame, _MORE)
        self._router.send(frames[-1], _LAST)
        return True

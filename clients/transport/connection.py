"""One connection to one daemon. When it breaks it is thrown away, with whatever it had queued."""

import functools
import math
import os
import socket as sockets
import struct
import threading
import time
import weakref
from contextlib import ExitStack, suppress

import numpy as np
import zmq

from shardfeed.clients.transport.byte_counts import ByteCounts, byte_counts
from shardfeed.clients.transport.clock import Movement
from shardfeed.clients.transport.endpoints import CurveKeys, Endpoint
from shardfeed.protocol.errors import AccessError, ProtocolError, UsageError
from shardfeed.protocol.streams.cursor import Arrays
from shardfeed.protocol.wire.messages import MAX_CREDIT, Header, decode, described_arrays

_DONTWAIT, _RCVMORE = int(zmq.DONTWAIT), zmq.RCVMORE
# libzmq gives a large frame an allocation of its own, which can be used as it is. Small frames lie
# at any offset in a buffer that they share.
_OWN_ALLOCATION_BYTES = 1 << 16
# Sending a smaller request is no sign of life, since the kernel takes it even for a stopped daemon.
_LARGE_REQUEST_BYTES = 1 << 12
_EVENTS = (
    zmq.EVENT_CONNECTED
    | zmq.EVENT_CLOSED
    | zmq.EVENT_DISCONNECTED
    | zmq.EVENT_HANDSHAKE_SUCCEEDED
    | zmq.EVENT_HANDSHAKE_FAILED_AUTH
    | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
)


class ConnectionLostError(Exception):
    """The daemon is not there, has gone, or is silent."""


class HandshakeDroppedError(ConnectionLostError):
    """The daemon hung up during the handshake: it was stopping, or the keys do not suit it."""


@functools.cache
def _context(pid: int) -> "zmq.Context[zmq.Socket[bytes]]":
    """Return this process's ZeroMQ context. It is cached by pid, since none survives a fork."""
    context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
    context.set(zmq.MAX_SOCKETS, min(1 << 14, int(context.get(zmq.SOCKET_LIMIT))))
    context.setsockopt(zmq.LINGER, 0)
    return context


class Connection:
    def __init__(self, endpoint: Endpoint, keys: CurveKeys | None) -> None:
        self.endpoint, self.pid = endpoint, os.getpid()
        self._keys = keys if endpoint.path is None else None
        self._established = self._sent_large_request = False
        self._descriptor: int | None = None
        """The descriptor of the kernel's socket, once libzmq has connected it."""
        self._counts: ByteCounts | None = None
        """The byte counts as they were last read, or None if a message has come since."""
        self._lost: Exception | None = None
        cleanup = ExitStack()
        self.close = weakref.finalize(self, _close, cleanup, self.pid)
        try:
            self._socket = socket = cleanup.enter_context(_context(self.pid).socket(zmq.DEALER))
            # Keep libzmq from reconnecting, since the channel opens a fresh socket. That also bounds
            # the monitor's events, which would otherwise pile up while the trainer computes, and then
            # block libzmq's thread. With an interval of -1, libzmq would drop the queue mid-message on
            # a disconnect, and abort.
            socket.reconnect_ivl = 1 << 30
            socket.rcvhwm = 8 * MAX_CREDIT
            socket.ipv6 = "[" in endpoint.name
            if self._keys:
                socket.curve_serverkey = self._keys.server
                socket.curve_publickey = self._keys.public
                socket.curve_secretkey = self._keys.secret
            self._monitor = cleanup.enter_context(socket.get_monitor_socket(_EVENTS))
            cleanup.callback(socket.disable_monitor)
            # The address is given as bytes, since a path need not be UTF-8.
            socket.connect(os.fsencode(endpoint.address(cleanup)))  # type: ignore[arg-type]
        except (zmq.ZMQError, OSError) as failure:
            self.close()
            if isinstance(failure, AccessError):
                raise
            raise UsageError(f"Cannot open a connection to {endpoint}: {failure}.") from None
        self._poller = zmq.Poller()
        self._poller.register(socket, zmq.POLLIN)
        self._poller.register(self._monitor, zmq.POLLIN)

    def send(self, frame: bytes, *, is_request: bool = False) -> None:
        self._sent_large_request = is_request and len(frame) >= _LARGE_REQUEST_BYTES
        self._set_close_at_exit()
        # A send that fails means that the connection has ended, which `receive` reports.
        with suppress(zmq.Again):
            self._socket.send(frame, _DONTWAIT)

    def receive(self, seconds: float) -> tuple[Header, Arrays] | None:
        """Return the next message, or None if none comes within `seconds`."""
        deadline = time.monotonic() + seconds
        while True:
            try:
                return self._read_message(self._socket.recv(_DONTWAIT))
            except zmq.Again:
                if self._lost:
                    raise self._lost from None
            ready = dict(self._poller.poll(math.ceil(max(0, deadline - time.monotonic()) * 1000)))
            if self._monitor in ready:
                self._take_event()
            elif not ready:
                return None

    def watch(self, seconds: float) -> Movement:
        """Wait up to `seconds`, and return whether bytes moved. Stop early if `receive` has something."""
        self._set_close_at_exit()
        link = self._borrow_link()
        if link is None:
            self._poller.poll(math.ceil(seconds * 1000))
            return Movement()
        with link:
            if before := self._counts or byte_counts(link):
                self._poller.poll(math.ceil(seconds * 1000))
                self._counts = after = byte_counts(link) or before
                sent, received = after.sent != before.sent, after.received != before.received
            else:
                sent, received = self._watch_readiness(link, seconds)
        return Movement(sent and self._sent_large_request, received)

    def _borrow_link(self) -> sockets.socket | None:
        """Return the kernel's socket under a duplicate descriptor, or None if it is not connected."""
        if self._descriptor is None:
            return None
        with suppress(OSError), ExitStack() as undo:
            copy = os.dup(self._descriptor)
            undo.callback(os.close, copy)
            # libzmq reports a connection's end before it frees the descriptor for other uses.
            if not self._monitor.poll(0):
                link = sockets.socket(fileno=copy)
                undo.pop_all()
                return link
        return None

    def _watch_readiness(self, link: sockets.socket, seconds: float) -> Movement:
        """Detect movement by polling the kernel's socket, on a system that keeps no byte counts.

        This misses some packets, since libzmq's thread may take them before this thread looks. Seeing
        one packet in each `SILENCE_SECONDS` is enough.
        """
        deadline, descriptor = time.monotonic() + seconds, link.fileno()
        is_full = not zmq.zmq_poll([(descriptor, zmq.POLLOUT)], 0)
        wanted = zmq.POLLIN | zmq.POLLOUT if is_full else zmq.POLLIN
        ready = zmq.zmq_poll(
            [*self._poller.sockets, (descriptor, wanted)], math.ceil(seconds * 1000)
        )
        events = dict(ready).get(descriptor, 0)
        self._poller.poll(math.ceil(max(0, deadline - time.monotonic()) * 1000))
        return Movement(sent=bool(events & zmq.POLLOUT), received=bool(events & zmq.POLLIN))

    def _set_close_at_exit(self) -> None:
        """Have the sockets closed at exit, unless a daemon thread is using them.

        Such a thread runs on while Python exits, and its sockets must not close under it.
        """
        self.close.atexit = not threading.current_thread().daemon

    def _read_message(self, first: bytes) -> tuple[Header, Arrays]:
        """Read the rest of the message whose first frame is `first`.

        The arrays that are returned are aligned and writable, and share no memory.
        """
        socket, header, arrays = self._socket, decode(first), {}
        self._established, self._counts = True, None
        try:
            for name, dtype, shape, size in described_arrays(header):
                if size < _OWN_ALLOCATION_BYTES:
                    arrays[name] = array = np.empty(shape, dtype)
                    # recv_into cuts a longer frame in silence, but returns its full length.
                    if (
                        socket.recv_into(array.data if size else bytearray(1), flags=_DONTWAIT)
                        != size
                    ):
                        raise ValueError
                else:
                    frame = socket.recv(_DONTWAIT, copy=False)
                    array = np.frombuffer(frame.buffer, dtype).reshape(shape)
                    arrays[name] = array if array.flags.behaved else array.copy()
            if arrays and socket.get(_RCVMORE):
                raise ValueError
        except (ValueError, TypeError, zmq.Again):
            raise ProtocolError(
                f"The frames from {self.endpoint} do not match their header."
            ) from None
        return header, arrays

    def _take_event(self) -> None:
        """Read one event from the socket's monitor, and record a connect, a handshake or a loss."""
        event, value = struct.unpack("=HI", self._monitor.recv_multipart()[0])
        if event == zmq.EVENT_CONNECTED:
            self._descriptor = value
        elif event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
            self._established, self._counts = True, None
        elif event == zmq.EVENT_HANDSHAKE_FAILED_AUTH:
            self._lost = AccessError(
                f"The daemon at {self.endpoint} does not allow this client's key. Copy its .key file "
                "into the daemon's server.allowed_keys folder, and reload the daemon."
            )
        elif self._established:
            self._lost = ConnectionLostError("closed the connection")
        elif self._descriptor is not None:
            self._lost = HandshakeDroppedError("hung up during the handshake")
        else:
            self._lost = ConnectionLostError("refuses connections")


def _close(cleanup: ExitStack, pid: int) -> None:
    # After a fork the sockets are the parent's.
    if pid == os.getpid():
        with suppress(zmq.ZMQError, OSError):
            cleanup.close()

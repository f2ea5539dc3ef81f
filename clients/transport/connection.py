"""One connection to one daemon. When it breaks it is thrown away, with whatever it had queued."""

import functools
import math
import os
import time
import weakref
from contextlib import ExitStack, suppress

import numpy as np
import zmq

from shardfeed.clients.transport.endpoints import CurveKeys, Endpoint
from shardfeed.protocol.errors import AccessError, ProtocolError, UsageError
from shardfeed.protocol.messages import MAX_CREDIT, Arrays, Header, decode, described_arrays

_DONTWAIT, _RCVMORE = int(zmq.DONTWAIT), zmq.RCVMORE
# libzmq gives a large frame an allocation of its own, which can be used as it is. Small frames lie
# at any offset in a buffer that they share.
_OWN_ALLOCATION_BYTES = 1 << 16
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
    """One for each process, since a context does not survive a fork."""
    context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
    context.set(zmq.MAX_SOCKETS, min(1 << 14, int(context.get(zmq.SOCKET_LIMIT))))
    context.setsockopt(zmq.LINGER, 0)
    return context


class Connection:
    def __init__(self, endpoint: Endpoint, keys: CurveKeys | None) -> None:
        self.endpoint, self.pid = endpoint, os.getpid()
        self._keys = keys if endpoint.path is None else None
        self._established = self._connected = False
        self._lost: Exception | None = None
        cleanup = ExitStack()
        self.close = weakref.finalize(self, _close, cleanup, self.pid)
        try:
            self._socket = socket = cleanup.enter_context(_context(self.pid).socket(zmq.DEALER))
            # A fresh socket does the reconnecting. That also bounds the monitor's events, which
            # would otherwise pile up while the trainer computes, and then block libzmq's thread.
            # Not -1: libzmq then drops the queue mid-message on a disconnect, and aborts.
            socket.reconnect_ivl = 1 << 30
            socket.rcvhwm = 8 * MAX_CREDIT
            socket.ipv6 = "[" in endpoint.name
            if self._keys:
                socket.curve_serverkey = self._keys.server
                socket.curve_publickey, socket.curve_secretkey = (
                    self._keys.public,
                    self._keys.secret,
                )
            self._monitor = cleanup.enter_context(socket.get_monitor_socket(_EVENTS))
            cleanup.callback(socket.disable_monitor)
            socket.connect(endpoint.address(cleanup))
        except (zmq.ZMQError, OSError) as failure:
            self.close()
            if isinstance(failure, AccessError):
                raise
            raise UsageError(f"Cannot open a connection to {endpoint}: {failure}.") from None
        self._poller = zmq.Poller()
        self._poller.register(socket, zmq.POLLIN)
        self._poller.register(self._monitor, zmq.POLLIN)

    def send(self, frame: bytes) -> None:
        # A send that fails means that the connection has ended, which `receive` reports.
        with suppress(zmq.Again):
            self._socket.send(frame, _DONTWAIT)

    def receive(self, seconds: float) -> tuple[Header, Arrays] | None:
        """The next message, or None if none comes in time."""
        deadline = time.monotonic() + seconds
        while True:
            try:
                return self._message(self._socket.recv(_DONTWAIT))
            except zmq.Again:
                if self._lost:
                    raise self._lost from None
            ready = dict(self._poller.poll(math.ceil(max(0, deadline - time.monotonic()) * 1000)))
            if self._monitor in ready:
                self._take_event()
            elif not ready:
                return None

    def _message(self, first: bytes) -> tuple[Header, Arrays]:
        """The arrays are aligned and writable, and share no memory."""
        socket, header, arrays = self._socket, decode(first), {}
        self._established = True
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
        except (ValueError, zmq.Again):
            raise ProtocolError(
                f"The frames from {self.endpoint} do not match their header."
            ) from None
        return header, arrays

    def _take_event(self) -> None:
        event = int.from_bytes(self._monitor.recv_multipart()[0][:2], "little")
        if event == zmq.EVENT_CONNECTED:
            self._connected = True
        elif event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
            self._established = True
        elif event == zmq.EVENT_HANDSHAKE_FAILED_AUTH:
            self._lost = AccessError(
                f"The daemon at {self.endpoint} does not allow this client's key. Copy its .key file "
                "into the daemon's server.allowed_keys folder, and reload the daemon."
            )
        elif self._established:
            self._lost = ConnectionLostError("closed the connection")
        elif self._connected:
            self._lost = HandshakeDroppedError("hung up during the handshake")
        else:
            self._lost = ConnectionLostError("refuses connections")


def _close(cleanup: ExitStack, pid: int) -> None:
    # After a fork the sockets are the parent's.
    if pid == os.getpid():
        with suppress(zmq.ZMQError, OSError):
            cleanup.close()

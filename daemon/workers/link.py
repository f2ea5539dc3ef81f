"""Messages between the supervisor and one of its own children, over a private socket pair.

Both ends are this program, so messages are pickled. Nothing from the wire is ever unpickled.
Neither `send` nor `receive` blocks, so a stopped peer cannot stall the other end.
"""

import pickle
import select
import socket
import struct
import threading
from typing import Any

_LENGTH = struct.Struct("<Q")


class Link:
    def __init__(self, end: socket.socket) -> None:
        end.setblocking(False)
        self._end = end
        self._incoming = bytearray()
        self._outgoing = bytearray()
        self._sending = threading.RLock()

    def fileno(self) -> int:
        return self._end.fileno()

    @property
    def has_unsent(self) -> bool:
        return bool(self._outgoing)

    def send(self, message: object) -> None:
        data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        with self._sending:
            self._outgoing += _LENGTH.pack(len(data)) + data
            self.flush()

    def send_now(self, message: object) -> None:
        """Send, and wait until the message has left this process."""
        self.send(message)
        while self._outgoing:
            self._await(select.POLLOUT)
            self.flush()

    def flush(self) -> None:
        """Send as much of the queued data as the socket takes now."""
        with self._sending:
            try:
                while self._outgoing:
                    del self._outgoing[: self._end.send(self._outgoing)]
            except BlockingIOError:
                pass
            except OSError:  # `receive` reports that the peer is gone, unless this end was closed
                self._outgoing.clear()

    def receive(self) -> list[Any]:
        """Return the whole messages that have arrived. Raise EOFError once the peer is gone."""
        try:
            data = self._end.recv(1 << 18)
        except BlockingIOError:
            return []
        except ConnectionError:
            data = b""
        if not data:
            raise EOFError
        self._incoming += data
        messages = []
        while len(self._incoming) >= _LENGTH.size:
            end = _LENGTH.size + _LENGTH.unpack_from(self._incoming)[0]
            if len(self._incoming) < end:
                break
            messages.append(pickle.loads(self._incoming[_LENGTH.size : end]))
            del self._incoming[:end]
        return messages

    def wait(self, seconds: float | None = None) -> list[Any]:
        """Wait for at least one message. Return none if `seconds` pass in silence."""
        while not (messages := self.receive()) and self._await(select.POLLIN, seconds):
            pass
        return messages

    def close(self) -> None:
        self._end.close()

    def _await(self, event: int, seconds: float | None = None) -> bool:
        poller = select.poll()
        poller.register(self._end, event)
        return bool(poller.poll(None if seconds is None else seconds * 1000))

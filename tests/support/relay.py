"""A slow link between a client and an endpoint."""

import socket
import threading
import time
from contextlib import suppress

from shardfeed.protocol.endpoint import parse_tcp

_PACKETS_PER_SECOND = 50


class Relay:
    """Listens on loopback, or at `path`. Rates are bytes a second, and None is no limit."""

    def __init__(self, upstream, *, path=None, down=None, up=None):
        self._upstream = parse_tcp(upstream)
        self.rates = {"down": down, "up": up}
        self.carried = {"down": 0, "up": 0}
        self.stall_after = None
        """The bytes down after which the link carries nothing more, and stays open."""
        self.connections = 0
        self._listener = socket.socket(socket.AF_UNIX if path else socket.AF_INET)
        # As on a real link, what has not crossed yet is still with the sender.
        self._listener.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 14)
        self._listener.bind(str(path) if path else ("127.0.0.1", 0))
        self._listener.listen()
        self._listener.settimeout(0.05)
        port = None if path else self._listener.getsockname()[1]
        self.endpoint = f"ipc://{path}" if path else f"tcp://127.0.0.1:{port}"
        self._ended = threading.Event()
        self._sockets, self._pumps = [], []
        self._acceptor = threading.Thread(target=self._accept)

    def __enter__(self):
        self._acceptor.start()
        return self

    def __exit__(self, *_):
        self._ended.set()
        self._acceptor.join()
        _hang_up(*self._sockets)
        for pump in self._pumps:
            pump.join()
        for one in (self._listener, *self._sockets):
            one.close()

    def _accept(self):
        while not self._ended.is_set():
            with suppress(TimeoutError):
                client, _ = self._listener.accept()
                server = socket.create_connection(self._upstream)
                self.connections += 1
                self._sockets += [client, server]
                for arguments in ((client, server, "up"), (server, client, "down")):
                    self._pumps.append(threading.Thread(target=self._pump, args=arguments))
                    self._pumps[-1].start()

    def _pump(self, source, sink, way):
        with suppress(OSError):
            while data := source.recv((self.rates[way] or 1 << 22) // _PACKETS_PER_SECOND):
                sink.sendall(data)
                self.carried[way] += len(data)
                if rate := self.rates[way]:
                    time.sleep(len(data) / rate)
                if way == "down" and self.stall_after and self.carried[way] >= self.stall_after:
                    self._ended.wait()
        _hang_up(source, sink)


def _hang_up(*sockets):
    for one in sockets:
        with suppress(OSError):
            one.shutdown(socket.SHUT_RDWR)

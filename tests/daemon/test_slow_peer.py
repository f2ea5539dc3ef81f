"""A feeder neither drops nor floods a peer that is behind. The test turns the feeder's loop."""

import itertools
import socket
import time
from types import SimpleNamespace

import msgpack
import pytest
import zmq

from shardfeed.daemon.feeder.control import CurrentEvents, FeederConfig, Listener
from shardfeed.daemon.feeder.loop import Feeder
from shardfeed.daemon.feeder.router import reply
from tests.support.daemon import until
from tests.support.wire import Wire


@pytest.fixture
def behind(tmp_path):
    """A peer that follows events, behind more bytes than the kernel's buffers take."""
    listener = socket.create_server(("127.0.0.1", 0))
    listener.setblocking(False)
    endpoint = f"tcp://127.0.0.1:{listener.getsockname()[1]}"
    config = FeederConfig(
        (Listener(listener.detach(), "tcp", False),), None, tmp_path, tmp_path, ()
    )
    link = SimpleNamespace(has_unsent=True)
    feeder = Feeder(link, SimpleNamespace(tick=lambda: None), config)
    seconds = itertools.count(time.monotonic(), 2)
    with feeder._router, Wire(endpoint, rcvhwm=1, rcvbuf=4096) as wire:
        wire.send("events")
        until(lambda: feeder._receive() or feeder._peers)
        (peer,) = feeder._peers.values()
        feeder._send(peer, [reply("large", 0, {"data": bytes(1 << 20)})] * 12)
        yield SimpleNamespace(feeder=feeder, wire=wire, tick=lambda: feeder._tick(next(seconds)))


def test_it_is_kept_and_gets_the_latest_events(behind):
    for number in range(1000):
        behind.feeder._from_supervisor([CurrentEvents([{"version": number}])])
        behind.tick()
    assert len(behind.feeder._peers) == 1

    headers = []

    def has_latest():
        while behind.wire.socket.get(zmq.EVENTS) & zmq.POLLIN:
            headers.append(msgpack.unpackb(behind.wire.socket.recv()))
        behind.tick()
        return any(header.get("events") == [{"version": 999}] for header in headers)

    until(has_latest)
    kinds = [header["type"] for header in headers]
    latest = len(kinds) - 1 - kinds[::-1].index("events")
    assert kinds[:12] == ["large"] * 12
    assert kinds[12:latest].count("events") <= 16
    assert latest < 64


def test_it_is_forgotten_once_it_leaves(behind):
    for _ in range(1000):
        behind.tick()
    assert len(behind.feeder._peers) == 1
    behind.wire.socket.close()
    until(lambda: behind.feeder._receive() or behind.tick() or not behind.feeder._peers)

"""A message may take any time while its bytes move. Silence and `timeout` still end a wait."""

import signal
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from itertools import islice

import numpy as np
import pytest
from zmq.auth import create_certificates, load_certificate

from shardfeed import Client, NotReadyError, UnreachableError
from shardfeed.clients.transport import channel, connection
from shardfeed.clients.transport.clock import Movement, Transfer, WaitClock
from shardfeed.clients.transport.endpoints import Route, parse_target
from tests.support.batches import digests
from tests.support.daemon import until
from tests.support.relay import Relay
from tests.support.scripted import ALIVE, ScriptedDaemon, answer, no_answer

LIMIT = 1.0
"""Both the timeout and the silence. Each slow message here takes over twice as long."""
GAVE_UP = (UnreachableError, NotReadyError)


def status_of(size):
    """A script that answers anything with a status of about `size` bytes."""
    return lambda request: [answer(request, "status", status={"a": "x" * size})]


@pytest.fixture(autouse=True)
def _short_silence(monkeypatch):
    monkeypatch.setattr(channel, "SILENCE_SECONDS", LIMIT)


@pytest.fixture(params=["tcp", "ipc", "ipc with no counts"])
def path(request, monkeypatch):
    """Where the relay listens. The folder is short enough for a socket's address."""
    if request.param == "ipc with no counts":
        monkeypatch.setattr(connection, "byte_counts", lambda _: None)
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        yield None if request.param == "tcp" else f"{folder}/link"


def ask(endpoint, body):
    with closing(channel.Channel(Route(parse_target(endpoint), None, LIMIT))) as asking:
        return asking.retry(lambda: asking.request("status", body, "status"))[0]["status"]


@pytest.mark.slow
def test_a_slow_answer(path):
    with (
        ScriptedDaemon(status_of(100_000)) as daemon,
        Relay(daemon.endpoint, path=path, down=40_000) as relay,
    ):
        assert Client(relay.endpoint, LIMIT).status() == {"a": "x" * 100_000}
    assert relay.connections == 1


@pytest.mark.slow
def test_a_slow_answer_under_curve(tmp_path):
    public, secret = create_certificates(tmp_path, "both")
    with (
        ScriptedDaemon(status_of(100_000), secret_key=load_certificate(secret)[1]) as daemon,
        Relay(daemon.endpoint, down=40_000) as relay,
    ):
        client = Client(relay.endpoint, LIMIT, server_key=public, secret_key=secret)
        assert client.status() == {"a": "x" * 100_000}
    assert relay.connections == 1


# With no counts, libzmq's thread may refill the socket each time before the client sees room in it.
@pytest.mark.slow
@pytest.mark.parametrize("path", ["tcp", "ipc"], indirect=True)
def test_a_slow_request(path):
    with (
        ScriptedDaemon(status_of(1)) as daemon,
        Relay(daemon.endpoint, path=path, up=4_000_000) as relay,
    ):
        assert ask(relay.endpoint, {"ledger": "x" * 10_000_000}) == {"a": "x"}
    assert relay.connections == 1


@pytest.mark.slow
def test_an_answer_behind_the_batches_of_an_earlier_request():
    def script(request):
        stale = answer({"id": 99}, "batches", {"a": np.zeros(1000, np.uint8)})
        return [*[stale] * 200, ALIVE, *status_of(1)(request)]

    with ScriptedDaemon(script) as daemon, Relay(daemon.endpoint, down=80_000) as relay:
        assert Client(relay.endpoint, LIMIT).status() == {"a": "x"}
    assert relay.connections == 1


@pytest.mark.slow
def test_a_link_that_stops_within_a_message_is_lost(path):
    with (
        ScriptedDaemon(status_of(100_000)) as first,
        ScriptedDaemon(status_of(2)) as second,
        Relay(first.endpoint, path=path, down=40_000) as relay,
    ):
        relay.stall_after = 20_000
        assert Client([relay.endpoint, second.endpoint], None).status() == {"a": "xx"}


@pytest.mark.slow
@pytest.mark.parametrize("rate", [None, 100])
def test_alive_alone_does_not_put_off_the_timeout(rate):
    """At 100 bytes a second the link is never idle, and each `alive` comes in many pieces."""
    with (
        ScriptedDaemon(no_answer, beat=0.1) as daemon,
        Relay(daemon.endpoint, down=rate) as relay,
        pytest.raises(GAVE_UP, match="Gave up after 2 s"),
    ):
        Client(relay.endpoint, 2).status()
    assert daemon.requests
    assert relay.connections == 1


@pytest.mark.slow
def test_batches_and_chunks_from_a_daemon(root, tcp, serve, tmp_path, caplog):
    root.configure(shards={"dtype": "uint32"}, val={"docs_per_source": 500})
    root.numbered_shard("a.bin", 0, 60_000)
    expected = digests(islice(serve(root).client.tokens(1000, 12), 2))
    with Relay(tcp, down=20_000) as relay, Client(relay.endpoint, LIMIT) as client:
        assert digests(islice(client.tokens(1000, 12), 2)) == expected
        relay.rates["down"] = len(root.val) * 2 // 5
        client.fetch("val.bin", tmp_path)
    assert (tmp_path / "val.bin").read_bytes() == root.val
    assert (relay.connections, caplog.messages) == (2, [])


@pytest.mark.slow
def test_a_suspended_trainer_keeps_its_connection_and_its_timeout():
    def script(request):
        trainer.send_signal(signal.SIGSTOP)
        time.sleep(3)
        trainer.send_signal(signal.SIGCONT)
        time.sleep(0.3)
        return status_of(1)(request)

    with ScriptedDaemon(script) as daemon:
        code = f"import shardfeed; print(shardfeed.Client({daemon.endpoint!r}, 2).status())"
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        with subprocess.Popen([sys.executable, "-P", "-c", code], **pipes) as trainer:
            until(lambda: trainer.poll() is not None)
            assert trainer.communicate() == ("{'a': 'x'}\n", "")
    assert len(daemon.requests) == 1


def test_which_time_counts():
    now = 0.0
    clock = WaitClock(lambda: now)
    transfer = Transfer(clock)

    def spend(slices, **movement):
        nonlocal now
        for _ in range(slices):
            now += 0.05
            transfer.moved(Movement(**movement))
        return clock.waited(), transfer.silent_seconds

    assert spend(200, sent=True) == pytest.approx((0, 0))
    assert spend(20) == pytest.approx((1, 1))
    now += 3600
    assert spend(1) == pytest.approx((1.5, 1.5))
    spend(20, received=True)
    transfer.passed_over(excused=False)
    assert spend(0) == pytest.approx((2.5, 0))
    spend(200, received=True)
    transfer.excuse_arrival()
    assert spend(0) == pytest.approx((2.5, 0))


def test_a_long_wait_wakes_less_often_and_is_not_taken_for_a_suspension(clock):
    waiting = WaitClock(clock)
    transfer, began, slices = Transfer(waiting), clock(), []
    while clock() - began < 10:
        slices.append(transfer.slice_seconds)
        clock.advance(slices[-1])
    assert (slices[0], slices[-1]) == (0.05, 0.3)
    assert waiting.waited() == pytest.approx(clock() - began)

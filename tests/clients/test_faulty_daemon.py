"""The client against no daemon, and against one that misbehaves on purpose."""

import socket
import threading
from contextlib import contextmanager

import msgpack
import pytest
import zmq

from shardfeed import Client, ProtocolError, UnreachableError, UsageError, VersionMismatchError
from tests.support.daemon import free_port


@contextmanager
def answering(script):
    """An endpoint that answers the first request with the messages that `script` makes from it."""

    def run():
        peer, request = router.recv_multipart()
        for header, *frames in script(msgpack.unpackb(request)):
            router.send_multipart([peer, msgpack.packb(header), *frames])

    with zmq.Context() as context, context.socket(zmq.ROUTER) as router:
        router.linger, router.rcvtimeo = 0, 30_000
        port = router.bind_to_random_port("tcp://127.0.0.1")
        (thread := threading.Thread(target=run)).start()
        yield Client(f"tcp://127.0.0.1:{port}", timeout=10)
        thread.join()


def test_a_daemon_of_another_version():
    with (
        answering(lambda _: [[{"v": 1}]]) as client,
        pytest.raises(VersionMismatchError, match=r"0\.2\.0 .* version 1\. Upgrade the other"),
    ):
        client.status()


def test_stale_replies_and_unknown_fields_are_passed_over():
    def script(request):
        status = {"v": 2, "type": "status", "id": request["id"], "new": True}
        return [
            [{**status, "id": 99, "status": {}}],
            [{**status, "type": "news"}],
            [{**status, "status": {"a": 1}}],
        ]

    with answering(script) as client:
        assert client.status() == {"a": 1}


@pytest.mark.parametrize("frames", [[], [b"abc"], [b"abcde"], [b"abcd", b"more"]])
def test_frames_that_do_not_match_write_nothing(tmp_path, frames):
    def script(request):
        return [
            [
                {"v": 2, "type": "chunk", "id": request["id"], "arrays": [["data", "|u1", [4]]]},
                *frames,
            ]
        ]

    with answering(script) as client, pytest.raises(ProtocolError, match="do not match"):
        client.fetch("val.bin", tmp_path)
    assert list(tmp_path.iterdir()) == []


def test_no_daemon(tmp_path):
    with pytest.raises(UnreachableError, match=f"shardfeed serve {tmp_path}"):
        next(Client(tmp_path, timeout=0.2).calibration("v6"))
    with pytest.raises(UnreachableError, match="no such folder"):
        Client(tmp_path / "typo", timeout=0).status()
    with pytest.raises(UnreachableError, match=r"server\.bind"):
        next(Client(f"tcp://127.0.0.1:{free_port()}", timeout=0.2).events())


@pytest.mark.slow
def test_a_silent_replica_is_passed_over(served):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        replicas = [f"tcp://127.0.0.1:{silent.getsockname()[1]}", served.tcp]
        assert len(next(Client(replicas).calibration("v7"))["idx"]) == 3


@pytest.mark.parametrize("target", ["http://host:1", "tcp://host", "tcp://*:5555", [], 5])
def test_a_target_that_is_none(target):
    with pytest.raises(UsageError):
        Client(target)

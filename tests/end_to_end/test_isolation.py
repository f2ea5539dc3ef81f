"""No peer can cost another a batch, or the daemon its memory."""

import random
import sys
from collections import Counter
from unittest.mock import ANY

import msgpack
import numpy as np
import psutil
import pytest
import zmq

from shardfeed import Client
from shardfeed.protocol.streams.state import read_state
from shardfeed.protocol.wire.pages import write_cursor
from tests.support.batches import assert_rows, digests
from tests.support.daemon import free_port, memory_of, serving, until
from tests.support.root import QUICK_WATCH, Root
from tests.support.wire import START, Wire, calibration_settings

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def tcp():
    return f"tcp://127.0.0.1:{free_port()}"


@pytest.fixture(scope="module")
def one_daemon(tmp_path_factory, tcp):
    """No test here may harm the daemon, so all use the same one."""
    root = Root(tmp_path_factory.mktemp("isolation")).configure(
        server={"bind": tcp, "feeders": 1},
        watch=QUICK_WATCH,
        shards={"dtype": "uint32"},
        val={"docs_per_source": 1},
    )
    root.numbered_shard("a.bin", 0, 900)
    data = root.calibration(samples=2000, width=640)
    with serving(root) as daemon:
        daemon.data, daemon.expected = data, digests(daemon.client.calibration("v6"))
        (daemon.feeder,) = daemon.workers("feeder")
        yield daemon


@pytest.fixture
def daemon(one_daemon, tcp):
    """After the test, the same feeder must still give the same batches."""
    yield one_daemon
    assert digests(Client(tcp).calibration("v6")) == one_daemon.expected
    assert one_daemon.workers("feeder") == [one_daemon.feeder]


def test_a_client_written_from_the_spec_gets_only_its_credit(daemon, tcp):
    with Wire(tcp) as wire:
        snapshot = wire.resolve()["snapshot"]
        wire.subscribe(snapshot, credit=2, unknown_field="ignored")
        assert wire.receive()[0]["cursor"] == {**START, "snapshot": snapshot, "ledger": ANY}
        for seq in range(3):
            header, frames = wire.receive()
            assert (header["type"], header["seq"], header["offset"]) == ("batch", seq, seq + 1)
            described = zip(header["arrays"], frames, strict=True)
            assert_rows(
                {n: np.frombuffer(f, t).reshape(s) for (n, t, s), f in described}, daemon.data
            )
            if seq == 1:
                assert wire.receive(alive=True)[0]["type"] == "alive"
                wire.send("credit", upto=3)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_peer_that_floods_and_never_reads(daemon, tcp):
    before = memory_of(daemon.feeder)
    with Wire(tcp, rcvhwm=1, sndhwm=0) as wire:
        # 250 MB in about 100 batches, so no limit on a count of messages holds it back.
        sets, batch_tokens = ["v6"] * 48, 32_000
        settings = {**calibration_settings(batch_tokens), "sets": sets}
        wire.subscribe("+".join([daemon.snapshot()] * len(sets)), 10**9, settings)
        # Peers take turns, so the silent one has had its chance when this one has read as much.
        reader = Client(tcp).calibration(sets, batch_tokens, prefetch=1)
        assert sum(batch["embedding"].nbytes for batch in reader) > 200e6
        assert memory_of(daemon.feeder) - before < 100e6
        for _ in range(300):
            # Each asks for the whole set, 5 MB.
            wire.subscribe(daemon.snapshot(), 10**9, calibration_settings(5000))
            wire.send("credit", upto=10**9)
            for _ in range(20):
                wire.send("status")
        assert digests(Client(tcp).calibration("v6")) == daemon.expected
        assert memory_of(daemon.feeder) - before < 100e6


def test_peers_that_leave_cost_nothing_lasting(daemon, tcp):
    process, snapshot = psutil.Process(daemon.feeder), daemon.snapshot()
    until(lambda: not daemon.status()["subscribers"])
    descriptors = process.num_fds()
    for _ in range(500):
        with Wire(tcp) as wire:
            wire.subscribe(snapshot, 2)
            wire.receive()
    until(lambda: not daemon.status()["subscribers"] and process.num_fds() <= descriptors + 1)


def test_malformed_messages_get_an_error(daemon, tcp):
    with Wire(tcp) as wire:
        for frames in (
            [b""],
            [b"\xc1"],
            [b"\x91" * 5000],
            [b"\xdd\xff\xff\xff\xff"],
            [msgpack.packb({"v": 2, "type": "status", "id": 1}), b"a second frame"],
            [b"\x80"],
        ):
            wire.socket.send_multipart(frames)
            assert wire.receive()[0]["code"] == "protocol"
        assert wire.ask("dance")["code"] == "protocol"
        assert wire.ask("fetch", name="../shardfeed.toml", offset=0)["code"] == "unknown_name"
        assert (
            wire.ask("fetch", name="val.bin", version="../../lock", offset=0)["code"]
            == "snapshot_gone"
        )
        refusal = wire.ask("status", v=1)
        assert (refusal["v"], refusal["code"]) == (2, "version")
        assert "shardfeed 0.2.0" in refusal["message"]


def test_an_oversized_message_is_dropped(daemon, tcp):
    with Wire(tcp) as wire, wire.socket.get_monitor_socket(zmq.EVENT_DISCONNECTED) as monitor:
        wire.socket.send(bytes(33 << 20))
        assert monitor.poll(30_000)
        wire.socket.disable_monitor()


def test_a_ledger_cannot_name_a_path(daemon, tcp):
    stream = daemon.client.tokens(8, 1)
    next(stream)
    settings, _, cursor, *_ = read_state(stream.state_dict())
    plain = write_cursor(cursor)
    plain["ledger"]["name"] = ["../tokenized/a.bin"]
    with Wire(tcp) as wire:
        wire.subscribe(None, 1, settings, plain)
        assert wire.receive()[0]["code"] == "protocol"


def test_no_value_in_any_field_is_an_internal_error(daemon, tcp):
    odd = [
        None,
        -1,
        0,
        2**43,
        2**61,
        2**64 - 1,
        1.5,
        True,
        "",
        "x" * 300,
        b"x",
        [],
        [[]],
        [2**43],
        {},
        {"a": 1},
    ]
    chance, requests, answers = random.Random(0), [], Counter()
    for stream in (
        daemon.client.calibration("v6"),
        daemon.client.tokens(8, 1),
        daemon.client.validation(8, 1),
    ):
        next(stream)
        settings, _, cursor, *_ = read_state(stream.state_dict())
        fields = {
            "rank": 0,
            "world_size": 1,
            "credit": 1,
            "recover": True,
            "run": None,
        }
        for place in (cursor, cursor._replace(snapshot=None)):
            plain = {"cursor": write_cursor(place), "snapshot": cursor.snapshot}
            requests.append(msgpack.packb({"settings": settings, **plain, **fields}))
    with Wire(tcp) as wire:
        for number in range(1, 900):
            request = part = msgpack.unpackb(chance.choice(requests))
            while (
                isinstance(part[key := chance.choice(list(part))], dict) and chance.random() < 0.9
            ):
                part = part[key]
            part[key] = chance.choice(odd)
            wire.send(chance.choice(["subscribe", "subscribe", "resolve"]), number, **request)
            while (header := wire.receive()[0])["id"] != number or header["type"] == "opened":
                if header["id"] == number and request["credit"] == 0:
                    break
            answers[header.get("code", header["type"])] += 1
    assert "internal" not in answers
    assert {"protocol", "usage", "state", "batch", "resolved"} <= answers.keys()

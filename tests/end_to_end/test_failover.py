"""Streams and trainers outlast a daemon that dies, by waiting for it or by moving to a replica."""

import signal
import subprocess
import sys
from itertools import islice, product

import pytest

from shardfeed import Client, UnreachableError
from tests.support.batches import digests
from tests.support.daemon import until
from tests.support.replicas import replica_of

pytestmark = pytest.mark.slow

KINDS = {
    "calibration": lambda client, **more: client.calibration(
        "v6", 300, epochs=2, prefetch=2, **more
    ),
    "tokens": lambda client, **more: client.tokens(8, 2, refresh_windows=50, prefetch=2, **more),
    "validation": lambda client, **more: client.validation(8, 2, prefetch=2, **more),
}


def stock(root):
    root.configure(shards={"dtype": "uint32"}, val={"docs_per_source": 4})
    root.calibration()
    for number in range(2):
        root.numbered_shard(f"{number}.bin", number, 900)
    return root


@pytest.fixture
def shared(shared):
    stock(shared.root)
    return shared


@pytest.mark.parametrize(
    ("way", "kind"), [*product(["shortcut", "tcp"], KINDS), ("socket", "tokens")]
)
def test_a_stream_goes_on_after_kill_9(shared, run, caplog, way, kind):
    daemon = shared.serve()
    client = Client(daemon.endpoint if way == "tcp" else daemon.root, shortcut=way == "shortcut")
    expected, stream = digests(KINDS[kind](client)), KINDS[kind](client, run=run)
    start = digests(islice(stream, 3))
    caplog.clear()
    daemon.kill()
    daemon.launch()
    assert start + digests(stream) == expected
    # A validation pass that reads by the shortcut has no more need of the daemon.
    waits = (way, kind) != ("shortcut", "validation")
    assert caplog.text.count("No daemon answers") == waits
    assert all("waiting" in record.message for record in caplog.records)


def test_batches_that_were_queued_when_the_daemon_died_are_read_whole(root, tcp, serve):
    daemon = serve(stock(root))
    queued = [Client(tcp).calibration("v6", 60 + n, prefetch=128) for n in range(4)]
    expected = [digests(islice(daemon.client.calibration("v6", 60 + n), 100)) for n in range(4)]
    before = daemon.status()["served"]["samples"]
    starts = [digests(islice(stream, 1 + n)) for n, stream in enumerate(queued)]
    until(lambda: daemon.status()["served"]["samples"] >= before + 4 * 128)
    daemon.kill()
    daemon.launch()
    for start, stream, wanted in zip(starts, queued, expected, strict=True):
        assert start + digests(islice(stream, 100 - len(start))) == wanted


def test_a_stream_moves_to_a_replica(shared, serve):
    daemon = shared.serve()
    client = Client([shared.endpoint, replica_of(shared.root, serve).endpoint])
    expected = [digests(open_stream(client)) for open_stream in KINDS.values()]
    moving = [open_stream(client) for open_stream in KINDS.values()]
    starts = [digests(islice(stream, 3)) for stream in moving]
    daemon.kill()
    assert [
        start + digests(stream) for start, stream in zip(starts, moving, strict=True)
    ] == expected


def test_only_the_first_endpoint_pins(shared, serve, run):
    daemon = shared.serve()
    replicas = [shared.endpoint, replica_of(shared.root, serve).endpoint]
    expected = digests(KINDS["calibration"](Client(shared.endpoint)))
    stream = KINDS["calibration"](Client(replicas, timeout=3), run=run)
    seen = digests(islice(stream, 3))
    daemon.kill()
    while stream.epoch == 0:
        seen += digests([next(stream)])
    with pytest.raises(UnreachableError, match=f"{shared.endpoint}.*first endpoint"):
        next(stream)
    daemon.start()
    assert seen + digests(stream) == expected
    assert not list(shared.root.path.with_name("replica").glob(".shardfeed/pins/*"))


def test_events_begin_again_after_a_restart(shared):
    daemon = shared.serve()
    events = daemon.client.events()
    current = {event.type: event for event in islice(events, 2)}
    assert current["val"].version == shared.root.manifest["version"]
    assert current["calibration"][1:3] == ("v6", daemon.snapshot())
    daemon.kill()
    daemon.start()
    assert set(islice(events, 2)) == set(current.values())
    shared.root.land("tokenized/cut.bin", b"\7")
    problem = next(events)
    assert (problem.type, problem.name, problem.level) == ("problem", "tokenized/cut.bin", "error")


@pytest.mark.parametrize("how", ["break", "Ctrl-C", "Ctrl-C while waiting"])
def test_a_trainer_exits_cleanly(shared, how):
    daemon = shared.serve()
    code = f"""
from shardfeed import Client
try:
    for batch in (stream := Client({shared.endpoint!r}, timeout=None).calibration("v6", epochs=None)):
        if batch.info[:2] == (1, 0):
            print("training", flush=True)
            if {how == "break"}:
                break
except KeyboardInterrupt:
    pass
"""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-P", "-W", "error", "-c", code], **pipes) as trainer:
        trainer.stdout.readline()
        if how == "Ctrl-C while waiting":
            daemon.kill()
            assert "waiting" in trainer.stderr.readline()
        if how != "break":
            trainer.send_signal(signal.SIGINT)
        until(lambda: trainer.poll() is not None, 20)
        assert (trainer.returncode, trainer.stderr.read()) == (0, "")

"""What holds for every kind of stream, over every way to the daemon."""

import json
import os
import subprocess
import sys
from itertools import islice

import numpy as np
import pytest

from shardfeed import Client, SnapshotGoneError, StreamExhaustedError, UsageError
from tests.support.batches import digest, digests

KINDS = {
    "calibration": lambda client, **more: client.calibration(
        ["v6", "v7"], 500, sort_window=64, epochs=2, **more
    ),
    "tokens": lambda client, **more: client.tokens(16, 4, refresh_windows=10, epochs=2, **more),
    "validation": lambda client, **more: client.validation(16, 3, **more),
}


@pytest.fixture(params=KINDS)
def opened(request):
    return KINDS[request.param]


@pytest.mark.slow
def test_every_way_and_prefetch_depth_gives_the_same_batches(served, client, opened):
    expected = digests(opened(Client(served.root)))
    assert len(set(expected)) == len(expected) > 4
    for prefetch in (1, 2, 128):
        assert digests(opened(client, prefetch=prefetch)) == expected


@pytest.mark.slow
def test_resuming_at_every_step(client, opened):
    stream = opened(client)
    states, batches = [stream.state_dict()], []
    for batch in stream:
        batches.append(digest(batch))
        states.append(json.loads(json.dumps(stream.state_dict())))
    for taken, state in enumerate(states):
        resumed = opened(client)
        resumed.load_state_dict(state)
        assert resumed.state_dict() == state
        assert digests(resumed) == batches[taken:]


@pytest.mark.slow
def test_ranks_take_equal_steps_with_equal_states(client, opened):
    streams = [opened(client, rank=rank, world_size=3, run="equal") for rank in range(3)]
    for step in zip(*streams, strict=True):
        assert len({batch.info[:3] for batch in step}) == 1
        assert sum(batch.info.weight for batch in step) == pytest.approx(3)
        assert streams[0].state_dict() == streams[1].state_dict() == streams[2].state_dict()


@pytest.mark.slow
def test_arrays_are_the_trainers_own(served, client, opened):
    kept = list(opened(client)) + list(client.calibration("wide", 3000))
    before = digests(kept)
    for at, batch in enumerate(kept):
        assert digest(batch) == before[at]
        for array in batch.values():
            assert array.flags.carray
            array[...] = 1
    assert digests(opened(client)) == before[: len(list(opened(client)))]


@pytest.mark.slow
def test_a_break_continues_and_an_ended_stream_refuses(client, opened):
    expected, stream = digests(opened(client)), opened(client)
    start = digests(islice(stream, 2))
    stream.close()
    assert start + digests(stream) == expected
    with pytest.raises(StreamExhaustedError, match="epochs"):
        iter(stream)


@pytest.mark.slow
def test_a_snapshot_that_is_not_there(client):
    for stream in (
        client.calibration("v6", snapshot="0" * 32),
        client.tokens(snapshot="../../lock"),
        client.validation(version="0" * 32),
    ):
        with pytest.raises(SnapshotGoneError, match="retention_days"):
            next(stream)


@pytest.mark.slow
def test_a_forked_child_goes_on_by_itself(served, opened):
    expected, stream = digests(opened(Client(served.tcp))), opened(Client(served.tcp))
    next(stream)
    if (pid := os.fork()) == 0:
        try:
            os._exit(0 if digests(stream) == expected[1:] else 1)
        finally:
            os._exit(2)
    assert os.waitpid(pid, 0)[1] == 0
    assert digests(stream) == expected[1:]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"rank": 0}, "both rank and world_size"),
        ({"world_size": 2}, "both rank and world_size"),
        ({"rank": 2, "world_size": 2, "run": "r"}, "rank 2 is outside a world_size of 2"),
        ({"rank": -1, "world_size": 2, "run": "r"}, "rank is -1"),
        ({"rank": 0, "world_size": 2}, "run="),
        ({"batch_tokens": 0}, "batch_tokens"),
        ({"batch_tokens": 10**12}, "batch_tokens .* limit is 16,777,216"),
        ({"batch_tokens": 1e4}, "whole number"),
        ({"epochs": 0}, "epochs"),
    ],
)
def test_wrong_arguments_need_no_daemon(arguments, cause):
    with pytest.raises(UsageError, match=cause):
        Client("nowhere").calibration("v6", **arguments)


def test_limits_on_windows():
    with pytest.raises(UsageError, match=r"seq_len .* limit"):
        Client("nowhere").tokens(seq_len=10**9)
    with pytest.raises(UsageError, match=r"batch_size \* seq_len .* limit"):
        Client("nowhere").validation(seq_len=10**6, batch_size=10**5)


@pytest.mark.parametrize("key", ["server_key", "secret_key"])
def test_one_key_of_the_two_never_gives_a_plain_connection(key):
    with pytest.raises(UsageError, match="CURVE needs both"):
        Client("tcp://127.0.0.1:1", **{key: "some.key"})


def test_a_launchers_world_must_not_be_ignored(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(UsageError, match="WORLD_SIZE is 2"):
        Client("nowhere").tokens()
    assert Client("nowhere").tokens(rank=np.int64(0), world_size=1).epoch == 0


@pytest.mark.slow
def test_importing_loads_only_three_dependencies():
    code = (
        "import sys; before = set(sys.modules); import shardfeed;"
        "print(*{name.split('.')[0] for name, module in sys.modules.items()"
        " if name not in before and 'site-packages' in str(getattr(module, '__file__', ''))})"
    )
    loaded = subprocess.run(
        [sys.executable, "-P", "-c", code], capture_output=True, text=True
    ).stdout
    assert set(loaded.split()) - {"shardfeed"} == {"numpy", "zmq", "msgpack"}

"""The adapter for MLX and mlx-data."""

import json
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import numpy as np
import pytest

from shardfeed import Client, UnknownNameError, UsageError
from shardfeed.clients.mlx import cali_stream_state, get_cali_stream, to_mlx
from tests.support.batches import assert_rows

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def dx():
    return pytest.importorskip("mlx.data")


@pytest.fixture(autouse=True)
def mx():
    return pytest.importorskip("mlx.core")


@pytest.fixture(autouse=True)
def _endpoint(served, monkeypatch):
    monkeypatch.setenv("SHARDFEED_ENDPOINT", str(served.root))


def order(batches):
    return [index for batch in batches for index in batch["idx"].tolist()]


def test_it_is_a_real_stream_with_the_originals_keys(served, dx):
    stream = get_cali_stream("v6", 400)
    assert isinstance(stream, dx.Stream)
    batches = list(stream.key_transform("embedding", lambda rows: rows.copy()))
    assert sorted(order(batches)) == list(range(150))
    for batch in batches:
        assert sorted(batch) == ["embedding", "eos_pos", "idx", "is_query", "tokenized", "weight"]
        assert (batch["is_query"].dtype, batch["weight"]) == (np.uint8, 1)
        assert_rows(batch, served.sets["v6"])


def test_each_reset_takes_the_next_epoch(served):
    epochs = [[], [], []]
    for batch in Client(served.root).calibration("v6", 400, seed=5, epochs=3):
        epochs[batch.info.epoch] += batch["idx"].tolist()
    stream = get_cali_stream("v6", 400, seed=5, target=served.tcp, timeout=30)
    stream.reset()
    assert order(stream) == epochs[0]
    assert order(stream) == []
    stream.reset()
    start = order(islice(stream, 2))
    assert start == epochs[1][: len(start)]
    stream.reset()
    assert order(stream) == epochs[2]


def test_each_call_reshuffles_and_a_state_restores_the_seed():
    assert order(get_cali_stream("v6", 400)) != order(get_cali_stream("v6", 400))
    stream = get_cali_stream("v6", 400)
    order(islice(stream, 3))
    resumed = get_cali_stream("v6", 400, state=json.loads(json.dumps(cali_stream_state(stream))))
    assert order(resumed) == order(stream) != []


def test_several_ranks_must_give_a_seed():
    with pytest.raises(UsageError, match="seed="):
        get_cali_stream(rank=0, world_size=2, run="r")


def test_an_error_does_not_pass_for_the_end_of_an_epoch():
    stream = get_cali_stream("absent")
    for _ in range(2):
        with pytest.raises(UnknownNameError):
            next(stream)


def test_any_batch_becomes_mx_arrays(served, mx):
    batch = next(Client(served.root).validation(16, 2))
    converted = to_mlx(batch)
    assert (converted["mask"].dtype, converted.info) == (mx.bool_, batch.info)
    assert converted["tokens"].tolist() == batch["tokens"].tolist()


def test_it_takes_a_streams_own_settings_and_another_budget(served):
    options = {"dim": 4, "role": "doc", "doc_prefix": [2], "max_length": 9, "holdout": 0.1}
    stream = get_cali_stream({"v6": 1, "v7": 0}, 90, **options)
    batches = list(islice(stream, 3))
    state = cali_stream_state(stream)
    batches += get_cali_stream(
        {"v6": 1, "v7": 0}, 200, state=state, allow=["batch_tokens"], **options
    )
    assert sorted(order(batches)) == sorted(
        order(Client(served.root).calibration("v6", holdout=0.1))
    )
    assert {batch["embedding"].shape[1] for batch in batches} == {4}
    assert 90 < max(batch["tokenized"].size for batch in batches) <= 200


@pytest.mark.parametrize("ahead", [lambda one: one.prefetch(4, 1), lambda one: one.buffered(4)])
def test_a_state_behind_mlx_datas_threads_is_refused(ahead):
    stream = get_cali_stream("v6", 400)
    assert sorted(order(ahead(stream))) == list(range(150))
    with pytest.raises(UsageError, match="prefetch or buffered"):
        cali_stream_state(stream)


def test_a_state_behind_a_transform_in_a_thread_of_ones_own_is_exact():
    stream = get_cali_stream("v6", 400)
    with ThreadPoolExecutor() as pool:
        start = order([pool.submit(next, stream.key_transform("idx", np.copy)).result()])
    rest = order(get_cali_stream("v6", 400, state=cali_stream_state(stream)))
    assert sorted(start + rest) == list(range(150))


def test_a_stream_is_no_batch():
    with pytest.raises(UsageError, match="takes one batch"):
        to_mlx(get_cali_stream("v6", 400))

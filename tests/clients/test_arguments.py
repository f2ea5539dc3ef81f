"""Each public argument is checked where it is given."""

import json

import numpy as np
import pytest

from shardfeed import Client, StreamExhaustedError, UsageError, cu_seqlens


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("timeout", True),
        ("timeout", "60"),
        ("timeout", float("nan")),
        ("shortcut", "no"),
        ("spread", "false"),
        ("autostart", "0"),
        ("server_key", 3),
        ("secret_key", b"\0"),
    ],
)
def test_a_wrong_argument_of_a_client_is_named(name, value):
    with pytest.raises(UsageError, match=name):
        Client("data", **{name: value})


@pytest.mark.parametrize("epoch", [1.5, -1, "2", None, True, 1 << 70])
def test_skip_to_epoch_takes_only_a_whole_number(epoch):
    with pytest.raises(UsageError, match="epoch"):
        Client("data").tokens(epochs=None).skip_to_epoch(epoch)


def test_numpy_numbers_pass_and_leave_a_plain_state():
    stream = Client("data", timeout=np.float32(3)).tokens(epochs=None)
    stream.skip_to_epoch(np.int64(2))
    assert json.loads(json.dumps(stream.state_dict()))["cursor"]["epoch"] == 2


def test_a_progress_that_is_no_function_and_a_batch_that_is_none(tmp_path):
    with pytest.raises(UsageError, match="progress"):
        Client("data").fetch("val.bin", tmp_path, progress=True)
    with pytest.raises(UsageError, match="takes a batch"):
        cu_seqlens(None)


@pytest.mark.slow
def test_a_loop_after_skipping_past_the_end_raises(served):
    by_steps, by_epoch, exactly = (Client(served.root).tokens(8, 4) for _ in range(3))
    start = by_steps.state_dict()
    by_steps.skip(10**6)
    by_epoch.skip_to_epoch(1)
    exactly.skip(exactly.steps_left())
    assert list(exactly) == []
    for stream in (by_steps, by_epoch):
        with pytest.raises(StreamExhaustedError):
            list(stream)
        stream.load_state_dict(start)
        assert next(iter(stream)).info.step == 0

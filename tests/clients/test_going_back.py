"""`state_dict(after=)`, loading a state into a stream that has begun, and `repr`."""

import pickle
from itertools import islice

import pytest

from shardfeed import StreamExhaustedError, UsageError
from tests.support.batches import digests

pytestmark = pytest.mark.slow

KINDS = {
    "calibration": lambda client: client.calibration("v6", 900, epochs=2),
    "tokens": lambda client: client.tokens(8, 4, refresh_windows=18, epochs=2),
    "validation": lambda client: client.validation(8, 2),
}


@pytest.mark.parametrize("kind", KINDS)
def test_the_state_after_a_batch_is_the_one_that_the_stream_had_then(client, kind):
    stream = KINDS[kind](client)
    taken = [(batch, stream.state_dict()) for batch in stream]
    assert [stream.state_dict(after=batch) for batch, _ in taken] == [state for _, state in taken]


@pytest.mark.parametrize("kind", KINDS)
def test_a_stream_goes_back_and_forth_also_from_its_end(client, kind):
    stream = KINDS[kind](client)
    batches = list(stream)
    for at in (len(batches) - 2, 0, len(batches) // 2, 1):
        stream.load_state_dict(stream.state_dict(after=batches[at]))
        assert digests(islice(stream, 4)) == digests(batches[at + 1 : at + 5])


def test_only_a_batch_of_this_stream_has_a_place_in_it(client):
    stream, other = (KINDS["tokens"](client) for _ in range(2))
    batch = next(stream)
    copy = pickle.loads(pickle.dumps(batch))
    assert digests([copy]) == digests([batch])
    for wrong in (next(other), dict(batch), copy):
        with pytest.raises(UsageError, match="not a copy, and not one of another stream"):
            stream.state_dict(after=wrong)


def test_repr_says_what_a_stream_is_and_where_it_stands(client):
    stream = client.tokens(8, 4, rank=1, world_size=2, run="a\nb")
    next(stream)
    assert repr(stream) == (
        "<Stream tokens(seq_len=8, batch_size=4, seed=0, refresh_windows=65536, epochs=1, rank=1, "
        "world_size=2, run='a\\nb') at epoch 0, step 1>"
    )
    list(stream)
    assert repr(stream).endswith("at its end>")


def test_skipping_further_does_not_revive_a_stream_that_has_ended(client):
    stream = KINDS["tokens"](client)
    list(stream)
    stream.skip_to_epoch(5)
    with pytest.raises(StreamExhaustedError):
        iter(stream)

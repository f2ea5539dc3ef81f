"""A daemon of the release that ends an epoch does not make a stream forget its hold-outs."""

import pytest

from shardfeed import Client
from tests.compatibility.running import serving
from tests.support.batches import window_starts
from tests.support.root import Root

pytestmark = pytest.mark.slow


def with_holdout(path, documents):
    root = Root(path)
    root.numbered_shard("a.bin", 0, 900)
    return root.configure(shards={"dtype": "uint32"}, val={"docs_per_source": documents})


def test_the_next_epoch_holds_out_as_much(sides, tmp_path):
    with serving(sides["old"], with_holdout(tmp_path / "old", 4)) as daemon:
        stream = Client(daemon.root, shortcut=False).tokens(10, 1)
        first_epoch, state = list(stream), stream.state_dict()
    with serving(sides["new"], with_holdout(tmp_path / "new", 1)) as daemon:
        stream = daemon.client.tokens(10, 1, epochs=2)
        stream.load_state_dict(state)
        assert sorted(window_starts(stream)) == sorted(window_starts(first_epoch))

"""Hold-outs and renames, where a pin or a replica is of the release."""

import shutil
from itertools import islice

import pytest

from shardfeed import Client, VersionMismatchError
from tests.compatibility.running import serving
from tests.support.batches import window_starts
from tests.support.daemon import until

pytestmark = pytest.mark.slow


@pytest.fixture
def root(root):
    root.configure(shards={"dtype": "uint32"}, val={"docs_per_source": 4})
    root.numbered_shard("a.bin", 0, 900)
    return root


def first_trained(stream):
    return min(position for _, position in window_starts(stream))


def test_a_validation_version_that_the_release_pinned_is_held_out(sides, root):
    with serving(sides["old"], root):
        next(Client(root).validation(10, run="job"))
    with serving(sides["new"], root.configure(val={"docs_per_source": 1})):
        assert first_trained(Client(root).tokens(10, 1, run="job")) == 200
        assert first_trained(Client(root).tokens(10, 1, run="other")) == 50


def test_the_release_serves_a_new_cursor_unless_it_would_be_wrong(sides, root):
    def opened(state=None):
        stream = Client(root).tokens(10, 1, refresh_windows=20, epochs=2)
        if state:
            stream.load_state_dict(state)
        return stream

    with serving(sides["new"], root):
        plain, renamed = opened(), opened()
        list(islice(plain, 69))
        list(islice(renamed, 20))
        (root / "tokenized/a.bin").rename(root / "tokenized/b.bin")
        until(lambda: "b.bin" in str(root.manifest))
        until(lambda: Client(root).status()["jobs"]["val"]["state"] == "ready")
        next(renamed)
    assert (plain.epoch, renamed.epoch) == (1, 0)
    shutil.rmtree(root / ".shardfeed")
    with serving(sides["old"], root):
        assert first_trained(opened(plain.state_dict())) == 200
        with pytest.raises(VersionMismatchError, match="renames"):
            next(opened(renamed.state_dict()))
    with (
        serving(sides["old"], root.configure(val={"docs_per_source": 1})),
        pytest.raises(VersionMismatchError, match="holdouts"),
    ):
        next(opened(plain.state_dict()))


def test_a_grouped_version_that_the_release_pinned_cannot_be_traced_and_warns(sides, root, caplog):
    with serving(sides["old"], root.configure(val={"group_by": "^(a)"})):
        next(Client(root).validation(10, run="job"))
    with serving(sides["new"], root.configure(val={"docs_per_source": 1})):
        next(Client(root).tokens(10, 1, run="job"))
    assert "kept no record of the shards behind a." in caplog.text

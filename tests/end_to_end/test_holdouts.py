"""Validation tokens are never trained on, whatever happens to `[val]` and to the shards."""

import os
import shutil
from itertools import islice

import pytest

from shardfeed import Client
from tests.support.batches import window_starts
from tests.support.building import mentions
from tests.support.daemon import shardfeed, until
from tests.support.root import documents

pytestmark = pytest.mark.slow


@pytest.fixture
def daemon(shared):
    root = shared.root.configure(shards={"dtype": "uint32"}, val={"docs_per_source": 4})
    for number in range(2):
        root.numbered_shard(f"{number}.bin", number, 900)
    return shared.serve()


def reconfigure(daemon, **val):
    daemon.root.configure(val=val)
    daemon.reload()
    daemon.settle()


def first_trained(batches):
    """Return, for each shard, the first position that is trained on."""
    return dict(sorted(window_starts(batches), reverse=True))


def tokens(daemon, **more):
    return daemon.client.tokens(10, 1, **more)


@pytest.mark.parametrize("change", [{"docs_per_source": 1}, {"exclude": "0.bin"}])
def test_a_streams_holdout_never_shrinks(daemon, change, run):
    by_socket = Client(daemon.root, shortcut=False).tokens(10, 1, epochs=2)
    running, skipping = tokens(daemon, epochs=3), tokens(daemon, epochs=2)
    for stream in (by_socket, running, skipping):
        next(stream)
    while running.epoch == 0:
        next(running)
    (resumed := tokens(daemon, epochs=3, run=f"{run}-later")).load_state_dict(running.state_dict())
    skipping.skip_to_epoch(1)
    reconfigure(daemon, **change)
    for stream in (by_socket, running, skipping, resumed):
        assert first_trained(stream) == {0: 200, 1: 200}
    assert first_trained(tokens(daemon))[0] < 200


def test_a_later_stream_holds_out_the_version_that_its_run_has_pinned(daemon, run):
    next(daemon.client.validation(10, run=run))
    root = daemon.root
    (root / "tokenized/0.bin").rename(root / "tokenized/renamed.bin")
    root.numbered_shard("1.bin", 1, 1500)
    root.numbered_shard("2.bin", 2, 900)
    daemon.kill()
    (root / ".shardfeed/catalog.sqlite").write_bytes(b"junk" * 2000)
    root.configure(val={"docs_per_source": 1})
    daemon.start()
    assert first_trained(tokens(daemon, run=run)) == {0: 200, 1: 200, 2: 50}
    assert first_trained(tokens(daemon, run=f"{run}-other")) == {0: 50, 1: 50, 2: 50}


def test_a_val_bin_that_stays_in_service_stays_held_out(daemon):
    reconfigure(daemon, sources=[])
    assert "stays as it was" in daemon.problems()
    assert first_trained(tokens(daemon)) == {0: 200, 1: 200}
    reconfigure(daemon, sources="1.bin")
    assert first_trained(tokens(daemon)) == {0: 0, 1: 200}


@pytest.mark.parametrize("epochs", [1, 2])
def test_a_raise_in_the_last_round_warns_once(daemon, caplog, epochs, run):
    stream = tokens(daemon, epochs=epochs, run=run)
    next(stream)
    daemon.root.numbered_shard("1.bin", 1, 1500)
    reconfigure(daemon, docs_per_source=6)
    until(lambda: daemon.corpus()["tokens"] == 2400)
    list(stream)
    assert caplog.text.count("may train on") == 1


def test_a_replay_warns_of_what_val_has_become(daemon, caplog, run):
    list(tokens(daemon, run=run))
    reconfigure(daemon, docs_per_source=6)
    next(tokens(daemon, run=run))
    assert "may train on" in caplog.text


@pytest.mark.parametrize("duplicate", [shutil.copy, os.link, os.symlink])
def test_a_copy_or_a_link_is_held_out_like_its_original(daemon, duplicate):
    reconfigure(daemon, exclude="twin*", reserved="1.bin")
    for number in range(2):
        duplicate(daemon.root / f"tokenized/{number}.bin", daemon.root / f"tokenized/twin{number}")
    until(lambda: daemon.corpus()["shards"] == 4)
    assert first_trained(tokens(daemon)) == {0: 200}
    assert [source["name"] for source in daemon.root.manifest["sources"]] == ["0.bin", "1.bin"]


def test_a_shard_that_is_reserved_leaves_a_running_stream_for_good(daemon):
    stream = tokens(daemon, epochs=2, refresh_windows=10)
    list(islice(stream, 10))
    reconfigure(daemon, reserved="1.bin")
    batches = [next(stream)]
    reconfigure(daemon, reserved=[])
    assert first_trained([*batches, *stream]) == {0: 200}


def test_warnings_lead_to_val_reserved(root):
    root.configure(val={"docs_per_source": 3})
    for seed, name in enumerate(["web_val_000.bin", "Test/a.bin", "interval.bin", "contest.bin"]):
        root.shard(name, documents(seed))
    root.shard("short.bin", documents(9, 2))
    said = shardfeed("build", root).stderr
    assert mentions(said, "warning", "Test/a.bin, web_val_000.bin", "val.reserved")
    assert mentions(said, "warning", "in short.bin:", "held out whole", "val.reserved")
    assert len(said.splitlines()) == 2
    root.configure(val={"reserved": "typo*"})
    assert mentions(shardfeed("build", root).stderr, "warning", "val.reserved", "matches typo*")
    root.configure(val={"reserved": ["*_val_*", "Test/*", "short.bin"]})
    assert shardfeed("build", root).stderr == ""

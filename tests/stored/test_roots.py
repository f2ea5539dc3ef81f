"""Today's daemon, started on a root that a release left, gives what that release gave."""

import time
from types import SimpleNamespace

import pytest

from shardfeed import Client
from tests.stored.archives import releases_with, unpack
from tests.stored.results import batches, fetched, in_service, open_stream, outputs
from tests.support.batches import digests
from tests.support.daemon import serving, shardfeed, until
from tests.support.metrics import metrics, with_metrics
from tests.support.root import Root, documents

pytestmark = pytest.mark.slow


def assert_as_recorded(daemon, expected):
    assert in_service(daemon) == expected["in_service"]
    # The first release wrote no encoder file, so there may be more outputs than it had.
    assert expected["outputs"].items() <= outputs(daemon.root).items()
    assert not list(daemon.root.path.glob("*.bak"))
    for shortcut in (True, False):
        with Client(daemon.root, shortcut=shortcut) as client:
            assert_same_batches(client, expected["streams"], expected["batches"])


def assert_same_batches(client, streams, recorded):
    """Under `exhausted="stop"`, 4330472 began each later epoch with windows that it had served.

    So such a stream is held only to the rest of the epoch in which it was saved.
    """
    stopping = [name for name, stream in streams.items() if stream.get("exhausted") == "stop"]
    others = [name for name in streams if name not in stopping]
    given = batches(client, {name: streams[name] for name in others})
    assert given == {name: recorded[name] for name in others}
    for name in stopping:
        read = list(open_stream(client, **streams[name]))
        rest = digests(batch for batch in read if batch.info.epoch == read[0].info.epoch)
        assert rest == recorded[name][: len(rest)]
        assert [read[0].info.epoch, read[-1].info.epoch] == [0, 1]


def archives_of(*names):
    return [(release, name) for name in names for release in releases_with(name)]


@pytest.mark.parametrize(
    ("release", "name"),
    archives_of(
        "mixed_runs", "renamed_shard", "lowered_holdout", "unmounted_shards", "other_settings"
    ),
)
def test_an_upgraded_root_gives_what_it_gave(tmp_path, serve, release, name):
    root, expected = unpack(release, name, tmp_path)
    assert_as_recorded(serve(root), expected)


@pytest.mark.parametrize("release", releases_with("plain_runs"))
def test_a_copied_root_is_built_again_under_the_same_names(tmp_path, serve, release):
    root, expected = unpack(release, "plain_runs", tmp_path, in_place=False)
    assert_as_recorded(serve(root), expected)


@pytest.mark.parametrize("release", releases_with("bad_inputs"))
def test_the_last_good_builds_outlive_bad_inputs_and_an_upgrade(tmp_path, serve, release):
    root, expected = unpack(release, "bad_inputs", tmp_path)
    daemon = serve(root)
    assert_as_recorded(daemon, expected)

    # The rejected shard's head is still known by itself, and not only as a part of val.bin.
    before = root.val
    root.shard("late.bin", documents(20, 20))
    until(lambda: root.val != before, what="a val.bin with the late shard")
    daemon.settle()
    assert in_service(daemon)["sources"] == expected["in_service"]["sources"] | {"late.bin": 3}


@pytest.fixture(scope="module", params=releases_with("plain_runs"))
def upgraded(request, tmp_path_factory):
    """A daemon on a root where a release has served two versions of everything."""
    root, expected = unpack(request.param, "plain_runs", tmp_path_factory.mktemp("upgraded"))
    configuration = (root / "shardfeed.toml").read_bytes()
    address_line = (with_metrics(Root(root)) / "shardfeed.toml").read_bytes()
    root.land("shardfeed.toml", configuration + address_line)
    unpacked = time.time()
    with serving(root) as daemon:
        yield SimpleNamespace(daemon=daemon, root=root, expected=expected, unpacked=unpacked)


def test_runs_follow_their_pins_and_other_streams_take_the_new_data(upgraded):
    assert_as_recorded(upgraded.daemon, upgraded.expected)


def test_earlier_versions_can_be_fetched(upgraded):
    for name, (version, digest) in upgraded.expected["earlier"].items():
        assert digest != upgraded.expected["outputs"][name]
        assert fetched(upgraded.daemon.client, name, version) == [version, digest]


def test_a_sound_root_has_no_error_and_its_outputs_are_not_written_again(upgraded):
    status = upgraded.daemon.status()
    assert (status["healthy"], status["jobs"]["encoder"]["state"]) == (True, "ready")
    for name in upgraded.expected["outputs"]:
        assert (upgraded.root / name).stat().st_ctime < upgraded.unpacked
    assert "matches val.json" in shardfeed("inspect", upgraded.root / "val.bin").stdout


def test_sets_keep_their_age(upgraded):
    def were_built_before_the_upgrade():
        age = "gauge", "shardfeed_output_age_seconds", ("kind", "calibration")
        found = metrics(upgraded.root)
        youngest = min(found.get((*age, ("name", name)), 0) for name in ("v6", "v7"))
        return time.time() - youngest < upgraded.unpacked

    until(were_built_before_the_upgrade)

"""Today's daemon on the root in which a release served two versions of every input."""

import time
from types import SimpleNamespace

import pytest
import tokenizers

from tests.stored.archives import releases_with, unpack
from tests.stored.checks import assert_as_recorded
from tests.stored.results import ENCODER, RECORDED_TOKENIZERS, fetched
from tests.support.daemon import serving, shardfeed, until
from tests.support.metrics import metrics, with_metrics
from tests.support.root import Root

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("release", releases_with("plain_runs"))
def test_a_copied_root_is_built_again_under_the_same_names(tmp_path, serve, release):
    root, expected = unpack(release, "plain_runs", tmp_path, in_place=False)
    # The test below reads every state on every rank. Here one rank shows that the data is the same.
    streams = {name: one for name, one in expected["streams"].items() if one["world_size"] == 1}
    assert_as_recorded(serve(root), expected, streams)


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
    # The encoder file names the version of tokenizers, so another version rightly writes it again.
    may_change = set() if tokenizers.__version__ == RECORDED_TOKENIZERS else {ENCODER}
    for name in upgraded.expected["outputs"].keys() - may_change:
        assert (upgraded.root / name).stat().st_ctime < upgraded.unpacked
    assert "matches val.json" in shardfeed("inspect", upgraded.root / "val.bin").stdout


def test_sets_keep_their_age(upgraded):
    def were_built_before_the_upgrade():
        age = "gauge", "shardfeed_output_age_seconds", ("kind", "calibration")
        found = metrics(upgraded.root)
        youngest = min(found.get((*age, ("name", name)), 0) for name in ("v6", "v7"))
        return time.time() - youngest < upgraded.unpacked

    until(were_built_before_the_upgrade)

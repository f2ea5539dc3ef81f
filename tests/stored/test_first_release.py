"""The first release stored less than later ones, and checked less."""

import pytest

from tests.stored.archives import FIRST_RELEASE, unpack
from tests.stored.checks import assert_as_recorded, assert_same_batches
from tests.stored.results import open_stream
from tests.support.batches import digests, window_starts
from tests.support.daemon import serving

pytestmark = pytest.mark.slow


def test_an_upgrade_checks_each_input_once_and_keeps_the_heads_of_shards(tmp_path):
    root, _ = unpack(FIRST_RELEASE, "unchecked_inputs", tmp_path)
    good, builds = root.val, []
    for _ in range(2):
        with serving(root) as daemon:
            assert "50256" in daemon.problems()
            assert "wide.bin: its tokens look like int64" in daemon.problems()
            assert daemon.corpus()["shards"] == 1
            assert daemon.snapshot(), "the set of bfloat16 was not tried again"
            builds.append({name: job["builds"] for name, job in daemon.status()["jobs"].items()})
        assert root.val == good
    assert builds[1]["val"] < builds[0]["val"]
    assert builds[1]["calibration"] == 0 < builds[0]["calibration"]


def test_a_round_that_reads_an_index_cache_is_not_stopped(tmp_path, serve):
    root, expected = unpack(FIRST_RELEASE, "index_cache", tmp_path)
    daemon = serve(root)
    assert daemon.corpus()["shards"] == 1
    assert_same_batches(root, expected["streams"], expected["batches"])


def test_a_validation_pin_with_no_corpus_is_held_out_or_warned_of(tmp_path, serve, caplog):
    client = serve(unpack(FIRST_RELEASE, "bare_validation_pins", tmp_path)[0]).client

    def first_trained(run):
        return min(position for _, position in window_starts(client.tokens(10, 1, run=run)))

    assert (first_trained("job"), first_trained("other")) == (200, 50)
    next(client.tokens(10, 1, run="grouped"))
    assert "kept no record of the shards behind a." in caplog.text


@pytest.fixture(scope="module")
def upgraded(tmp_path_factory):
    root, expected = unpack(FIRST_RELEASE, "other_settings", tmp_path_factory.mktemp("upgraded"))
    with serving(root) as daemon:
        yield daemon, expected


def test_the_root_with_other_settings_gives_what_it_gave(upgraded):
    assert_as_recorded(*upgraded)


@pytest.mark.parametrize(
    ("kind", "change", "unit"),
    [
        ("tokens", {"mix": {"*": 1}}, "tokens"),
        ("calibration", {"sets": {"v7": 30, "v6": 30}}, "samples"),
    ],
)
def test_a_state_of_format_1_takes_a_mix(upgraded, kind, change, unit):
    daemon, expected = upgraded
    client = daemon.client
    stream = {**expected["streams"][kind], "epochs": 1}
    assert stream["state"]["format"] == 1
    plain = open_stream(client, **stream)
    mixed = open_stream(client, **{**stream, **change, "allow": ["mix"]})
    assert all(source[unit] > 0 for source in mixed.progress().values())
    assert mixed.progress() == plain.progress()
    plain_rows, mixed_rows = (
        [row for batch in one for row in one.origins(batch)] for one in (plain, mixed)
    )
    assert len(set(mixed_rows)) == len(plain_rows)
    assert len(set(plain_rows) - set(mixed_rows)) < 3  # the epoch's last partial step


@pytest.mark.filterwarnings("ignore:torch.distributed is (disabled|unavailable)")
def test_torch_loads_a_checkpoint_with_a_state_of_format_1(upgraded, tmp_path):
    checkpoint = pytest.importorskip("torch.distributed.checkpoint")
    daemon, expected = upgraded
    client = daemon.client
    stream = expected["streams"]["calibration"]
    checkpoint.save({"data": stream["state"]}, checkpoint_id=tmp_path, no_dist=True)
    resumed = open_stream(client, **{**stream, "state": None})
    checkpoint.load({"data": resumed}, checkpoint_id=tmp_path, no_dist=True)
    assert digests(resumed) == expected["batches"]["calibration"]

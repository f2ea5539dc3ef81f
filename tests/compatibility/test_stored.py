"""A state folder, pins and stream states that the release wrote open whole after an upgrade."""

import subprocess
import time
from types import SimpleNamespace

import pytest

from tests.compatibility.comparing import lost_in_upgrade
from tests.compatibility.roots import ALONE, OUTPUTS, RANKS, fill, metrics, new_root, outputs
from tests.compatibility.running import batches, command, remainders, resumptions, serving, train
from tests.support import tokenizers
from tests.support.building import mentions
from tests.support.daemon import until
from tests.support.root import documents

pytestmark = pytest.mark.slow

CLIENTS = pytest.mark.parametrize("client", ["old", "new"], ids="{} client".format)
WAYS = pytest.mark.parametrize("shortcut", [True, False], ids=["shortcut", "socket"])


def versions(daemon):
    status = daemon.status()
    return {
        **{one["name"]: one["snapshot"] for one in status["sets"]},
        "corpus": status["corpus"]["snapshot"],
        "val.bin": status["jobs"]["val"]["version"],
        "val.json": status["jobs"]["val"]["version"],
        "tokenizer.bpe.bin": status["jobs"]["bpe"]["version"],
    }


def land_second_versions(daemon):
    first, root = versions(daemon), daemon.root
    root.calibration("v6", seed=16, samples=45)
    root.calibration("v7", seed=17, samples=35)
    root.shard("late.bin", documents(20, 14))
    tokenizers.save(root, tokenizers.byte_level("quite another text"))
    until(lambda: not first.items() & versions(daemon).items(), what="second versions")
    daemon.settle()


@pytest.fixture(scope="module")
def upgraded(sides, tmp_path_factory):
    """A new daemon on a root where the release served two versions of everything."""
    old, root = sides["old"], fill(new_root(tmp_path_factory.mktemp("stored")))
    with serving(old, root) as daemon:
        first = SimpleNamespace(
            versions=versions(daemon), outputs=outputs(root), read=train(old, root, RANKS | ALONE)
        )
        land_second_versions(daemon)
        second = SimpleNamespace(
            status=daemon.status(),
            outputs=outputs(root),
            read=train(old, root, ALONE),
            resumed=train(old, root, resumptions(ALONE, first.read)),
        )
    stopped = time.time()
    with serving(sides["new"], root) as daemon:
        yield SimpleNamespace(daemon=daemon, root=root, first=first, second=second, stopped=stopped)


def test_the_newest_versions_stay_in_service(sides, upgraded):
    assert lost_in_upgrade(upgraded.second.status, upgraded.daemon.status()) == []
    assert outputs(upgraded.root) == upgraded.second.outputs
    assert batches(train(sides["new"], upgraded.root, ALONE)) == batches(upgraded.second.read)
    assert not list(upgraded.root.path.glob("*.bak"))


def test_an_unchanged_set_is_not_built_again(upgraded):
    assert upgraded.daemon.status()["jobs"]["calibration"]["builds"] == 0


def test_the_tokenizer_is_loaded_once_for_the_encoder_file_and_the_table_is_not_touched(upgraded):
    """The release stored only the table, which the encoder file cannot be made from."""
    jobs = upgraded.daemon.status()["jobs"]
    assert (jobs["bpe"]["builds"], jobs["encoder"]["state"]) == (1, "ready")
    assert (upgraded.root / "tokenizer.bpe.bin").stat().st_ctime < upgraded.stopped


def test_an_old_client_follows_and_fetches_the_encoder_file(sides, upgraded, tmp_path):
    program = (
        "import sys, shardfeed; client = shardfeed.Client(sys.argv[1]);"
        "event = next(event for event in client.events() if event.type == 'encoder');"
        "client.fetch(event.name, sys.argv[2], event.version)"
    )
    arguments = [sides["old"].python, "-P", "-c", program, upgraded.root, tmp_path]
    subprocess.run(arguments, check=True, timeout=60)
    name = "tokenizer.enc.bin"
    assert (tmp_path / name).read_bytes() == (upgraded.root / name).read_bytes()
    assert mentions(command(sides["old"], "status", upgraded.root).stdout, "encoder", "ready")


def test_sets_keep_their_age(upgraded):
    def date_from_before():
        found = metrics(upgraded.root)
        age = "gauge", "shardfeed_output_age_seconds", ("kind", "calibration")
        ages = [found.get((*age, ("name", name)), 0) for name in ("v6", "v7")]
        return time.time() - min(ages) < upgraded.stopped

    # An age is as of the metrics' last refresh, so it may take a fresh one to show.
    assert until(date_from_before, what="ages that reach back before the upgrade")


@CLIENTS
def test_earlier_snapshots_can_be_read_by_name(sides, upgraded, client):
    names = upgraded.first.versions
    streams = {
        "calibration": {**ALONE["calibration"], "snapshot": names["v6"]},
        "tokens": {**ALONE["tokens"], "snapshot": names["corpus"]},
        "validation": {**ALONE["validation"], "version": names["val.bin"]},
    }
    expected = {name: upgraded.first.read[name]["batches"] for name in streams}
    assert batches(train(sides[client], upgraded.root, streams)) == expected


@pytest.mark.parametrize("name", OUTPUTS)
def test_earlier_versions_can_be_fetched(upgraded, tmp_path, name):
    upgraded.daemon.client.fetch(name, tmp_path, upgraded.first.versions[name])
    assert (tmp_path / name).read_bytes() == upgraded.first.outputs[name]


@WAYS
@CLIENTS
def test_a_run_follows_its_pins_from_every_state(sides, upgraded, client, shortcut):
    streams = RANKS | resumptions(RANKS, upgraded.first.read)
    expected = {name: upgraded.first.read[name]["batches"] for name in RANKS}
    read = train(sides[client], upgraded.root, streams, shortcut=shortcut)
    assert batches(read) == expected | remainders(RANKS, upgraded.first.read)


@WAYS
@CLIENTS
def test_with_no_run_a_state_ends_its_segment_and_takes_new_data(sides, upgraded, client, shortcut):
    expected = batches(upgraded.second.resumed)
    assert len({snapshot for _, _, snapshot, *_ in expected["tokens, after 1"]}) == 2
    streams = resumptions(ALONE, upgraded.first.read)
    assert batches(train(sides[client], upgraded.root, streams, shortcut=shortcut)) == expected

"""The release refuses what is stored in format 2, and checkpoints load across both formats."""

import json
import subprocess

import pytest

from tests.compatibility.roots import ALONE, RANKS, fill, new_root, outputs
from tests.compatibility.running import batches, command, serving, train
from tests.support.batches import digests
from tests.support.building import mentions
from tests.support.daemon import until
from tests.support.released import CURRENT
from tests.support.root import documents

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:torch.distributed is (disabled|unavailable)"),
]

LOAD_STATE = """
import json, sys, shardfeed
stream = json.load(sys.stdin)
state, kind = stream.pop("state"), stream.pop("kind")
try:
    getattr(shardfeed.Client(sys.argv[1]), kind)(**stream).load_state_dict(state)
except shardfeed.StateError as error:
    print(error)
"""


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    root = fill(new_root(tmp_path_factory.mktemp("format_2")), tokenizer=False)
    with serving(CURRENT, root) as daemon:
        yield daemon


def open_stream(daemon, kind, **arguments):
    return getattr(daemon.client, kind)(**arguments)


def assert_each_resumes(daemon, stream, states, folder):
    """`states` are those before each batch, and the last. A new stream's keys decide what loads."""
    checkpoint = pytest.importorskip("torch.distributed.checkpoint")
    expected = digests(open_stream(daemon, **stream))
    assert len(states) == len(expected) + 1 > 3
    for taken, state in enumerate(states):
        checkpoint.save({"data": state}, checkpoint_id=folder / str(taken), no_dist=True)
        resumed = open_stream(daemon, **stream)
        checkpoint.load({"data": resumed}, checkpoint_id=folder / str(taken), no_dist=True)
        assert digests(resumed) == expected[taken:]


@pytest.mark.parametrize("run", [None, "job"])
@pytest.mark.parametrize("kind", ALONE)
def test_torch_loads_a_state_from_every_position(daemon, tmp_path, kind, run):
    stream = {**ALONE[kind], "run": run}
    reading = open_stream(daemon, **stream)
    states = [reading.state_dict(), *(reading.state_dict() for _ in reading)]
    assert_each_resumes(daemon, stream, states, tmp_path)


def test_torch_loads_the_released_calibration_states(sides, daemon, tmp_path):
    stream = {**ALONE["calibration"], "sets": ["v7", "v6"]}
    states = train(sides["old"], daemon.root, {"one": stream})["one"]["states"]
    assert {state["format"] for state in states} == {1}
    assert_each_resumes(daemon, stream, states, tmp_path)


@pytest.mark.parametrize("kind", ALONE)
def test_the_released_client_refuses_a_new_state(sides, daemon, kind):
    with open_stream(daemon, **ALONE[kind]) as stream:
        next(stream)
        request = json.dumps({**ALONE[kind], "state": stream.state_dict()})
    line = [sides["old"].python, "-P", "-c", LOAD_STATE, daemon.root]
    said = subprocess.check_output(line, input=request, text=True, timeout=60)
    assert mentions(said, "format 2", "Upgrade shardfeed")


def test_going_back_to_the_release_keeps_pins_and_snapshots(sides, root):
    old, state_dir, names = sides["old"], root / ".shardfeed", ["val.bin", "val.json"]
    with serving(CURRENT, fill(root, tokenizer=False)) as daemon:
        pinned, first = batches(train(CURRENT, root, RANKS)), daemon.snapshot()
        root.calibration("v6", seed=16, samples=45)
        root.shard("late.bin", documents(20, 14))
        until(lambda: daemon.snapshot() != first and daemon.corpus()["shards"] == 6)
        daemon.settle()
        newest, written = batches(train(CURRENT, root, ALONE)), outputs(root, names)

    catalog = (state_dir / "catalog.sqlite").read_bytes()
    for name in ("serve", "build"):
        refused = command(old, name, root)
        assert refused.returncode == 1
        assert mentions(refused.stderr, "format 2", "Upgrade shardfeed")
    assert (state_dir / "catalog.sqlite").read_bytes() == catalog

    for path in (*state_dir.glob("catalog.sqlite*"), state_dir / "format"):
        path.unlink()
    with serving(old, root):
        assert batches(train(old, root, RANKS | ALONE)) == pinned | newest
    assert outputs(root, names) == written
    assert not list(root.path.glob("*.bak"))

"""A setting, a job or a kind of stream can be added without changing the streams that exist."""

import json
import re
from itertools import islice

import numpy as np
import pytest

from shardfeed import Client, StateError, VersionMismatchError
from shardfeed.daemon.store.pins import Pins
from shardfeed.protocol.streams.kinds import KINDS
from tests.support.additions import LATER_KINDS, LetterSettings, ShiftedSettings
from tests.support.batches import digests
from tests.support.daemon import serving, shardfeed, until
from tests.support.metrics import metrics, with_metrics
from tests.support.root import Root, documents
from tests.support.startup import with_code
from tests.support.wire import Wire

pytestmark = pytest.mark.slow

TOKENS = {"seq_len": 16, "batch_size": 3, "seed": 0, "refresh_windows": 24}
WAYS = pytest.mark.parametrize("shortcut", [True, False], ids=["shortcut", "socket"])


def filled_root(folders):
    root = with_metrics(Root(folders.mktemp("additions")))
    root.configure(watch={"settle_seconds": 0, "rescan_seconds": 0.5}, val={"docs_per_source": 3})
    for seed in range(5):
        root.shard(f"{seed}.bin", documents(seed, 14))
    return root


@pytest.fixture(scope="module")
def with_additions(tmp_path_factory):
    code = "from tests.support.additions import install\ninstall()"
    return with_code(tmp_path_factory.mktemp("additions") / "hook", code)


@pytest.fixture(scope="module")
def later(tmp_path_factory, with_additions):
    with serving(filled_root(tmp_path_factory), env=with_additions) as daemon:
        yield daemon


@pytest.fixture(scope="module")
def present(tmp_path_factory):
    """A daemon without the additions."""
    with serving(filled_root(tmp_path_factory)) as daemon:
        yield daemon


@pytest.fixture
def upgrade_client(monkeypatch):
    def upgrade():
        for name, kind in LATER_KINDS.items():
            monkeypatch.setitem(KINDS, name, kind)

    return upgrade


def open_stream(daemon, settings, shortcut=True, run=None, snapshot=None):
    """What a method of `Client` does for its kind."""
    return Client(daemon.root, shortcut=shortcut)._stream(settings, 1, None, None, run, snapshot, 4)


def trace(stream):
    """The first state, then each batch with the state after it."""
    return [stream.state_dict(), *((digests([batch]), stream.state_dict()) for batch in stream)]


def pin_files(daemon):
    return {path.name: path.read_bytes() for path in (daemon.root / ".shardfeed/pins").glob("*")}


def wire_to(daemon):
    return Wire(f"ipc://{daemon.root}/.shardfeed/daemon.sock")


def keys_of(state):
    return {
        key: keys_of(value) if isinstance(value, dict) else None for key, value in state.items()
    }


@WAYS
def test_an_unused_setting_changes_no_batch_state_or_pin(later, present, upgrade_client, shortcut):
    run = f"unused {shortcut} {present.process.pid}"
    known = pin_files(present).keys() | pin_files(later).keys()
    expected = trace(Client(present.root, shortcut=shortcut).tokens(**TOKENS, run=run))
    upgrade_client()
    for daemon in (later, present):
        assert trace(open_stream(daemon, ShiftedSettings(**TOKENS), shortcut, run)) == expected
    made = pin_files(later).keys() - known
    assert pin_files(present).keys() - known == made
    journals = [name for name in made if "." not in name]
    assert len(journals) == 2, "one is the stream's, and one has the run's validation version"
    for name in journals:
        # Less the line with the journal's identity, which is random.
        pins = [re.findall(rb"(?m)^\d+ \d+ \w+", pin_files(one)[name]) for one in (later, present)]
        assert pins[0] == pins[1] != []


@WAYS
def test_a_used_setting_decides_the_batches_and_has_its_own_pins(later, upgrade_client, shortcut):
    run = f"used {shortcut}"
    plain = np.stack([batch["tokens"] for batch in later.client.tokens(**TOKENS)])
    upgrade_client()
    shifted = list(open_stream(later, ShiftedSettings(**TOKENS, shift=5), shortcut, run))
    np.testing.assert_array_equal(np.stack([batch["tokens"] for batch in shifted]), plain + 5)
    pins, key = Pins(later.root / ".shardfeed"), {"kind": "tokens", **TOKENS}
    assert pins.of(run, key | {"shift": 5}).get((0, 0)) == shifted[0].info.snapshot
    assert pins.of(run, key).get((0, 0)) is None


def test_a_used_setting_is_in_the_state_under_the_same_keys(later, upgrade_client):
    plain = later.client.tokens(**TOKENS).state_dict()
    upgrade_client()
    settings = ShiftedSettings(**TOKENS, shift=5)
    first, *steps = trace(open_stream(later, settings))
    for state in (first, *(state for _, state in steps)):
        assert keys_of(state) == keys_of(plain)
        assert json.loads(state["cursor"]["ledger"])["settings"] == {"shift": 5}

    _, state = steps[2]
    resumed = open_stream(later, settings)
    resumed.load_state_dict(state)
    assert trace(resumed) == [state, *steps[3:]]
    with pytest.raises(StateError, match="shift is 5 in the state and 0 here"):
        open_stream(later, ShiftedSettings(**TOKENS)).load_state_dict(state)
    with pytest.raises(StateError, match="shift is 0 in the state and 5 here"):
        open_stream(later, settings).load_state_dict(plain)
    with pytest.raises(StateError, match=r"setting shift.*newer shardfeed"):
        later.client.tokens(**TOKENS).load_state_dict(state)


@WAYS
@pytest.mark.parametrize("resolves", [True, False], ids=["newest", "by name"])
def test_a_daemon_that_lacks_a_setting_gives_no_batch(present, upgrade_client, shortcut, resolves):
    upgrade_client()
    snapshot = None if resolves else present.corpus()["snapshot"]
    with pytest.raises(VersionMismatchError, match="setting shift"):
        next(open_stream(present, ShiftedSettings(**TOKENS, shift=5), shortcut, snapshot=snapshot))


def test_the_daemon_itself_refuses_an_unknown_setting_and_pins_nothing(present):
    settings, before = {"kind": "tokens", **TOKENS, "shift": 5}, pin_files(present)
    with wire_to(present) as wire:
        resolved = wire.ask("resolve", settings=settings, run="refused", epoch=0, round=0)
        wire.subscribe(present.corpus()["snapshot"], 1, settings)
        for reply in (resolved, wire.receive()[0]):
            assert (reply["type"], reply["code"]) == ("error", "version")
            assert "setting shift" in reply["message"]
    assert pin_files(present) == before


def test_a_new_job_and_a_new_kind_of_stream_each_take_one_line(later, upgrade_client, tmp_path):
    upgrade_client()
    root, settings = later.root, LetterSettings(4)

    def land(text):
        root.land("notes.txt", text)
        until(lambda: (root / "loud.txt").exists())
        until(lambda: (root / "loud.txt").read_bytes() == text.upper())
        return later.status()["jobs"]["notes"]["version"]

    def letters(stream):
        return [bytes(batch["letters"].tolist()) for batch in stream]

    first = land(b"first notes")
    with open_stream(later, settings, run="pinned") as stream:
        assert letters(islice(stream, 1)) == [b"FIRS"]
        state = stream.state_dict()
    second = land(b"second")
    for shortcut in (True, False):
        assert letters(open_stream(later, settings, shortcut)) == [b"SECO", b"ND"]
        assert letters(open_stream(later, settings, shortcut, "pinned")) == [
            b"FIRS",
            b"T NO",
            b"TES",
        ]
        resumed = open_stream(later, settings, shortcut)
        resumed.load_state_dict(state)
        assert letters(resumed) == [b"T NO", b"TES"]

    later.client.fetch("loud.txt", tmp_path, first)
    assert (tmp_path / "loud.txt").read_bytes() == b"FIRST NOTES"
    assert next(event for event in later.client.events() if event.type == "notes").version == second
    until(lambda: any(("name", "loud.txt") in sample for sample in metrics(root)))
    assert "notes" in shardfeed("status", root).stdout
    (root / "loud.txt").unlink()
    until(lambda: (root / "loud.txt").exists())


def test_build_runs_a_new_job(root, with_additions):
    root.land("notes.txt", b"quiet")
    assert "loud.txt is at version" in shardfeed("build", root, env=with_additions).stdout
    assert (root / "loud.txt").read_bytes() == b"QUIET"
    root.configure(val={"path": "loud.txt"})
    clash = shardfeed("build", root, env=with_additions)
    assert (clash.returncode, "a file name of its own" in clash.stderr) == (2, True)

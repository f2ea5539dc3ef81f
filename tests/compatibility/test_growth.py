"""A later release can add to this one, and no peer then gives other batches without a word."""

import json
import re
from itertools import islice

import numpy as np
import pytest

from shardfeed import Client, StateError, VersionMismatchError
from shardfeed.daemon.store.pins import Pins
from shardfeed.protocol.streams.kinds import KINDS
from tests.compatibility.additions import LATER_KINDS, LetterSettings, ShiftedSettings
from tests.compatibility.roots import fill, metrics, new_root
from tests.compatibility.running import batches, command, serving, train
from tests.support.batches import digests
from tests.support.daemon import until
from tests.support.released import CURRENT
from tests.support.startup import with_code
from tests.support.wire import Wire

pytestmark = pytest.mark.slow

TOKENS = {"seq_len": 16, "batch_size": 3, "seed": 0, "refresh_windows": 24}
WAYS = pytest.mark.parametrize("shortcut", [True, False], ids=["shortcut", "socket"])


def filled_root(folders):
    return fill(new_root(folders.mktemp("growth")), tokenizer=False)


@pytest.fixture(scope="module")
def with_additions(tmp_path_factory):
    code = "from tests.compatibility.additions import install\ninstall()"
    return with_code(tmp_path_factory.mktemp("additions") / "hook", code)


@pytest.fixture(scope="module")
def later(tmp_path_factory, with_additions):
    with serving(CURRENT, filled_root(tmp_path_factory), env=with_additions) as daemon:
        yield daemon


@pytest.fixture(scope="module")
def present(tmp_path_factory):
    with serving(CURRENT, filled_root(tmp_path_factory)) as daemon:
        yield daemon


@pytest.fixture(scope="module")
def released(sides, tmp_path_factory):
    with serving(sides["old"], filled_root(tmp_path_factory)) as daemon:
        yield daemon


@pytest.fixture(params=["present", "released"])
def earlier(request):
    """A daemon without the additions."""
    return request.getfixturevalue(request.param)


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


def took_shortcut(stream):
    return stream._feed.reader is not None


@WAYS
def test_an_unused_setting_changes_no_batch_state_or_pin(later, earlier, upgrade_client, shortcut):
    run = f"unused {shortcut} {earlier.process.pid}"
    known = pin_files(earlier).keys() | pin_files(later).keys()
    expected = trace(Client(earlier.root, shortcut=shortcut).tokens(**TOKENS, run=run))
    upgrade_client()
    for daemon in (later, earlier):
        assert trace(open_stream(daemon, ShiftedSettings(**TOKENS), shortcut, run)) == expected
    (journal,) = pin_files(later).keys() - known
    assert pin_files(earlier).keys() - known == {journal}
    # Less the line with the journal's identity, which is random.
    pins = [re.findall(rb"(?m)^\d+ \d+ \w+", pin_files(one)[journal]) for one in (later, earlier)]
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


def test_opened_says_which_settings_were_applied(later):
    settings = {"kind": "tokens", **TOKENS}
    for shift, applied in ((0, {*settings}), (5, {*settings, "shift"})):
        with wire_to(later) as wire:
            snapshot = later.corpus()["snapshot"]
            wire.subscribe(snapshot, 0, settings | {"shift": shift}, unknown_field=1)
            assert set(wire.receive()[0]["applied"]) == applied


def test_a_used_setting_is_in_the_state_under_the_released_keys(sides, later, upgrade_client):
    stream = {"kind": "tokens", **TOKENS}
    format_1 = train(sides["old"], later.root, {"one": stream})["one"]["states"][0]
    upgrade_client()
    settings = ShiftedSettings(**TOKENS, shift=5)
    first, *steps = trace(open_stream(later, settings))
    for state in (first, *(state for _, state in steps)):
        assert (state["format"], keys_of(state)) == (2, keys_of(format_1))
        assert json.loads(state["cursor"]["ledger"])["settings"] == {"shift": 5}

    _, state = steps[2]
    resumed = open_stream(later, settings)
    resumed.load_state_dict(state)
    assert trace(resumed) == [state, *steps[3:]]
    with pytest.raises(StateError, match="shift is 5 in the state and 0 here"):
        open_stream(later, ShiftedSettings(**TOKENS)).load_state_dict(state)
    with pytest.raises(StateError, match="shift is 0 in the state and 5 here"):
        open_stream(later, settings).load_state_dict(format_1)
    with pytest.raises(StateError, match=r"setting shift.*newer shardfeed"):
        later.client.tokens(**TOKENS).load_state_dict(state)


@WAYS
@pytest.mark.parametrize("resolves", [True, False], ids=["newest", "by name"])
def test_a_daemon_that_lacks_a_setting_gives_no_batch(earlier, upgrade_client, shortcut, resolves):
    upgrade_client()
    snapshot = None if resolves else earlier.corpus()["snapshot"]
    with pytest.raises(VersionMismatchError, match="setting shift"):
        next(open_stream(earlier, ShiftedSettings(**TOKENS, shift=5), shortcut, snapshot=snapshot))


def test_the_daemon_itself_refuses_an_unknown_setting_and_pins_nothing(present):
    settings, before = {"kind": "tokens", **TOKENS, "shift": 5}, pin_files(present)
    with wire_to(present) as wire:
        resolved = wire.ask("resolve", settings=settings, run="refused", epoch=0, round=0)
        wire.subscribe(present.corpus()["snapshot"], 1, settings)
        for reply in (resolved, wire.receive()[0]):
            assert (reply["type"], reply["code"]) == ("error", "version")
            assert "setting shift" in reply["message"]
    assert pin_files(present) == before


def test_only_a_client_that_knows_a_feature_gets_the_shortcut(later, present, upgrade_client):
    def read(daemon):
        stream = daemon.client.calibration("v6", 300)
        first = next(stream)
        return took_shortcut(stream), [batch["idx"].tolist() for batch in (first, *stream)]

    by_shortcut, plain = read(present)
    flipped = [rows[::-1] for rows in plain]
    assert by_shortcut
    assert read(later) == (False, flipped)
    upgrade_client()
    assert read(later) == (True, flipped)
    assert read(present) == (True, plain)


def test_the_released_client_gets_a_features_batches(sides, later):
    stream = {"one": {"kind": "calibration", "sets": "v6", "batch_tokens": 300}}
    read = batches(train(sides["old"], later.root, stream, shortcut=True))["one"]
    by_socket = Client(later.root, shortcut=False).calibration("v6", 300)
    assert [digest for *_, digest in read] == digests(by_socket)


@WAYS
def test_a_cursor_is_never_served_without_its_feature(later, earlier, upgrade_client, shortcut):
    upgrade_client()
    with later.client.calibration("v6", 300) as stream:
        next(stream)
        state = stream.state_dict()
    resumed = Client(earlier.root, shortcut=shortcut).calibration("v6", 300)
    resumed.load_state_dict(state)
    with pytest.raises(VersionMismatchError, match="feature flipped"):
        next(resumed)
    assert resumed.state_dict() == state


def test_the_daemon_itself_refuses_a_feature_that_it_lacks(later, present):
    with wire_to(later) as wire:
        wire.subscribe(later.snapshot(), 0)
        cursor = wire.receive()[0]["cursor"]
    with wire_to(present) as wire:
        wire.subscribe(present.snapshot(), 1, cursor=cursor)
        assert wire.receive()[0]["code"] == "version"


def test_a_new_job_and_a_new_kind_of_stream_each_take_one_line(later, upgrade_client, tmp_path):
    upgrade_client()
    root, settings = later.root, LetterSettings(4)

    def land(text):
        root.land("notes.txt", text)
        until(lambda: (root / "loud.txt").exists())
        until(lambda: (root / "loud.txt").read_bytes() == text.upper())
        return later.status()["jobs"]["notes"]["version"]

    def letters(stream):
        return [batch["letters"].tobytes() for batch in stream]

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
    assert "notes" in command(CURRENT, "status", root).stdout
    (root / "loud.txt").unlink()
    until(lambda: (root / "loud.txt").exists())


def test_build_runs_a_new_job(root, with_additions):
    root.land("notes.txt", b"quiet")
    assert "loud.txt is at version" in command(CURRENT, "build", root, env=with_additions).stdout
    assert (root / "loud.txt").read_bytes() == b"QUIET"
    root.configure(val={"path": "loud.txt"})
    clash = command(CURRENT, "build", root, env=with_additions)
    assert (clash.returncode, "a file name of its own" in clash.stderr) == (2, True)

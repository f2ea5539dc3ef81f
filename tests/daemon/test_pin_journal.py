"""What a run's pins survive. A new `Pins` stands for a restart."""

import shutil

import pytest

from shardfeed import NotReadyError, SnapshotGoneError
from shardfeed.daemon.store.pins import Pins

SETTINGS = {"kind": "tokens", "seed": 0}


def journal(state_dir):
    return Pins(state_dir).of("job", SETTINGS)


def pinned(journal, rounds=3):
    return [journal.get((0, round_)) for round_ in range(rounds)]


@pytest.fixture
def file(tmp_path):
    """The journal of a run that has pinned two rounds."""
    pins = journal(tmp_path)
    pins.pin((0, 0), "first")
    pins.pin((0, 1), "second")
    (path,) = (tmp_path / "pins").iterdir()
    return path


def test_pins_outlive_the_daemon_and_belong_to_one_run_and_its_settings(tmp_path, file):
    pins = Pins(tmp_path)
    assert pinned(pins.of("job", dict(reversed(SETTINGS.items())))) == ["first", "second", None]
    assert pins.of("other", SETTINGS).get((0, 0)) is None
    assert pins.of("job", {**SETTINGS, "seed": 1}).get((0, 0)) is None


def test_a_crash_at_any_byte_of_a_pin_costs_only_that_pin(tmp_path, file):
    data = file.read_bytes()
    for cut in range(data.index(b"0 1 second"), data.rindex(b"\n") + 1):
        file.write_bytes(data[:cut])
        restarted = journal(tmp_path)
        assert pinned(restarted) == ["first", None, None]
        restarted.pin((0, 1), "new")
        assert pinned(journal(tmp_path)) == ["first", "new", None]


def test_any_altered_byte_of_a_pin_is_an_error_and_never_other_data(tmp_path, file):
    data = file.read_bytes()
    for at in range(data.index(b"0 0 first"), data.index(b"\n0 1 second")):
        file.write_bytes(data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :])
        restarted = journal(tmp_path)
        assert restarted.get((0, 1)) == "second"
        with pytest.raises(SnapshotGoneError, match="pins of this run are damaged"):
            restarted.get((0, 0))


def test_pins_that_are_deleted_under_a_live_run_come_back_with_its_next(tmp_path, file):
    live = journal(tmp_path)
    shutil.rmtree(file.parent)
    live.pin((0, 2), "third")
    assert pinned(journal(tmp_path)) == ["first", "second", "third"]


def test_a_pin_that_cannot_be_written_is_promised_to_nobody(tmp_path):
    live = journal(tmp_path)
    (tmp_path / "pins").touch()
    with pytest.raises(NotReadyError, match="cannot record"):
        live.pin((0, 0), "first")
    assert live.get((0, 0)) is None
    (tmp_path / "pins").unlink()
    live.pin((0, 0), "later")
    assert journal(tmp_path).get((0, 0)) == "later"


def test_a_long_run_outgrows_its_padding(tmp_path):
    live, names = journal(tmp_path), [f"{number:02}" * 1000 for number in range(20)]
    for round_, name in enumerate(names):
        live.pin((0, round_), name)
    assert pinned(journal(tmp_path), 20) == names


def test_more_runs_than_open_journals_lose_no_pin(tmp_path):
    pins, runs = Pins(tmp_path), [f"run{number}" for number in range(70)]
    for run in runs:
        pins.of(run, SETTINGS).pin((0, 0), run)
    assert [pins.of(run, SETTINGS).get((0, 0)) for run in runs] == runs


def test_a_receipt_holds_until_pins_are_lost(tmp_path, file):
    backup, live = file.read_bytes(), journal(tmp_path)
    early = live.receipt()
    live.pin((0, 2), "third")
    late = live.receipt()
    assert [journal(tmp_path).holds(receipt) for receipt in (early, late, "junk")] == [
        True,
        True,
        False,
    ]
    file.write_bytes(backup)
    assert [journal(tmp_path).holds(receipt) for receipt in (early, late)] == [True, False]
    file.unlink()
    anew = journal(tmp_path)
    for round_ in range(4):
        anew.pin((0, round_), "other")
    assert not anew.holds(early)


def test_an_attachment_comes_back_whole_or_as_an_error(tmp_path):
    journal(tmp_path).pin((0, 0), "version", b"the\ncorpus")
    assert [journal(tmp_path).attachment((0, at)) for at in (0, 1)] == [b"the\ncorpus", b""]
    (path,) = (tmp_path / "pins").glob("*.0.0")
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(SnapshotGoneError, match="damaged"):
        journal(tmp_path).attachment((0, 0))

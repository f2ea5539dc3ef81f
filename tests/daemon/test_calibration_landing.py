"""When a real daemon builds a set, and what it serves meanwhile.

Most of these tests share one daemon, so each uses sets with names of its own. test_set_landing.py has
the rules of landing in detail.
"""

import threading

import pytest

from shardfeed import Client, NotReadyError, RejectedInputError, UnknownNameError
from tests.support.batches import assert_rows, indices
from tests.support.building import build, mentions
from tests.support.daemon import serving, shardfeed, until
from tests.support.root import QUICK_WATCH, Root, SampleSet
from tests.support.sets import build_set

pytestmark = pytest.mark.slow
FRAMING = "query prefix [2, 6], doc prefix [2, 7], eos 1, pad 0"


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    root = Root(tmp_path_factory.mktemp("data"))
    root.configure(watch=QUICK_WATCH)
    for name in ("replaced", "spoilt", "bad"):
        root.calibration(name, seed=1)
    root.land("bad_tokenize.txt", b"2 3\n")
    root.calibration("wide", samples=10, width=700)
    with serving(root) as daemon:
        yield daemon


def row_of(daemon, name):
    return next((row for row in daemon.status()["sets"] if row["name"] == name), {})


def waits_for_embeddings(daemon, name):
    return row_of(daemon, name).get("waiting_for") == [f"cal_{name}_q.npz", f"cal_{name}_d.npz"]


def test_new_tokens_wait_for_their_embeddings(daemon):
    root, new = daemon.root, SampleSet.make(seed=2)
    old, stored = daemon.snapshot("replaced"), len(root.stored("calibration"))
    root.land("replaced_tokenize.txt", new.text.encode())
    until(lambda: waits_for_embeddings(daemon, "replaced"))
    assert next(daemon.client.calibration("replaced")).info.snapshot == old
    root.calibration("replaced", new)
    until(lambda: daemon.snapshot("replaced") != old)
    assert_rows(next(daemon.client.calibration("replaced")), new)
    assert len(root.stored("calibration")) == stored + 1
    assert "replaced" not in daemon.problems()


def test_half_of_a_new_set_is_never_served(root, serve, caplog):
    old = root.configure(calibration={"partial_wait_seconds": 0}).calibration(seed=1)
    build_set(root)
    root.land("v6_tokenize.txt", SampleSet.make(seed=2).text.encode())
    assert mentions(build(root, status=1), "error", "half replaced")
    for batch in serve(root).client.calibration("v6"):
        assert_rows(batch, old)
    assert mentions(caplog.text, "half replaced", "last good set")


def test_build_shows_the_framing_and_the_cut(root):
    root.calibration(samples=10, width=700)
    assert mentions(shardfeed("build", root).stdout, "Set v6", "640 wide, cut from 700", FRAMING)


def test_status_shows_the_framing_and_the_cut(daemon):
    row = row_of(daemon, "wide")
    assert (row["full_width"], row["width"], row["framing"]["doc_prefix"]) == (700, 640, [2, 7])
    assert mentions(shardfeed("status", daemon.root).stdout, "wide", "700", "640", FRAMING)


def test_a_set_that_turns_bad_keeps_its_last_snapshot(daemon):
    data = SampleSet.make(seed=1)
    data.lines[0] = ["word"]
    daemon.root.calibration("spoilt", data)
    daemon.root.calibration("sound", samples=10)
    until(lambda: mentions(daemon.problems(), "spoilt_tokenize.txt, line 1", "'word'"))
    assert indices(daemon.client.calibration(["spoilt", "sound"])) == list(range(210))


def test_an_unknown_or_rejected_set_fails_at_once(daemon):
    client = Client(daemon.root, timeout=None)
    with pytest.raises(UnknownNameError, match=r"'v9'.*The sets are bad, .*wide"):
        next(client.calibration(["wide", "v9"]))
    with pytest.raises(UnknownNameError):
        next(client.calibration(f"../{daemon.root.path.name}/wide"))
    with pytest.raises(RejectedInputError, match="1 lines"):
        next(client.calibration("bad"))


def test_a_client_waits_for_a_set_that_is_landing(daemon):
    root, data = daemon.root, SampleSet.make()
    root.land("late_tokenize.txt", data.text.encode())
    until(lambda: waits_for_embeddings(daemon, "late"))
    with pytest.raises(NotReadyError, match=r"waits for cal_late_q\.npz"):
        next(Client(root, timeout=1).calibration("late"))

    def land_once_seen_waiting():
        until(lambda: any(row["waiting"] and row["run"] for row in daemon.status()["subscribers"]))
        root.calibration("late", data)

    threading.Thread(target=land_once_seen_waiting).start()
    assert indices(daemon.client.calibration("late", run="patient")) == list(range(200))

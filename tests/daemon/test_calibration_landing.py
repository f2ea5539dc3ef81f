"""When a set is built, and what serves meanwhile."""

import threading

import pytest

from shardfeed import Client, NotReadyError, RejectedInputError, UnknownNameError
from tests.support.batches import assert_rows, indices
from tests.support.building import build, mentions
from tests.support.daemon import shardfeed, until
from tests.support.root import SampleSet

pytestmark = pytest.mark.slow


def waiting_for(daemon):
    return [one["waiting_for"] for one in daemon.status()["sets"]]


def test_new_tokens_wait_for_their_embeddings(root, serve):
    root.calibration(seed=1)
    daemon, new = serve(root), SampleSet.make(seed=2)
    old = daemon.snapshot()
    root.land("v6_tokenize.txt", new.text.encode())
    until(lambda: waiting_for(daemon) == [["cal_v6_q.npz", "cal_v6_d.npz"]])
    assert next(daemon.client.calibration("v6")).info.snapshot == old
    root.calibration(data=new)
    until(lambda: daemon.snapshot() != old)
    assert_rows(next(daemon.client.calibration("v6")), new)
    assert (len(root.stored("calibration")), daemon.problems()) == (2, "")


def test_half_of_a_new_set_is_never_served(root, serve, caplog):
    old = root.configure(calibration={"partial_wait_seconds": 0}).calibration(seed=1)
    build(root)
    root.land("v6_tokenize.txt", SampleSet.make(seed=2).text.encode())
    assert mentions(build(root, status=1), "error", "half replaced")
    for batch in serve(root).client.calibration("v6"):
        assert_rows(batch, old)
    assert mentions(caplog.text, "half replaced", "last good set")


def test_build_and_status_show_the_framing_and_the_cut(root, serve):
    root.calibration(samples=10, width=700)
    framing = "query prefix [2, 6], doc prefix [2, 7], eos 1, pad 0"
    assert mentions(shardfeed("build", root).stdout, "Set v6", "640 wide, cut from 700", framing)
    (row,) = serve(root).status()["sets"]
    assert (row["full_width"], row["width"], row["framing"]["doc_prefix"]) == (700, 640, [2, 7])
    assert mentions(shardfeed("status", root).stdout, "v6", "700", "640", framing)


def test_a_set_that_turns_bad_keeps_its_last_snapshot(root, serve):
    data = root.calibration()
    daemon = serve(root)
    root.calibration(data=SampleSet([["word"], *data.lines[1:]], data.queries, data.docs))
    root.calibration("v7", samples=10)
    until(lambda: mentions(daemon.problems(), "v6_tokenize.txt, line 1", "'word'"))
    assert indices(daemon.client.calibration(["v6", "v7"])) == list(range(210))


def test_an_unknown_or_rejected_set_fails_at_once(root, serve):
    root.calibration()
    root.calibration("bad")
    root.land("bad_tokenize.txt", b"2 3\n")
    serve(root)
    client = Client(root, timeout=None)
    with pytest.raises(UnknownNameError, match=r"'v9'.*bad, v6"):
        next(client.calibration(["v6", "v9"]))
    with pytest.raises(UnknownNameError):
        next(client.calibration("../data/v6"))
    with pytest.raises(RejectedInputError, match="1 lines"):
        next(client.calibration("bad"))


def test_a_client_waits_for_a_set_that_is_landing(root, serve):
    daemon, data = serve(root), SampleSet.make()
    root.land("v6_tokenize.txt", data.text.encode())
    until(lambda: waiting_for(daemon) == [["cal_v6_q.npz", "cal_v6_d.npz"]])
    with pytest.raises(NotReadyError, match=r"waits for cal_v6_q\.npz"):
        next(Client(root, timeout=1).calibration("v6"))

    def land_once_seen_waiting():
        until(lambda: any(row["waiting"] and row["run"] for row in daemon.status()["subscribers"]))
        root.calibration(data=data)

    threading.Thread(target=land_once_seen_waiting).start()
    assert indices(daemon.client.calibration("v6", run="patient")) == list(range(200))

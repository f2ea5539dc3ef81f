"""A stream against scripted sockets: whatever goes wrong, no batch is lost or repeated."""

import os
from dataclasses import dataclass
from itertools import islice

import numpy as np
import pytest

from shardfeed import Client, ProtocolError, RejectedInputError
from shardfeed.clients.batch import Batch
from shardfeed.clients.position import StreamOptions
from shardfeed.clients.stream import Stream
from shardfeed.clients.transport.endpoints import Route, parse_target
from shardfeed.daemon.jobs.calibration.job import CalibrationJob
from shardfeed.protocol.files import stamp_at
from shardfeed.protocol.streams.calibration.settings import CalibrationSettings
from shardfeed.protocol.streams.cursor import Cursor, Step
from shardfeed.protocol.streams.paged_ledger import PagedLedger
from shardfeed.protocol.streams.state import StateWriter
from shardfeed.protocol.streams.world import World
from shardfeed.protocol.wire.batches import write_steps
from shardfeed.protocol.wire.pages import write_cursor
from tests.support.in_process import Jobs
from tests.support.scripted import answer, refusal

SETTINGS = CalibrationSettings(("v6",), 100, 0, 64, 1)


@dataclass
class Epochs:
    """A script for epochs of four batches. The `idx` of each is 10 * its epoch + its offset."""

    newest: str = "old"
    fault: object = None
    """Changes the messages of the next subscription."""
    shortcut: dict | None = None
    says: dict | None = None
    """More fields for `resolved` and `opened`."""

    def __call__(self, request):
        if request.get("has_ended"):
            return [answer(request, "opened", cursor=request["cursor"])]
        if request["type"] == "resolve":
            return [answer(request, "resolved", snapshot=self.newest, **self.says or {})]
        cursor = Cursor.from_plain(request["cursor"])._replace(snapshot=request["snapshot"])
        shortcut = self.shortcut if request["shortcut"] else None
        fields = {"cursor": write_cursor(cursor), "shortcut": shortcut, **(self.says or {})}
        messages = [answer(request, "opened", **fields)]
        for seq, offset in enumerate(() if shortcut else range(cursor.offset, 4)):
            arrays = {"idx": np.array([10 * cursor.epoch + offset])}
            step = Step(arrays, 1.0, 0, offset + 1, cursor.next_epoch() if offset == 3 else None)
            fields, frames = write_steps([step])
            messages.append(answer(request, "batches", frames, seq=seq, **fields))
        fault, self.fault = self.fault, None
        return fault(request, messages) if fault else messages


def open_stream(*daemons, **options):
    return Client([daemon.endpoint for daemon in daemons]).calibration("v6", 100, **options)


def stream_with(daemon, settings, snapshot=None):
    route = Route(parse_target(daemon.endpoint), None, 30)
    return Stream(route, settings, StreamOptions(World(), 1, None, snapshot, 2, False))


def openings(daemon):
    return [request for request in daemon.asked("subscribe") if not request["has_ended"]]


def taken(batches):
    return [batch["idx"].item() for batch in batches]


def failing_after_two(code):
    return lambda request, messages: [*messages[:3], refusal(request, code)]


def test_a_passing_failure_in_an_epoch_is_not_seen(scripted):
    script = Epochs(fault=failing_after_two("not_ready"))
    stream = open_stream(scripted(script), epochs=2)
    first = next(stream)
    script.newest = "new"
    batches = [first, *stream]
    assert taken(batches) == [0, 1, 2, 3, 10, 11, 12, 13]
    assert [batch.info.snapshot for batch in batches] == ["old"] * 4 + ["new"] * 4


def test_an_error_that_the_trainer_catches_costs_no_batch(scripted):
    stream = open_stream(scripted(Epochs(fault=failing_after_two("rejected_input"))))
    assert taken(islice(stream, 2)) == [0, 1]
    state = stream.state_dict()
    with pytest.raises(RejectedInputError):
        next(stream)
    assert (stream.state_dict(), taken(stream)) == (state, [2, 3])


def test_a_batch_that_goes_missing_is_an_error_and_is_asked_for_again(scripted):
    stream = open_stream(scripted(Epochs(fault=lambda _, sent: sent[:2] + sent[3:])))
    next(stream)
    with pytest.raises(ProtocolError, match="Batch 2 arrived in the place of batch 1"):
        next(stream)
    assert taken(stream) == [1, 2, 3]


def test_ctrl_c_between_reading_a_batch_and_handing_it_out_skips_nothing(scripted, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    stream = open_stream(scripted(Epochs()))
    next(stream)
    with monkeypatch.context() as patch:
        patch.setattr(Batch, "__init__", interrupt)
        with pytest.raises(KeyboardInterrupt):
            next(stream)
    assert taken(stream) == [1, 2, 3]


def test_skipping_an_epoch_drops_what_was_read_ahead(scripted):
    stream = open_stream(scripted(Epochs()), epochs=2)
    next(stream)
    stream.skip_to_epoch(1)
    assert taken(stream) == [10, 11, 12, 13]


def test_no_pin_is_made_before_the_trainer_asks_for_its_first_batch(scripted):
    daemon = scripted(Epochs())
    stream = open_stream(daemon, epochs=2, run="job", prefetch=100)
    assert daemon.requests == []
    assert taken(islice(stream, 4)) == [0, 1, 2, 3]
    assert [request["cursor"]["epoch"] for request in daemon.asked("resolve")] == [0]
    next(stream)
    assert [request["cursor"]["epoch"] for request in daemon.asked("resolve")] == [0, 1]


def test_a_replica_serves_a_runs_pin_but_never_makes_one(scripted):
    first = scripted(Epochs(fault=lambda request, _: [refusal(request, "not_ready")]))
    replica = scripted(Epochs(newest="the replica's own"))
    batches = list(open_stream(first, replica, epochs=2, run="job"))
    assert {batch.info.snapshot for batch in batches} == {"old"}
    assert [request["type"] for request in replica.requests] == ["subscribe"]


def test_a_warning_is_given_once_however_often_the_daemon_repeats_it(scripted, caplog):
    list(open_stream(scripted(Epochs(says={"warnings": ["Mind the gap."]})), epochs=3))
    assert caplog.text.count("Mind the gap.") == 1


def test_a_remote_daemon_cannot_make_the_trainer_read_local_files(scripted, tmp_path):
    files = [[[str(tmp_path / "private"), [0, 0, 0, 0]]]]
    with pytest.raises(ProtocolError, match="not asked for"):
        next(open_stream(scripted(Epochs(says={"shortcut": {"files": files}}))))


@pytest.fixture
def local(tmp_path_factory):
    return f"ipc://{tmp_path_factory.mktemp('s')}/s"


def test_a_shortcut_that_cannot_be_opened_is_given_up_for_one_epoch(scripted, local, tmp_path):
    files = [[[str(tmp_path / "absent"), [0, 0, 0, 0]]]]
    daemon = scripted(Epochs(shortcut={"files": files}), local)
    assert taken(open_stream(daemon, epochs=2)) == [0, 1, 2, 3, 10, 11, 12, 13]
    assert [request["shortcut"] for request in openings(daemon)] == [True, False] * 2


def test_a_shortcut_that_fails_halfway_goes_on_over_the_socket(scripted, local, root):
    root.calibration()
    jobs = Jobs(root, kinds=[CalibrationJob])
    jobs.refresh()
    jobs.close()
    (file,) = root.stored("calibration")
    daemon = scripted(Epochs(shortcut={"files": [[[str(file), stamp_at(file)]]]}), local)
    stream = open_stream(daemon)
    assert "embedding" in next(stream)
    os.utime(file, (1, 1))
    assert taken(stream) == [1, 2, 3]
    assert [request["shortcut"] for request in openings(daemon)] == [True, False]


def test_a_spread_rank_keeps_its_connection_while_it_asks_for_pins(scripted):
    first, own = scripted(Epochs()), scripted(Epochs())
    client = Client([first.endpoint, own.endpoint], spread=True)
    assert len(list(client.calibration("v6", 100, epochs=3, rank=1, world_size=2, run="r"))) == 12
    assert [request["type"] for request in first.requests] == ["resolve"] * 3
    assert len(openings(own)) == 3
    assert len({request["connection"] for request in own.requests}) == 1


def test_a_ledger_that_is_refused_for_what_it_holds_is_not_sent_again(scripted):
    daemon = scripted(lambda request: [refusal(request, "protocol", "It names no shard.")])
    stream, cursor = (
        stream_with(daemon, SETTINGS),
        Cursor(snapshot="old", ledger=PagedLedger.of({"a": 1})),
    )
    stream.load_state_dict(StateWriter(SETTINGS, None).dump(cursor))
    with pytest.raises(ProtocolError, match="names no shard"):
        next(stream)
    assert len(daemon.requests) == 1

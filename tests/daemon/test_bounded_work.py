"""No work grows with what has gone before, or goes on once nobody waits for it."""

import hashlib
import shutil

import pytest

from shardfeed import NotReadyError
from shardfeed.daemon.feeder import host
from shardfeed.daemon.feeder.queries import Query
from shardfeed.daemon.feeder.segments import calibration
from shardfeed.daemon.jobs.calibration.job import CalibrationJob
from shardfeed.daemon.store import outputs
from shardfeed.daemon.store.objects import Store
from shardfeed.protocol.streams.calibration.settings import CalibrationSettings
from shardfeed.protocol.streams.cursor import Cursor
from shardfeed.protocol.streams.world import World
from shardfeed.protocol.wire.requests import QueryRequest
from tests.support.streaming import LocalJob, column


def mixture(*weights):
    return CalibrationSettings(("a", "b"), 100, 0, 65_536, 1, weights)


@pytest.fixture
def jobs(root, start_jobs):
    for seed, name in enumerate("ab"):
        root.calibration(name, seed=seed, samples=100)
    (jobs := start_jobs(CalibrationJob)).refresh()
    return jobs


def test_a_change_of_weights_plans_only_the_part_that_it_ends(root, jobs, monkeypatch):
    ended, end_part = [], calibration.end_part
    monkeypatch.setattr(calibration, "end_part", lambda *part: ended.append(1) or end_part(*part))
    streams = [LocalJob(jobs, mixture(1, 1)) for _ in range(2)]
    for change in range(8):
        for stream in streams:
            stream.resume(mixture(2 + change, 1))
            stream.take(1)
    assert len(ended) == 7
    rest = column(streams[0].take(), "idx").tolist()
    shutil.rmtree(root / ".shardfeed/store/cache")
    streams[1].resume()
    assert (column(streams[1].take(), "idx").tolist(), len(ended)) == (rest, 14)


def test_counting_a_long_epochs_steps_stops_until_the_trainer_asks_again(jobs, monkeypatch):
    monkeypatch.setattr(host, "SLICE_SECONDS", -1)
    stream = LocalJob(jobs, mixture(1, 0.01))
    snapshot = f"{jobs.versions['a']}+{jobs.versions['b']}"
    request = QueryRequest("steps_left", stream.settings, World(), Cursor(), None, snapshot)
    query = Query(request, stream.new_host())
    with pytest.raises(NotReadyError, match="counting") as wait:
        query.answer()
    assert wait.value.progress is None
    assert query.answer() == len(stream.take())


def test_an_output_is_hashed_once_for_all_its_chunks(tmp_path, monkeypatch):
    store, hashed, sha256 = Store(tmp_path), [], hashlib.sha256
    key = store.put("bpe", data := bytes(range(256)) * 12_000)
    monkeypatch.setattr(hashlib, "sha256", lambda whole: hashed.append(1) or sha256(whole))
    chunks = [
        outputs.read_object_chunk(store, key, at) for at in range(0, len(data), outputs.CHUNK_BYTES)
    ]
    assert (b"".join(chunk.data for chunk in chunks), len(chunks), len(hashed)) == (data, 3, 1)

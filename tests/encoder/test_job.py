"""The daemon keeps the encoder file of the table's tokenizer in place, and that of no other."""

import errno
import functools
import shutil
from contextlib import closing

import pytest
from tokenizers import normalizers

from shardfeed.daemon.build.task import Outcome
from shardfeed.daemon.jobs.encoder import export
from shardfeed.daemon.jobs.encoder.check import check
from shardfeed.daemon.jobs.encoder.compiler import compile_encoder
from shardfeed.daemon.jobs.encoder.layout import EncoderFile
from shardfeed.daemon.jobs.tokenizer.pipeline import Pipeline
from shardfeed.daemon.problems import ConfigError
from shardfeed.daemon.supervisor.configuration import read_config
from shardfeed.protocol.errors import NotReadyError, RejectedInputError, UnknownNameError
from tests.support import tokenizers
from tests.support.building import mentions
from tests.support.c_reader import CReader
from tests.support.commands import build_in_process
from tests.support.daemon import shardfeed, until
from tests.support.in_process import Jobs
from tests.support.metrics import metrics, with_metrics
from tests.support.root import Root

pytestmark = pytest.mark.slow

TABLE, ENCODER = "tokenizer.bpe.bin", "tokenizer.enc.bin"
TEXT = "hello world, quite another text <eos>"
DAY = 86_400


def is_of(path, tokenizer):
    return CReader(path.read_bytes()).encode(TEXT) == tokenizer.encode(TEXT).ids


def another():
    return tokenizers.byte_level("quite another text")


def lowercasing():
    tokenizer = tokenizers.byte_level()
    tokenizer.normalizer = normalizers.Lowercase()
    return tokenizer


def locate(jobs):
    return jobs.service.locate_output(ENCODER, None)


@functools.cache
def check_once(data, packed_pipeline):
    check(data, Pipeline.unpack(packed_pipeline))


@pytest.fixture(autouse=True)
def _no_check_twice(monkeypatch):
    """These tests build the same few files many times, and checking one is most of its build."""
    monkeypatch.setattr(
        export, "check", lambda data, pipeline, _: check_once(data, pipeline.pack())
    )


@pytest.fixture
def jobs(root):
    """With the table and the encoder file of a first tokenizer in place."""
    tokenizers.save(root, tokenizers.byte_level())
    with Jobs(root) as jobs:
        jobs.run()
        assert (jobs.versions.keys(), jobs.problems) == ({TABLE, ENCODER}, "")
        yield jobs


def test_it_is_served_like_any_output(serve, tmp_path):
    root = with_metrics(Root(tmp_path / "root")).configure(watch={"settle_seconds": 0})
    first = tokenizers.save(root, tokenizers.byte_level())
    build_in_process(root)
    daemon = serve(root)
    row, old_bytes = daemon.status()["jobs"]["encoder"], (root / ENCODER).read_bytes()
    assert is_of(root / ENCODER, first)
    assert mentions(shardfeed("status", root).stdout, "encoder", "ready", row["version"])
    age = "gauge", "shardfeed_output_age_seconds", ("kind", "encoder"), ("name", ENCODER)
    until(lambda: age in metrics(root), what="the file's age")

    with closing(daemon.client.events()) as events:
        ours = (event for event in events if event.type == "encoder")
        assert next(ours)[1:3] == (ENCODER, row["version"])
        second = tokenizers.save(root, another())
        assert next(ours).version != row["version"]
    assert is_of(root / ENCODER, second)
    assert shardfeed("fetch", root, ENCODER, cwd=tmp_path).returncode == 0
    assert (tmp_path / ENCODER).read_bytes() == (root / ENCODER).read_bytes()
    daemon.client.fetch(ENCODER, tmp_path, row["version"])
    assert (tmp_path / ENCODER).read_bytes() == old_bytes


def test_status_has_no_row_that_would_wait_for_ever(serve, root):
    def rows():
        daemon.settle()
        jobs = daemon.status()["jobs"]
        return {name: jobs[name]["state"] for name in jobs.keys() & {"bpe", "encoder"}}

    tokenizers.save(root, lowercasing())  # which an encoder file cannot hold
    build_in_process(root.configure(bpe={"encoder_path": False}))
    daemon = serve(root)
    assert rows() == {"bpe": "ready"}
    root.configure(bpe={"encoder_path": ENCODER})
    daemon.reload()
    until(lambda: "normalizer Lowercase" in daemon.problems())
    assert rows() == {"bpe": "ready"}


def test_the_table_does_not_wait_and_the_old_file_does_not_stay(root, jobs):
    before = jobs.versions
    tokenizers.save(root, another())
    building = jobs.scan().run(until="export_encoder")
    assert jobs.versions.keys() == {TABLE}
    assert jobs.versions[TABLE] != before[TABLE]
    assert not (root / ENCODER).exists()
    with pytest.raises(NotReadyError):
        locate(jobs)

    # Nor does the next table wait, and the build that it overtakes is never published.
    third = tokenizers.save(root, tokenizers.byte_level("hello, a third text"))
    table = (root / TABLE).read_bytes()
    jobs.scan().run(until="export_encoder")
    assert (root / TABLE).read_bytes() != table
    building.answer(building.run())
    jobs.run(until="export_encoder")
    assert not (root / ENCODER).exists()
    jobs.run()
    assert is_of(root / ENCODER, third)
    assert not list(root.path.glob("*.bak"))


@pytest.mark.parametrize("encoder_path", [ENCODER, "elsewhere/other.bin", False])
def test_the_old_file_is_gone_by_the_time_that_the_table_is_new(root, jobs, encoder_path):
    root.configure(bpe={"encoder_path": encoder_path})
    jobs.reload().run()
    table = (root / TABLE).read_bytes()
    tokenizers.save(root, another())
    jobs.scan().run(until="publish_object").run()  # and the daemon never hears of it
    assert (root / TABLE).read_bytes() != table
    assert not (root / ENCODER).exists()
    assert not (root / "elsewhere/other.bin").exists()


def test_a_file_that_is_turned_off_and_not_ours_stays(root, jobs):
    theirs = compile_encoder(Pipeline.of(tokenizers.byte_level("their text"))).pack()
    root.configure(bpe={"encoder_path": False}).land(ENCODER, theirs)
    tokenizers.save(root, another())
    jobs.reload().run()
    assert (root / ENCODER).read_bytes() == theirs


def test_a_change_that_leaves_the_table_alone_still_reaches_it(root, jobs):
    before, tokenizer = jobs.versions, tokenizers.byte_level()
    tokenizer.normalizer = normalizers.Replace("o", "e")
    tokenizers.save(root, tokenizer)
    jobs.scan().run()
    assert jobs.versions[TABLE] == before[TABLE]
    assert jobs.versions[ENCODER] != before[ENCODER]
    assert is_of(root / ENCODER, tokenizer)
    assert not is_of(root / ENCODER, tokenizers.byte_level())


@pytest.mark.parametrize(
    "change",
    [
        lambda root: root.land("tokenizer/tokenizer.json", b"{"),
        lambda root: shutil.rmtree(root / "tokenizer"),
        lambda root: root.land("tokenizer/notes.txt", b"notes"),
        lambda root: root.configure(bpe={"entries": "bytes"}),
    ],
    ids=["rejected", "gone", "another file", "other entries"],
)
def test_it_stays_while_the_table_is_of_the_same_tokenizer(root, jobs, change):
    version, stamp = jobs.versions[ENCODER], (root / ENCODER).stat().st_ctime_ns
    change(root)
    jobs.reload().run()
    jobs.wait(30 * DAY).scan().run()
    assert (jobs.versions[ENCODER], (root / ENCODER).stat().st_ctime_ns) == (version, stamp)
    for stored in root.stored("encoder"):  # and it can be built again
        stored.unlink()
    (root / ENCODER).unlink()
    jobs.wait(60).scan().run()
    assert jobs.versions[ENCODER] == version
    assert is_of(root / ENCODER, tokenizers.byte_level())


def test_it_stays_while_the_next_table_cannot_be_written(root, jobs):
    version = jobs.versions[ENCODER]
    tokenizers.save(root, another())
    jobs.scan().run(until="publish_object").answer(Outcome(None, OSError(errno.EIO, "No disk")))
    jobs.run(until="publish_object")
    assert jobs.versions[ENCODER] == version
    assert is_of(root / ENCODER, tokenizers.byte_level())


def test_a_step_that_it_cannot_hold(root, jobs):
    old = (root / ENCODER).read_bytes()
    tokenizers.save(root, lowercasing())
    jobs.scan().run()
    assert mentions(jobs.problems, "tokenizer", "normalizer Lowercase", "bpe.encoder_path = false")
    assert (jobs.versions.keys(), jobs.scheduler.health.count("error")) == ({TABLE}, 0)
    assert not (root / ENCODER).exists()
    with pytest.raises(RejectedInputError, match="Lowercase"):
        locate(jobs)

    root.land(ENCODER, old)
    jobs.scan().run()
    assert not (root / ENCODER).exists()
    root.configure(bpe={"encoder_path": False})
    jobs.reload().run()
    assert jobs.problems == ""


def test_a_file_that_fails_the_check_is_not_published(root, monkeypatch):
    def without_steps(pipeline, tick):
        file = compile_encoder(pipeline, tick)
        return EncoderFile(**vars(file) | {"steps": ()})

    tokenizers.save(root, tokenizers.byte_level())
    with monkeypatch.context() as patch, Jobs(root) as jobs:
        patch.setattr(export, "compile_encoder", without_steps)
        jobs.run()
        assert mentions(jobs.problems, "no encoder file", "differently")
        assert (jobs.versions.keys(), root.stored("encoder")) == ({TABLE}, [])
    with Jobs(root) as jobs:  # it is tried again at the next start
        jobs.run()
        assert (jobs.versions.keys(), jobs.problems) == ({TABLE, ENCODER}, "")


@pytest.mark.parametrize("is_same", [True, False], ids=["the same tokenizer", "another"])
def test_with_the_state_folder_lost(root, is_same):
    tokenizers.save(root, tokenizers.byte_level())
    build_in_process(root)
    old = (root / ENCODER).read_bytes()
    shutil.rmtree(root / ".shardfeed")
    tokenizers.save(root, tokenizers.byte_level() if is_same else lowercasing())
    with Jobs(root) as jobs:
        assert jobs.run(until="export_encoder")
        kept = {path.name: path.read_bytes() for path in root.path.glob(f"{ENCODER}*")}
        assert kept == {ENCODER if is_same else f"{ENCODER}.bak": old}


def test_a_lost_pipeline_is_stored_again_and_costs_the_table_nothing(root, jobs):
    before = jobs.versions
    for stored in (*root.stored("pipeline"), *root.stored("encoder")):
        stored.unlink()
    assert jobs.wait(60).scan().run(until="export_table")
    assert jobs.versions[TABLE] == before[TABLE]
    jobs.run()
    assert (jobs.versions, jobs.problems) == (before, "")


def test_a_fetch_says_why_the_tokenizer_was_rejected(root):
    root.land("tokenizer/tokenizer.json", b"{")
    with Jobs(root) as jobs:
        jobs.run()
        with pytest.raises(RejectedInputError, match="cannot load it"):
            locate(jobs)


def test_its_path(root, jobs):
    root.configure(bpe={"path": "out/table.bin"})
    jobs.reload().run()
    assert (root / "out" / ENCODER).read_bytes() == (root / ENCODER).read_bytes()
    root.configure(bpe={"encoder_path": "other.bin"})
    jobs.reload().run()
    assert (root / "other.bin").read_bytes() == (root / ENCODER).read_bytes()

    (root / "other.bin").unlink()
    root.configure(bpe={"encoder_path": False})
    jobs.reload().run()
    assert (jobs.versions.keys(), (root / "other.bin").exists()) == ({TABLE}, False)
    with pytest.raises(UnknownNameError):
        locate(jobs)


@pytest.mark.parametrize(
    ("value", "said"), [(True, "or false"), (0, "or false"), ("", "empty"), (TABLE, "which is tok")]
)
def test_a_wrong_path(root, value, said):
    with pytest.raises(ConfigError, match=rf"bpe\.encoder_path: .*{said}"):
        read_config(root.configure(bpe={"encoder_path": value}).path)

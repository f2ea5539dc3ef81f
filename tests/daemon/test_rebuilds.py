"""Every job rebuilds on a change, keeps its last good result, and reports and retries what fails."""

import errno
import mmap
import shutil
from typing import NamedTuple

import pytest

from shardfeed import NotReadyError
from shardfeed.daemon.build.task import Outcome
from shardfeed.daemon.feeder.control import Objects
from shardfeed.daemon.jobs.shards.val import assembly
from tests.support import shards, tokenizers
from tests.support.building import mentions
from tests.support.in_process import Jobs
from tests.support.root import Root, SampleSet, documents, val_of

DAY = 86_400
TABLE, ENCODER = "tokenizer.bpe.bin", "tokenizer.enc.bin"


class Input(NamedTuple):
    file: str
    output: str
    kind: str
    """The kind of object that the file is built into."""
    edit: tuple[bytes, bytes]


INPUTS = {
    "survey_shards": Input("tokenized/a.bin", "val.bin", "piece", (b"\x46\x00", b"\x47\x00")),
    "compile_set": Input("v6_tokenize.txt", "v6", "calibration", (b"2 11 12", b"2 99 12")),
    "export_table": Input("tokenizer/tokenizer.json", TABLE, "bpe", (b"<sep>", b"<SEP>")),
}
TOKENIZER_TASKS = "export_table", "publish_object", "export_encoder"
LATER_TASKS = "restore", "find_changed_shards", "find_damaged", "find_references"
"""The tasks that are due only after something has been built."""
OWN_SETTINGS = {
    "survey_shards": {"shards": {"allow_zero_tail": True}},
    "assemble": {"val": {"format": "llmc"}},
    "compile_set": {"calibration": {"dim": 4}},
    "export_table": {"bpe": {"entries": "bytes"}},
}
STAGES_OF_ONE_JOB = {"survey_shards", "assemble"}


def each(tasks):
    """Run a test once for each task. Those that need a tokenizer load transformers, and so are slow."""
    marks = dict.fromkeys(TOKENIZER_TASKS, pytest.mark.slow)
    cases = [pytest.param(task, marks=marks.get(task, ())) for task in tasks]
    return pytest.mark.parametrize("task", cases)


EACH_INPUT = each(INPUTS)
EACH_TASK = each(["survey_shards", "assemble", "compile_set", *TOKENIZER_TASKS, *LATER_TASKS])


def outputs_for(task):
    """Return the names of the versions that `fill` leads to."""
    return {"val.bin", "v6", *((TABLE, ENCODER) if task in TOKENIZER_TASKS else ())}


def fill(root, task):
    """Add a shard and a set, and also a tokenizer if the task needs one."""
    root.shard("a.bin", [[70, 80, 90], [50, 60]])
    data = SampleSet.make(samples=10)
    data.lines[0] = [2, 11, 12]
    root.calibration(data=data)
    if task in TOKENIZER_TASKS:
        tokenizers.save(root, tokenizers.byte_level())
    return root


def built_afresh(root, folder):
    """Return the versions that the root's inputs give in a new folder, with no history."""
    shutil.copytree(root, folder, ignore=shutil.ignore_patterns(".*", "val.*", TABLE, ENCODER))
    with Jobs(Root(folder)) as jobs:
        jobs.run()
        return jobs.versions


def lead_to(task, jobs):
    """Do what makes `task` due, and return the builder that has it."""
    root = jobs.root
    if task in LATER_TASKS:
        root.shard("b.bin", documents(2))
        jobs.scan().run()
    if task == "restore":
        (root / "val.bin").unlink()
    elif task in ("find_changed_shards", "find_references"):
        (root / "tokenized/b.bin").rename(root / "away.bin")
    if task == "find_changed_shards":
        (root / "tokenized/b.bin").symlink_to("nowhere")
    elif task == "find_references":
        jobs.scan().run()
        jobs.wait(15 * DAY)
    elif task == "find_damaged":
        jobs.context.inventory.damage_reported = True
    builder = jobs.scan().run(until=task)
    assert builder
    return builder


@EACH_INPUT
def test_a_change_during_a_build_causes_another(root, tmp_path, task):
    path, (old, new) = fill(root, task) / INPUTS[task].file, INPUTS[task].edit
    before = built_afresh(root, tmp_path / "before")
    with open(path, "r+b") as file, mmap.mmap(file.fileno(), 0) as mapped:
        mapped[:] = mapped[:]  # later writes to these pages change no stamp
        with Jobs(root) as jobs:
            builder = jobs.run(until=task)
            stale = builder.run()
            mapped[:] = mapped[:].replace(old, new)
            jobs.scan(rewritten=[path.name])
            builder.answer(stale)
            jobs.wait(1).run()
            assert jobs.versions == built_afresh(root, tmp_path / "after") != before
            assert jobs.problems == ""


@EACH_TASK
def test_a_reload_that_changes_nothing_ends_no_build(root, task):
    with Jobs(fill(root, task)) as jobs:
        in_hand = lead_to(task, jobs).task
        assert jobs.reload().run(until=task).task is in_hand


@pytest.mark.parametrize("changed", OWN_SETTINGS)
@each(OWN_SETTINGS)
def test_only_a_job_whose_own_settings_changed_starts_over(root, tmp_path, task, changed):
    with Jobs(fill(root, task)) as jobs:
        in_hand = lead_to(task, jobs).task
        root.configure(**OWN_SETTINGS[changed])
        started_over = jobs.reload().run(until=task).task is not in_hand
        assert started_over == (task == changed or {task, changed} == STAGES_OF_ONE_JOB)
        jobs.run()
        assert jobs.versions == built_afresh(root, tmp_path / "afresh")


def test_no_run_is_pinned_to_data_from_before_a_reload(root):
    """The reload comes while val.bin is being assembled from the old surveys."""
    root.shard("a.bin", documents(1))
    other = root.land("other/b.bin", val_of(documents(2)))
    with Jobs(root) as jobs:
        assert jobs.run(until="assemble")
        root.configure(shards={"dir": other.parent.name})
        jobs.reload()
        assert jobs.run(until="assemble")
        for kind in ("val", "corpus"):
            with pytest.raises(NotReadyError):
                jobs.service.newest(Objects(kind))
        jobs.run()
        assert root.val == val_of(documents(2))
        pinned = jobs.service.newest(Objects("val"))
        assert pinned == jobs.versions["val.bin"]


@pytest.mark.slow
def test_a_reload_asks_the_hub(root, tmp_path, monkeypatch):
    hub = Root(tmp_path / "hub")
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda *_, **__: hub / "tokenizer")
    tokenizers.save(hub, tokenizers.byte_level())
    with Jobs(root.configure(bpe={"source": "hf:some/model"})) as jobs:
        jobs.run()
        first = jobs.versions[TABLE]
        tokenizers.save(hub, tokenizers.byte_level("quite another text"))
        jobs.wait(DAY).scan().run()
        assert jobs.versions[TABLE] == first
        jobs.reload().run()
        assert jobs.versions[TABLE] != first


@EACH_INPUT
def test_an_input_that_kills_three_builders_is_set_aside_until_a_reload(root, task):
    with Jobs(fill(root, task)) as jobs:
        for _ in range(3):
            jobs.wait(60).run(until=task).die_reading()
        assert jobs.wait(DAY).scan().run(until=task) is None
        assert mentions(jobs.problems, "SIGBUS", "set aside")
        assert jobs.versions.keys() - {ENCODER} == outputs_for(task) - {
            ENCODER,
            INPUTS[task].output,
        }
        jobs.reload().run()
        assert (set(jobs.versions), jobs.problems) == (outputs_for(task), "")


@EACH_TASK
def test_builders_that_never_start_are_not_held_against_an_input(root, task):
    with Jobs(fill(root, task)) as jobs:
        builder = lead_to(task, jobs)
        for _ in range(6):
            builder.die_starting()
            builder = jobs.wait(60).run(until=task)
            assert builder
        assert mentions(jobs.problems, "builders keep failing", "did not start")
        assert "set aside" not in jobs.problems
        jobs.run()
        assert "builder" not in jobs.problems
        assert set(jobs.versions) == outputs_for(task)


@EACH_TASK
def test_a_failure_is_reported_and_retried(root, task):
    with Jobs(fill(root, task)) as jobs:
        lead_to(task, jobs).answer(Outcome(None, OSError(errno.EIO, "The disk is on fire")))
        builder = jobs.wait(60).run(until=task)
        assert "The disk is on fire" in jobs.problems
        assert builder
        jobs.run()
        assert "The disk is on fire" not in jobs.problems


def test_a_snapshot_is_not_called_gone_while_its_audit_fails(root):
    root.shard("a.bin", documents(1))
    with Jobs(root) as jobs:
        jobs.run()
        pinned = jobs.versions["val.bin"]
    root.shard("b.bin", documents(2))
    (root / ".shardfeed/catalog.sqlite").unlink()
    with Jobs(root) as jobs:
        jobs.run(until="find_damaged").die_starting()
        with pytest.raises(NotReadyError):
            jobs.service.locate(Objects("val"), pinned)
        jobs.wait(60).run()
        assert jobs.service.locate(Objects("val"), pinned)


@EACH_INPUT
def test_the_rest_go_on_when_an_input_and_its_build_are_both_lost(root, tmp_path, task):
    lost = INPUTS[task]
    (tmp_path / "far").mkdir()
    (fill(root, task) / lost.file).rename(tmp_path / "far/file")
    (root / lost.file).symlink_to(tmp_path / "far/file")
    with Jobs(root) as jobs:
        jobs.run()
    (tmp_path / "far").rename(tmp_path / "farther")
    for stored in root.stored(lost.kind):
        stored.unlink()
    late = root.shard("late.bin", documents(2))
    root.calibration("late", samples=10)
    with Jobs(root) as jobs:
        jobs.run()
        assert root.val.endswith(val_of(late))
        assert "late" in jobs.versions
        assert mentions(jobs.problems, "lost from the store")
        (tmp_path / "farther").rename(tmp_path / "far")
        jobs.scan().run()
        assert (jobs.versions, jobs.problems) == (built_afresh(root, tmp_path / "afresh"), "")


@pytest.mark.parametrize("serving", [True, False], ids=["serve", "build"])
def test_the_time_since_a_set_was_deleted_survives_restarts(root, serving):
    def sets_on_day(day):
        with Jobs(root, serving, seconds_ahead=day * DAY) as jobs:
            jobs.run()
            jobs.wait(60).run()
            return list(jobs.versions), len(root.stored("calibration"))

    root.calibration(samples=10)
    assert sets_on_day(0) == (["v6"], 1)
    for file in root.path.glob("*v6*"):
        file.unlink()
    assert [sets_on_day(day) for day in (10, 20, 23)] == [(["v6"], 1)] * 3
    assert sets_on_day(25) == ([], 0)


def test_the_wait_for_the_rest_of_a_set_survives_restarts(root):
    def version_after(seconds):
        with Jobs(root, seconds_ahead=seconds) as jobs:
            jobs.run()
            return jobs.versions["v6"]

    root.configure(calibration={"partial_wait_seconds": 10_000}).calibration(samples=10)
    first = version_after(0)
    root.land("v6_tokenize.txt", b"2 30\n" * 10)
    assert version_after(0) == version_after(6000) == first == version_after(12_000)


def test_val_bin_stays_too_large_when_the_last_good_one_is_put_back(root, monkeypatch):
    good = val_of(root.shard("a.bin", documents(1)))
    monkeypatch.setattr(assembly, "MAX_VAL_TOKENS", len(good) // 2)
    with Jobs(root) as jobs:
        jobs.run()
        root.shard("b.bin", documents(2))
        jobs.scan().run()
        (root / "val.bin").unlink()
        jobs.scan().run()
        assert root.val == good
        assert mentions(jobs.problems, "val.bin", "would pass the limit")
    (root / "val.bin").unlink()
    with Jobs(root) as jobs:
        jobs.run()
        assert root.val == good
        assert mentions(jobs.problems, "val.bin", "would pass the limit")
        root.configure(val={"docs_per_source": 1})
        jobs.reload().run()
        assert jobs.problems == ""


@EACH_INPUT
def test_an_input_stays_rejected_when_the_outputs_are_put_back(root, task):
    outputs = [root / name for name in (outputs_for(task) - {"v6"}) | {"val.json"}]
    with Jobs(fill(root, task).configure(calibration={"partial_wait_seconds": 0})) as jobs:
        jobs.run()
        good, versions = [path.read_bytes() for path in outputs], jobs.versions
        root.land(INPUTS[task].file, b"odd")
        jobs.scan().run()
        problems = jobs.problems
        for path in outputs:
            path.unlink()
        jobs.scan().run()
        assert [path.read_bytes() for path in outputs] == good
        assert (jobs.versions, jobs.problems) == (versions, problems)
        assert jobs.scheduler.health.count("error") == 1


@each(["assemble", "publish_object"])
def test_a_root_that_is_gone_is_not_made_anew_for_its_outputs(root, tmp_path, task):
    root.configure(server={"state_dir": str(tmp_path / "state")}, val={"path": "out/val.bin"})
    with Jobs(fill(root, task)) as jobs:
        jobs.run()
        versions = jobs.versions
        aside = root.path.rename(tmp_path / "aside")
        shutil.rmtree(aside / "out")
        jobs.scan().run()
        assert not root.path.exists()
        aside.rename(root)
        jobs.wait(60).scan().run()
        assert (jobs.versions, jobs.problems) == (versions, "")
        assert (root / "out/val.bin").exists()


def test_an_index_that_is_rewritten_through_a_map_has_its_shard_read_again(root):
    docs = [[70, 80], [90], [50, 60]]
    files = shards.megatron(docs, ending=())
    shards.put(root, {**files, "a.idx": shards.megatron_index([2, 1, 2], [0, 2, 2, 3])})
    index = root / "tokenized/a.idx"
    with open(index, "r+b") as file, mmap.mmap(file.fileno(), 0) as mapped:
        mapped[:] = mapped[:]  # later writes to these pages change no stamp
        with Jobs(root) as jobs:
            jobs.run()
            assert root.val == val_of([[70, 80, 90], [50, 60]])
            mapped[:] = files["a.idx"]
            jobs.scan(rewritten=[index.name]).run()
            assert root.val == val_of(docs)

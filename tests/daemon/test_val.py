"""What val.bin and val.json hold, and how they are kept as the shards change."""

import hashlib
import os
import random
import shutil
import unicodedata

import numpy as np
import pytest

from shardfeed.daemon.jobs.shards.job import ShardsJob
from tests.support.building import build, mentions
from tests.support.commands import build_in_process, shardfeed_in_process
from tests.support.daemon import notable, shardfeed, until
from tests.support.root import documents, flat, val_of


@pytest.mark.slow
def test_listed_sources_come_in_their_order_and_globs_by_name(root):
    names = [
        "z.bin",
        "C%23.bin",
        "C++.bin",
        "a [1].bin",
        "a 1.bin",
        "sub/é.BIN",
        "sub/deep/b.bin",
        "no.bin",
    ]
    docs = {
        name: root.shard(unicodedata.normalize("NFD", name), documents(n))
        for n, name in enumerate(names)
    }
    listed = ["z.bin", "a [1].bin", "sub/é.BIN", "absent.bin", "*.bin"]
    root.configure(val={"sources": listed, "exclude": "no*", "docs_per_source": 3})
    assert mentions(build(root), "warning", "absent.bin")
    order = ["z.bin", "a [1].bin", "sub/é.BIN", "C%23.bin", "C++.bin", "a 1.bin", "sub/deep/b.bin"]
    assert root.val == val_of(*(docs[name] for name in order), per_source=3)


def test_val_json_describes_val_bin(root):
    sources = [root.shard("a.bin", documents(1, 3)), root.shard("b.bin", documents(2, 150))]
    build_in_process(root)
    manifest, tokens = root.manifest, np.frombuffer(root.val, "<u2")
    assert (manifest["format"], manifest["sha256"]) == (1, hashlib.sha256(root.val).hexdigest())
    assert [(one["name"], one["documents"]) for one in manifest["sources"]] == [
        ("a.bin", 3),
        ("b.bin", 100),
    ]
    for one, docs in zip(manifest["sources"], sources, strict=True):
        assert tokens[one["start"] : one["end"]].tolist() == flat(docs[:100])
    assert "b.bin: 100 documents" in shardfeed_in_process("inspect", root / "val.bin").stdout


@pytest.mark.parametrize(
    ("dtype", "header"), [("uint16", [20240520, 1]), ("uint32", [20240801, 7])]
)
def test_the_llmc_format(root, dtype, header):
    docs = root.shard("a.bin", documents(1), dtype)
    build_in_process(root.configure(shards={"dtype": dtype}, val={"format": "llmc"}))
    assert np.frombuffer(root.val[:1024], "<i4").tolist() == [*header, len(flat(docs)), *[0] * 253]
    assert root.val[1024:] == val_of(docs, dtype=dtype)


def test_a_group_is_one_source_read_in_name_order(root):
    web = [root.shard(f"web__{n}.bin", documents(n, 3)) for n in range(3)]
    lone = root.shard("lone.bin", documents(9, 7))
    build_in_process(root.configure(val={"group_by": "^(.+?)__", "docs_per_source": 5}))
    assert root.val == val_of(lone, web[0] + web[1], per_source=5)
    assert [one["name"] for one in root.manifest["sources"]] == ["lone.bin", "web"]


def test_many_sources_warn_of_group_by(root):
    for number in range(65):
        root.shard(f"{number}.bin", documents(number, 1))
    assert mentions(build_in_process(root), "warning", "val.group_by")


def test_links_are_followed_and_loops_end(root, tmp_path):
    (tmp_path / "far").mkdir()
    docs = root.shard("a.bin", documents(1))
    (tmp_path / "far" / "b.bin").write_bytes(val_of(documents(2)))
    (root / "tokenized" / "linked").symlink_to(tmp_path / "far")
    (tmp_path / "far" / "loop").symlink_to(root / "tokenized")
    build_in_process(root)
    assert root.val == val_of(docs, documents(2))


@pytest.mark.slow
def test_accents_in_an_ascii_locale(root):
    docs = root.shard("é.bin", documents(1))
    ascii_only = {**os.environ, "LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    result = shardfeed(
        "build", root.configure(val={"sources": "é.bin", "path": "ü.bin"}), env=ascii_only
    )
    assert (notable(result.stderr.splitlines()), (root / "ü.bin").read_bytes()) == (
        [],
        val_of(docs),
    )


@pytest.mark.slow
def test_names_stay_text(root):
    for name in ("\x1b[31mred[bold].bin", os.fsdecode(b"caf\xe9.bin")):
        root.land(f"tokenized/{name}", b"\x07")
    docs = root.shard(os.fsdecode(b"\xff.bin"), documents(1))
    errors = build(root, status=1)
    assert "\x1b" not in errors
    assert mentions(errors, r"\x1b[31mred[bold].bin", "cut short")
    assert root.val == val_of(docs)
    assert build(root, status=1) == errors


@pytest.mark.slow
def test_a_rejected_shard_keeps_its_last_good_head_and_stops_nothing(root):
    first = root.shard("a.bin", documents(1))
    build_in_process(root)
    root.land("tokenized/a.bin", b"\x07\x01" * 50)
    second = root.shard("b.bin", documents(2))
    for run in (build_in_process, build):  # the second finds the rejection in the catalog
        assert mentions(run(root, status=1), "error", "tokenized/a.bin", "shards.separator")
        assert root.val == val_of(first, second)


@pytest.mark.slow
def test_val_is_never_emptied(root):
    docs = root.shard("a.bin", documents(1))
    build_in_process(root)
    assert "shards.separator" in build_in_process(root.configure(shards={"separator": 9}), status=1)
    shutil.rmtree(root / "tokenized")
    (root / "val.bin").unlink()
    assert mentions(build(root), "warning", "stays as it was")
    assert root.val == val_of(docs)


@pytest.mark.slow
def test_unchanged_bytes_leave_the_outputs_untouched(root):
    docs = root.shard("a.bin", documents(1, 120))
    build_in_process(root)
    before = [(root / name).stat().st_ctime_ns for name in ("val.bin", "val.json")]
    root.shard("a.bin", docs[:100] + documents(2))
    shutil.rmtree(root / ".shardfeed")
    build(root)
    assert [(root / name).stat().st_ctime_ns for name in ("val.bin", "val.json")] == before


@pytest.mark.slow
def test_a_strangers_output_is_kept(root, caplog):
    root.shard("a.bin", documents(1))
    (root / "val.bin").write_bytes(b"mine")
    assert "It is kept as" in build(root)
    (root / "val.bin").write_bytes(b"mine too")
    assert "It is kept as" in build_in_process(root) + caplog.text
    root.shard("b.bin", documents(2))
    build_in_process(root)
    assert sorted(path.read_bytes() for path in root.path.glob("*.bak")) == [b"mine", b"mine too"]


@pytest.mark.slow
def test_outputs_follow_the_umask_and_are_no_shards(root):
    docs = root.shard("a.bin", documents(1))
    root.configure(shards={"dir": "."})
    assert shardfeed("build", root, umask=0o027).returncode == 0
    build_in_process(root)  # this finds the outputs among the shards
    assert (root / "val.bin").stat().st_mode & 0o777 == 0o640
    assert root.val == val_of(docs)


@pytest.mark.slow
def test_each_piece_is_stored_once_and_earlier_versions_stay(root, serve, tmp_path):
    first = root.shard("a.bin", documents(1))
    daemon = serve(root)
    version = root.manifest["version"]
    second = root.shard("b.bin", documents(2))
    until(lambda: daemon.status()["jobs"]["val"]["version"] != version)
    assert len(root.stored("piece")) == 2
    assert daemon.client.fetch("val.bin", tmp_path / "old", version) == version
    assert (tmp_path / "old").read_bytes() == val_of(first)
    assert root.val == val_of(first, second)


def change_shards_at_random(root, seed, grouped):
    """Land, rewrite and delete shards. After every few changes, yield what val.bin should then hold."""
    chance, present = random.Random(seed), {}
    for step in range(60):
        name = f"{chance.choice('ab')}__{chance.choice(['', 'sub/'])}{chance.randrange(3)}.bin"
        if name in present and len(present) > 1 and chance.random() < 0.4:
            (root / "tokenized" / name).unlink()
            del present[name]
        elif name in present and chance.random() < 0.5:
            present[name] = documents(step, chance.randrange(1, 7))
            (root / "tokenized" / name).write_bytes(val_of(present[name]))
        else:
            present[name] = root.shard(name, documents(step, chance.randrange(1, 7)))
        if step % 6 == 5:
            sources = {}
            for name, docs in sorted(present.items()):
                sources.setdefault(name[0] if grouped else name, []).extend(docs)
            yield val_of(*sources.values(), per_source=4)


def configure_sources(root, grouped):
    root.configure(val={"docs_per_source": 4, **({"group_by": "^(.)__"} if grouped else {})})


@pytest.mark.parametrize(("seed", "grouped"), [(0, False), (2, False), (3, True)])
def test_any_history_gives_a_fresh_builds_val(root, start_jobs, seed, grouped):
    configure_sources(root, grouped)
    jobs = start_jobs(ShardsJob)
    for expected in change_shards_at_random(root, seed, grouped):
        jobs.refresh()
        assert root.val == expected


@pytest.mark.slow
def test_a_daemon_follows_any_history(root, serve):
    """With no time to settle, the daemon also meets shards that are half written."""
    configure_sources(root, grouped=True)
    serve(root.configure(watch={"settle_seconds": 0}))
    for expected in change_shards_at_random(root, seed=1, grouped=True):
        until(lambda expected=expected: root.val == expected)

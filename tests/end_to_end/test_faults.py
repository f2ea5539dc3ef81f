"""Outputs are the old ones or the new ones, whole, whatever happens to files and processes."""

import json
import mmap
import os
import resource
import shutil
import signal
import subprocess
import sys
from itertools import count, islice

import numpy as np
import pytest

from shardfeed import Client
from tests.support.batches import digests, indices
from tests.support.building import build, mentions
from tests.support.commands import build_in_process
from tests.support.daemon import COMMAND, shardfeed, until, with_hook
from tests.support.root import Root, documents, val_of

pytestmark = pytest.mark.slow


def leftovers(root):
    return [
        *root.path.rglob("*shardfeed-tmp"),
        *root.path.glob(".shardfeed/tmp/*"),
        *root.path.glob("*.bak"),
    ]


@pytest.mark.parametrize(("job", "recover"), [("val", build_in_process), ("calibration", build)])
def test_kill_9_at_each_point_of_a_build(root, tmp_path, job, recover):
    """The builder kills the supervisor and itself before its n-th write, rename or removal.

    A build of val.bin has many such points, so the build that follows each runs in this process.
    """
    environment = with_hook(
        tmp_path,
        f"""
    writes = event in ("os.rename", "os.remove") or event == "open" and details[2] & os.O_CREAT
    if writes and {str(root)!r} in str(details[0]) and "builder" in sys.orig_argv:
        hook.seen = getattr(hook, "seen", 0) + 1
        if hook.seen == int(os.environ["KILL_AT"]):
            os.kill(os.getppid(), 9)
            os.kill(os.getpid(), 9)""",
    )
    for point in count(1):
        old = root.val
        new = val_of(root.shard("a.bin", documents(point))) if job == "val" else None
        if job == "calibration":
            root.calibration(seed=point)
        status = shardfeed("build", root, env={**environment, "KILL_AT": str(point)}).returncode
        assert root.val in (old, new)
        if (root / "val.json").exists():
            json.loads((root / "val.json").read_bytes())
        assert recover(root) == ""
        assert (root.val, leftovers(root)) == (new, [])
        assert len(root.stored(job)) == point
        if status == 0:
            break
    assert point > 3


@pytest.fixture
def small_disk(tmp_path):
    (disk := tmp_path / "disk").mkdir()
    if subprocess.run(
        ["mount", "-t", "tmpfs", "-o", "size=4m", "tmpfs", disk], capture_output=True
    ).returncode:
        pytest.skip("mounting a small file system needs root")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


def test_a_full_disk(small_disk, tmp_path, serve):
    (tmp_path / "inputs").mkdir()
    inputs, root = Root(tmp_path / "inputs"), Root(small_disk)
    root.configure(shards={"dir": str(inputs / "tokenized")}, calibration={"dir": str(inputs)})
    first = inputs.shard("a.bin", documents(1))
    inputs.calibration()
    daemon = serve(root)
    expected, old = digests(daemon.client.calibration("v6")), daemon.snapshot()
    with pytest.raises(OSError, match="No space"):
        (root / "ballast").write_bytes(bytes(8 << 20))
    second = inputs.shard("b.bin", documents(2))
    inputs.calibration(seed=1)
    until(
        lambda: (
            mentions(daemon.problems(), "No space left")
            and mentions(daemon.problems(), "free disk")
        )
    )
    assert (root.val, digests(daemon.client.calibration("v6"))) == (val_of(first), expected)
    daemon.kill()
    daemon.start()
    assert digests(daemon.client.calibration("v6")) == expected
    (root / "ballast").unlink()
    until(lambda: root.val == val_of(first, second) and daemon.snapshot() != old)
    until(lambda: daemon.problems() == "" and leftovers(root) == [])


def test_a_write_that_fails_halfway(root):
    root.shard("a.bin", documents(1))
    build_in_process(root)
    old = root.val
    for number in range(4):
        root.shard(f"{number}.bin", documents(number, 50, longest=4000))
    limited = shardfeed(
        "build", root, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (400_000,) * 2)
    )
    assert (limited.returncode, root.val, leftovers(root)) == (1, old, [])
    assert mentions(limited.stderr, "val.bin", "too large")


def test_the_shards_folder_is_deleted_then_swapped(root, serve):
    first = root.shard("a.bin", documents(1))
    daemon = serve(root.configure(watch={"rescan_seconds": 3600}))
    shutil.rmtree(root / "tokenized")
    until(lambda: "stays as it was" in daemon.problems())
    assert root.val == val_of(first)
    for seed in (2, 3):
        root.land(f"release{seed}/b.bin", val_of(documents(seed)))
        (root / "link").symlink_to(f"release{seed}")
        os.replace(root / "link", root / "tokenized")
        until(lambda seed=seed: root.val == val_of(documents(seed)))
    last = root.shard("c.bin", documents(4))
    until(lambda: root.val == val_of(documents(3), last))


@pytest.mark.parametrize("what", ["the state folder", "the socket", "the root"])
def test_the_daemons_own_place_is_taken_away(root, serve, what):
    root.calibration()
    root.shard("a.bin", documents(1))
    daemon = serve(root)
    if what == "the root":
        root.path.rename(root.path.with_name("before"))
        until(lambda: "the root is gone" in daemon.log)
        shutil.copytree(
            root.path.with_name("before"),
            root.path.with_name("new"),
            ignore=shutil.ignore_patterns(".*"),
        )
        root.path.with_name("new").rename(root.path)
    elif what == "the socket":
        (root / ".shardfeed" / "daemon.sock").unlink()
    else:
        (root / ".shardfeed").rename(root / ".elsewhere")
    assert indices(daemon.client.calibration("v6")) == list(range(200))
    second = root.shard("b.bin", documents(2))
    until(lambda: root.val == val_of(documents(1), second))


def test_something_unreadable(root, serve):
    if os.geteuid() == 0 and not shutil.which("setpriv"):
        pytest.skip("root reads everything, and setpriv is not installed")
    sources = root.shard("a.bin", documents(1)), root.shard("sub/b.bin", documents(2))
    plain = (
        ["setpriv", "--bounding-set=-dac_override,-dac_read_search"] if os.geteuid() == 0 else []
    )
    daemon = serve(root, command=[*plain, *COMMAND])
    for path in ("tokenized", "tokenized/sub", "tokenized/sub/b.bin"):
        (root / path).chmod(0)
        until(lambda path=path: mentions(daemon.problems(), path, "Permission denied"))
        assert root.val == val_of(*sources)
        (root / path).chmod(0o755)
        until(lambda: daemon.problems() == "" and daemon.corpus()["shards"] == 2)


def test_a_change_that_raises_no_event(shared, tmp_path):
    (target := tmp_path / "elsewhere.bin").write_bytes(val_of([[70, 80]]))
    (shared.root / "tokenized" / "a.bin").symlink_to(target)
    shared.serve()
    before = target.stat()
    target.write_bytes(val_of([[90, 99]]))
    os.utime(target, ns=(before.st_atime_ns, before.st_mtime_ns))  # as `cp -p` does
    until(lambda: shared.root.val == val_of([[90, 99]]))


@pytest.mark.skipif(sys.platform != "linux", reason="overflows inotify's queue")
def test_events_lost_to_an_overflow(root, serve):
    daemon = serve(root.configure(watch={"rescan_seconds": 3600}))
    (watcher,) = daemon.workers("watcher")
    with open("/proc/sys/fs/inotify/max_queued_events") as limit:
        if (most := int(limit.read())) > 100_000:
            pytest.skip("the queue is too long to fill")
    os.kill(watcher, signal.SIGSTOP)
    for number in range(most // 2 + 10):
        (root / "tokenized" / f".{number}").touch()
    docs = root.shard("a.bin", documents(1))
    os.kill(watcher, signal.SIGCONT)
    until(lambda: root.val == val_of(docs))


def test_a_shard_filled_through_a_map(root, serve):
    docs = documents(1, 400)
    data, daemon = val_of(docs, per_source=400), serve(root)
    with open(root / "tokenized" / "a.bin", "w+b") as file:
        file.truncate(len(data))
        with mmap.mmap(file.fileno(), 0) as mapped:
            mapped[:100] = data[:100]
            until(lambda: "unfinished" in daemon.problems())
            assert (root.val, daemon.corpus()["shards"]) == (None, 0)
            mapped[:] = data
    until(lambda: root.val == val_of(docs) and daemon.corpus()["shards"] == 1)


def test_a_file_that_vanishes_during_a_build_is_not_retried_for_ever(root, tmp_path):
    root.calibration()
    vanish = """
    if event == "open" and str(details[0]).endswith("_q.npz") and os.path.exists(details[0]):
        os.unlink(details[0])"""
    result = shardfeed("build", root, env=with_hook(tmp_path, vanish))
    assert result.returncode == 0
    assert mentions(result.stderr, "warning", "lacks cal_v6_q.npz")


def test_a_deleted_output_comes_back(shared):
    root = shared.root
    docs = root.shard("a.bin", documents(1))
    shared.serve()
    (root / "val.bin").unlink()
    until(lambda: root.val == val_of(docs))


@pytest.mark.parametrize(
    ("damage", "builder"),
    [("garbage", build), ("cut", build_in_process), ("one record", build_in_process)],
)
def test_a_damaged_catalog(root, damage, builder):
    root.calibration()
    docs = root.shard("a.bin", documents(1))
    build_in_process(root)
    catalog = root / ".shardfeed" / "catalog.sqlite"
    data = catalog.read_bytes()
    forms = {
        "garbage": b"x" * 5000,
        "cut": data[:5000],
        "one record": data.replace(b"uint16", b"uint32"),
    }
    catalog.write_bytes(forms[damage])
    more = root.shard("b.bin", documents(2))
    assert mentions(builder(root), "catalog is damaged")
    assert (root.val, builder(root), leftovers(root)) == (val_of(docs, more), "", [])


def damage_file(path, how):
    if how == "deleted":
        path.unlink()
    elif how == "cut":
        os.truncate(path, 10)
    else:
        with open(path, "r+b") as file:
            file.write(np.random.default_rng(0).bytes(min(8000, path.stat().st_size // 2)))


@pytest.mark.parametrize("how", ["altered", "cut", "deleted"])
@pytest.mark.parametrize("shortcut", [True, False])
def test_a_snapshot_damaged_under_a_stream(shared, how, shortcut):
    root = shared.root
    root.configure(watch={"rescan_seconds": 3600}).calibration()
    snapshot = shared.serve().snapshot()
    client = Client(root, shortcut=shortcut)
    expected = digests(client.calibration("v6", 300, epochs=2))
    stream = client.calibration("v6", 300, epochs=2, prefetch=1)
    start = digests(islice(stream, 3))
    damage_file(root / ".shardfeed/store/calibration" / snapshot, how)
    assert start + digests(stream) == expected


@pytest.mark.parametrize("kind", ["piece", "val", "corpus"])
def test_a_damaged_object_is_rebuilt(shared, kind):
    shared.root.configure(watch={"rescan_seconds": 3600}, val={"docs_per_source": 3}).shard(
        "a.bin", documents(1, 30)
    )
    client = shared.serve().client
    expected = digests([*client.validation(8), *client.tokens(8)])
    stored = shared.root.stored(kind)
    assert stored
    for path in stored:  # the current one is among those of earlier tests
        damage_file(path, "altered")
    assert digests([*client.validation(8), *client.tokens(8)]) == expected


def test_build_notices_damage(root):
    root.calibration()
    build_in_process(root)
    (snapshot,) = root.stored("calibration")
    sound = snapshot.read_bytes()
    damage_file(snapshot, "altered")
    assert mentions(build(root), snapshot.name, "digest")
    assert snapshot.read_bytes() == sound


def test_a_newer_state_folder_is_left_alone(root):
    root.land(".shardfeed/format", b"99\n")
    assert mentions(build(root, status=1), "format 99", "Upgrade")

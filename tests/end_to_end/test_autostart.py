"""With no daemon running: a client starts one, which ends when idle and gives way to a service."""

import fcntl
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from itertools import islice

import psutil
import pytest

from shardfeed import Client, UnreachableError, UsageError
from shardfeed.clients.transport import autostart
from tests.support.autostarted import daemons_on, holder_of
from tests.support.batches import digests
from tests.support.daemon import COMMAND, Daemon, free_port, is_running, shardfeed, until
from tests.support.hung_volume import Volume

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("autostarts")]


@pytest.fixture(autouse=True)
def stocked(root):
    root.configure(shards={"dtype": "uint32"}, val={"docs_per_source": 2})
    root.numbered_shard("a.bin", 0, 4000)


def tokens(root, **more):
    return Client(root, autostart=True, **more).tokens(8, 2, refresh_windows=40, run="job")


def log_of(root):
    return (root / ".shardfeed/daemon.log").read_text()


def held_lock(root, holder):
    (root / ".shardfeed").mkdir()
    lock = (root / ".shardfeed/lock").open("w")
    fcntl.flock(lock, fcntl.LOCK_EX)
    print(holder, file=lock, flush=True)
    return lock


def test_many_ranks_at_once_share_one_daemon_that_outlives_them(root):
    code = (
        "import sys, shardfeed; client = shardfeed.Client(sys.argv[1]); "
        "next(client.tokens(8, 1, rank=int(sys.argv[2]), world_size=8, run='job')); "
        "print(client.status()['pid'])"
    )
    options = {"env": {**os.environ, "SHARDFEED_AUTOSTART": "1"}, "stdout": subprocess.PIPE}
    ranks = [
        subprocess.Popen([sys.executable, "-P", "-c", code, str(root), str(rank)], **options)
        for rank in range(8)
    ]
    pids = {int(rank.communicate(timeout=120)[0]) for rank in ranks}
    assert pids == {holder_of(root)} == set(daemons_on(root))
    assert log_of(root).count("Serving") == 1


def test_it_is_detached_and_another_takes_its_place_if_it_dies(root, caplog):
    expected, stream = digests(tokens(root)), tokens(root, shortcut=False)
    start, first = digests(islice(stream, 3)), holder_of(root)
    assert os.getsid(first) != os.getsid(0)
    assert psutil.Process(first).ppid() != os.getpid()
    os.kill(first, signal.SIGKILL)
    assert start + digests(stream) == expected
    assert holder_of(root) != first


def test_it_stays_for_its_clients_and_ends_when_idle(root, monkeypatch):
    monkeypatch.setattr(autostart, "IDLE_SECONDS", 1)
    stream = tokens(root)
    start, pid = digests(islice(stream, 3)), holder_of(root)

    def outlasts_its_idle_time():
        began = time.monotonic()
        until(lambda: not is_running(pid) or time.monotonic() - began > 4)
        return is_running(pid)

    assert outlasts_its_idle_time()
    events = Client(root).events()
    next(events)
    stream.close()
    assert outlasts_its_idle_time()
    events.close()
    until(lambda: not is_running(pid))
    assert "No client and no build for 1 s" in log_of(root)
    assert start + digests(stream) == digests(tokens(root))


def test_it_finishes_its_builds_before_it_ends(root):
    assert shardfeed("serve", root, "--idle-exit", 0).returncode == 0
    assert root.val


def test_it_ends_though_its_shards_hang_from_the_start(root, tmp_path):
    root.configure(server={"hang_seconds": 3})
    volume = Volume(root / "tokenized", tmp_path / "hook")
    volume.hang()
    command = [*COMMAND, "serve", str(root), "--idle-exit", "1"]
    done = subprocess.run(command, env=volume.environment, capture_output=True, timeout=40)
    assert b"may be hung" in done.stderr
    assert b"No client and no build for 1 s" in done.stderr


def test_it_ends_when_its_root_is_deleted(root):
    Client(root, autostart=True).fetch("val.bin", root.path.parent)
    pid = holder_of(root)
    shutil.rmtree(root, ignore_errors=True)
    until(lambda: not is_running(pid), 30)


@pytest.mark.parametrize("is_suspended", [False, True])
def test_a_service_takes_over_under_running_trainers(root, is_suspended):
    if is_suspended and sys.platform != "linux":
        pytest.skip("only Linux shows which process holds the lock")
    expected, stream = digests(tokens(root)), tokens(root, shortcut=False)
    start, passing = digests(islice(stream, 3)), holder_of(root)
    if is_suspended:
        os.kill(passing, signal.SIGSTOP)
    service = Daemon(root).launch()
    try:
        until(lambda: not is_running(passing))
        assert start + digests(stream) == expected
        until(lambda: service.status()["pid"] == service.process.pid)
        until(lambda: not daemons_on(root))
    finally:
        service.close()


def test_none_starts_while_a_service_is_starting(root):
    (root / ".shardfeed").mkdir()
    with (root / ".shardfeed/wanted").open("w") as wanted:
        fcntl.flock(wanted, fcntl.LOCK_EX)
        assert (
            "`shardfeed serve` that is starting"
            in shardfeed("serve", root, "--idle-exit", 0).stderr
        )


def test_it_does_not_speak_to_systemd_for_the_trainer(root, monkeypatch):
    monkeypatch.setenv("NOTIFY_SOCKET", str(root / "notify"))
    next(tokens(root))
    assert "NOTIFY_SOCKET" not in psutil.Process(holder_of(root)).environ()


def test_a_long_log_is_set_aside_at_the_start(root):
    (root / ".shardfeed").mkdir()
    (root / ".shardfeed/daemon.log").write_bytes(b"." * (11 << 20))
    next(tokens(root))
    assert (root / ".shardfeed/daemon.log.1").stat().st_size == 11 << 20
    assert len(log_of(root)) < 1 << 20


def test_a_service_is_not_taken_over(root, serve):
    service = serve(root)
    for more in ([], ["--idle-exit", 5]):
        assert (
            f"in use by `shardfeed serve`, pid {service.process.pid}"
            in shardfeed("serve", root, *more).stderr
        )


def test_a_root_that_is_locked_on_this_host_means_wait(root):
    with held_lock(root, f"`shardfeed build`, pid 1 on {socket.gethostname()}") as lock:
        with pytest.raises(UnreachableError, match="Gave up after 4 s"):
            next(tokens(root, timeout=4))
        threading.Timer(2, lock.close).start()
        assert next(tokens(root))["tokens"].shape == (2, 9)


def test_a_root_that_is_held_from_another_host_is_an_error_at_once(root):
    with (
        held_lock(root, "`shardfeed serve`, pid 1 on data7"),
        pytest.raises(UnreachableError, match=r"pid 1 on data7.*tcp://HOST:PORT"),
    ):
        next(tokens(root, timeout=None))


def test_a_bad_configuration_is_an_error_at_once(root):
    with socket.create_server(("127.0.0.1", port := free_port())):
        root.configure(server={"bind": f"tcp://127.0.0.1:{port}"})
        with pytest.raises(UsageError, match=r"server\.bind: cannot listen"):
            next(tokens(root, timeout=None))
    root.configure(shards={"dtype": "float"})
    with pytest.raises(UsageError, match=r"shardfeed\.toml.*shards\.dtype"):
        next(tokens(root, timeout=None))
    with pytest.raises(UsageError, match="absent"):
        next(tokens(root / "absent", timeout=None))


def test_nothing_is_started_unless_it_is_asked_for(root, monkeypatch):
    with pytest.raises(UnreachableError, match="autostart=True"):
        Client(root, timeout=0.5).status()
    monkeypatch.setenv("SHARDFEED_AUTOSTART", "1")
    with pytest.raises(UnreachableError):
        Client(root, timeout=0.5, autostart=False).status()
    assert shardfeed("status", root, "--timeout", 0.5).returncode == 1
    assert not daemons_on(root)
    assert not (root / ".shardfeed").exists()


def test_autostart_needs_a_root_and_a_plain_value(root, monkeypatch):
    with pytest.raises(UsageError, match="needs a data root"):
        Client("tcp://127.0.0.1:1", autostart=True)
    monkeypatch.setenv("SHARDFEED_AUTOSTART", "yes please")
    with pytest.raises(UsageError, match="Set it to 1, or to 0"):
        Client(root)

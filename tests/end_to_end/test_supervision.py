"""The supervisor replaces its workers, holds its root alone, reloads, and talks to systemd."""

import os
import signal
import socket
from contextlib import suppress
from itertools import islice

import psutil
import pytest

from shardfeed import Client
from tests.support.batches import digests
from tests.support.building import build, mentions
from tests.support.daemon import free_port, is_running, notable, shardfeed, until, with_hook
from tests.support.root import Root, documents, val_of

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "hung"])
def test_every_worker_is_replaced(root, tcp, serve, how):
    root.configure(server={"hang_seconds": 4, "feeders": 2}).calibration()
    first = root.shard("a.bin", documents(1))
    daemon = serve(root)
    expected = digests(daemon.client.calibration("v6", 300))
    stream = Client(tcp).calibration("v6", 300, prefetch=2)
    start = digests(islice(stream, 3))
    victims = [pid for role in ("feeder", "watcher", "builder") for pid in daemon.workers(role)]
    for pid in victims:
        os.kill(pid, how)
    second = root.shard("b.bin", documents(2))
    assert start + digests(stream) == expected
    until(lambda: root.val == val_of(first, second))
    until(lambda: not any(map(is_running, victims)))


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGINT, signal.SIGKILL])
def test_workers_end_with_their_supervisor(root, serve, how):
    daemon = serve(root)
    workers = [worker["pid"] for worker in daemon.status()["workers"]]
    assert daemon.stop(how) == (-9 if how == signal.SIGKILL else 0)
    until(lambda: not any(map(is_running, workers)))
    assert len(workers) >= 3


def test_an_input_that_kills_its_builder_is_set_aside_until_it_changes(root, serve, tmp_path):
    # Stands in for a file that crashes a library: opening it kills any builder.
    (tmp_path / "sitecustomize.py").write_text(
        "import os, sys\n"
        "def hook(event, details):\n"
        "    if event == 'open' and 'poison' in str(details[0]) and os.path.getsize(details[0]) == 6:\n"
        "        os.kill(os.getpid(), 9)\n"
        "sys.addaudithook(hook)\n"
    )
    environment = {**os.environ, "PYTHONPATH": str(tmp_path)}
    root.shard("poison.bin", [[70, 80]])
    before, after = root.shard("a.bin", documents(1)), root.shard("z.bin", documents(2))
    result = shardfeed("build", root, env=environment)
    assert (result.returncode, root.val) == (1, val_of(before, after))
    daemon = serve(root, env=environment)
    assert mentions(daemon.problems(), "poison.bin", "SIGKILL", "set aside")
    cured = root.shard("poison.bin", documents(3))
    until(lambda: root.val == val_of(before, cured, after))
    assert daemon.log.count("while it read poison.bin") == 3
    until(lambda: daemon.status()["healthy"])


@pytest.mark.parametrize("command", ["serve", "build"])
def test_a_second_command_says_who_holds_the_root(shared, command):
    daemon = shared.serve()
    result = shardfeed(command, shared.root)
    assert result.returncode == 1
    assert mentions(result.stderr, "shardfeed serve", f"pid {daemon.process.pid}")
    assert daemon.status()["pid"] == daemon.process.pid


def test_reloading(root, serve):
    docs = root.shard("a.bin", documents(1))
    daemon, endpoint = serve(root), f"tcp://127.0.0.1:{free_port()}"
    root.configure(val={"docs_per_source": 2}, server={"bind": endpoint})
    daemon.reload()
    until(lambda: root.val == val_of(docs[:2]))
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for bind in ("nonsense", f"tcp://127.0.0.1:{taken.getsockname()[1]}"):
            root.configure(val={"docs_per_source": 3}, server={"bind": bind})
            daemon.reload()
            status = Client(endpoint).status()
            assert [problem["place"] for problem in status["problems"]] == ["server.bind"]
    more = root.shard("b.bin", documents(2))
    until(lambda: root.val == val_of(docs, more, per_source=2))
    root.configure(server={"bind": []})
    daemon.reload()
    until(lambda: root.val == val_of(docs, more, per_source=3) and daemon.status()["healthy"])


def test_a_restart_reads_only_what_changed(root, serve, tmp_path):
    root.calibration()
    docs = root.shard("a.bin", documents(1))
    build(root)
    more = root.shard("b.bin", documents(2))
    record = f"""
    if event == "open" and str(details[0]).endswith((".bin", ".npz", "_tokenize.txt")):
        with open({str(tmp_path / "opened")!r}, "a") as opened:
            print(os.path.basename(details[0]), file=opened)"""
    daemon = serve(root, env=with_hook(tmp_path, record))
    assert root.val == val_of(docs, more)
    assert set((tmp_path / "opened").read_text().split()) - {"val.bin"} == {"b.bin"}
    assert "warning" not in "".join(notable(daemon.log.splitlines()))


def test_the_supervisor_maps_no_input_and_loads_no_tokenizer(root, serve):
    root.calibration()
    root.shard("a.bin", documents(1))
    root.land("tokenizer/tokenizer.json", b"{}")
    maps = [one.path for one in psutil.Process(serve(root).process.pid).memory_maps()]
    assert [path for path in maps if str(root) in path or "tokenizers" in path] == []


def test_systemd_is_told(root, serve, tmp_path_factory):
    address, heard = str(tmp_path_factory.mktemp("n") / "notify"), []
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(address)
        systemd.setblocking(False)

        def has(word):
            with suppress(BlockingIOError):
                heard.extend(systemd.recv(4096).decode().split("\n"))
            return any(line.startswith(word) for line in heard)

        daemon = serve(
            root, env={**os.environ, "NOTIFY_SOCKET": address, "WATCHDOG_USEC": "4000000"}
        )
        until(lambda: has("READY=1") and has("STATUS=") and has("WATCHDOG=1"))
        heard.clear()
        daemon.reload()
        until(lambda: has("RELOADING=1") and has("READY=1"))
        daemon.stop()
        until(lambda: has("STOPPING=1"))


def test_a_deep_root(tmp_path, serve):
    root = Root(tmp_path / ("deep " * 30) / ("é" * 60))
    root.calibration(samples=5)
    serve(root)
    assert len(next(Client(root, shortcut=False).calibration("v6"))["idx"]) == 5

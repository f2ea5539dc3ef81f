"""The daemon outlasts a volume that hangs or fails, and says which it is."""

import signal
from contextlib import ExitStack

import pytest

from shardfeed import Client
from tests.support import tokenizers
from tests.support.batches import digests
from tests.support.building import mentions
from tests.support.daemon import notable, until
from tests.support.hung_volume import Volume
from tests.support.root import documents, val_of
from tests.support.wire import Wire

pytestmark = pytest.mark.slow

TOKENS = {"kind": "tokens", "seq_len": 8, "batch_size": 2, "seed": 0, "refresh_windows": 64}
STREAM_THREADS = 32


@pytest.fixture
def endpoint(root, tmp_path_factory):
    """Puts the state folder, and so the socket, outside the root."""
    state = tmp_path_factory.mktemp("state")
    root.configure(
        server={"state_dir": str(state), "hang_seconds": 6, "feeders": 1},
        val={"docs_per_source": 2},
    )
    return f"ipc://{state}/daemon.sock"


def hung(client):
    """The file that does not answer, by job."""
    problems = client.status()["problems"]
    return {one["job"]: one["file"] for one in problems if "may be hung" in one["cause"]}


def read_stored(endpoint, run=None):
    with Client(endpoint, shortcut=False) as client:
        streams = client.calibration("v6", 300, run=run), client.validation(8, 2, run=run)
        return [digests(stream) for stream in streams]


def test_a_hung_root(root, endpoint, serve, tmp_path):
    volume, client = Volume(root.path, tmp_path / "hook"), Client(endpoint)
    first = root.shard("a.bin", documents(1, 40))
    root.calibration(samples=30)
    tokenizers.save(root, tokenizers.byte_level())
    daemon = serve(root, env=volume.environment)
    until(lambda: client.status()["jobs"]["bpe"]["version"])
    expected, (feeder,) = read_stored(endpoint), daemon.workers("feeder")
    corpus, first_set = daemon.corpus()["snapshot"], daemon.snapshot()

    volume.hang()
    jobs = {"server", "text", "val", "bpe", "encoder", "sets", "calibration"}
    until(lambda: hung(client).keys() == jobs)
    assert hung(client)["server"] == str(root)
    assert not client.status()["healthy"]
    with ExitStack() as stack:
        wires = [stack.enter_context(Wire(endpoint)) for _ in range(STREAM_THREADS + 8)]
        for wire in wires:
            wire.subscribe(corpus, 1, TOKENS)
        until(lambda: volume.blocked_threads(feeder) >= STREAM_THREADS)
        root.configure(val={"docs_per_source": 3})
        daemon.process.send_signal(signal.SIGHUP)
        until(lambda: volume.blocked_threads(daemon.process.pid) == 2, what="the reload to hang")
        assert read_stored(endpoint) == read_stored(endpoint, "a new run") == expected
        for name in ("val.bin", "tokenizer.bpe.bin"):
            client.fetch(name, tmp_path)
            assert (tmp_path / name).read_bytes() == (root / name).read_bytes()

        second = root.shard("b.bin", documents(2))
        root.calibration(seed=1, samples=30)
        volume.recover()
        for wire in wires:
            assert [wire.receive()[0]["type"] for _ in range(2)] == ["opened", "batch"]
    until(lambda: root.val == val_of(first, second, per_source=3))
    until(lambda: daemon.snapshot() != first_set and not daemon.problems())
    assert daemon.workers("feeder") == [feeder]

    volume.hang()
    until(lambda: "server" in hung(client))
    assert daemon.stop() == 0


def test_a_hung_shards_folder_stops_no_other_job(root, endpoint, serve, tmp_path):
    volume, client = Volume(root / "tokenized", tmp_path / "hook"), Client(endpoint)
    first = root.shard("a.bin", documents(1))
    root.calibration(samples=30)
    daemon = serve(root, env=volume.environment)
    until(lambda: root.val and daemon.snapshot())
    expected = read_stored(endpoint)
    daemon.stop()

    volume.hang()
    daemon.start()
    assert hung(client) == {"val": "tokenized"}
    assert read_stored(endpoint) == expected
    root.configure(calibration={"dim": 4})
    daemon.reload()
    until(lambda: [one["width"] for one in client.status()["sets"]] == [4])

    second = root.shard("b.bin", documents(2))
    volume.recover()
    until(lambda: root.val == val_of(first, second, per_source=2) and not daemon.problems())


def test_shards_land_while_the_volume_of_val_hangs(root, endpoint, serve, tmp_path):
    (folder := tmp_path / "outputs").mkdir()
    volume, client = Volume(folder, tmp_path / "hook"), Client(endpoint)
    first = root.configure(val={"path": str(folder / "val.bin")}).shard("a.bin", documents(1))
    daemon = serve(root, env=volume.environment)

    volume.hang()
    second = root.shard("b.bin", documents(2))
    until(lambda: daemon.corpus()["shards"] == 2 and hung(client))
    assert hung(client) == {"val": str(folder / "val.bin")}
    assert (folder / "val.bin").read_bytes() == val_of(first, per_source=2)
    volume.recover()
    until(lambda: (folder / "val.bin").read_bytes() == val_of(first, second, per_source=2))


@pytest.mark.parametrize("state_in_root", [True, False], ids=["state in it", "state elsewhere"])
def test_an_error_from_the_root_is_a_problem_until_it_is_back(
    root, tcp, serve, tmp_path, state_in_root
):
    if not state_in_root:
        root.configure(server={"state_dir": str(tmp_path / "state")})
    first = root.shard("a.bin", documents(1))
    daemon, client = serve(root), Client(tcp)

    def problems():
        return "\n".join(notable(problem["message"] for problem in client.status()["problems"]))

    until(lambda: root.val)
    aside = root.path.rename(tmp_path / "aside")
    root.path.symlink_to(root.path)  # a loop stands in for EIO and ESTALE
    until(lambda: mentions(problems(), str(root), "cannot be reached", "symbolic links"))
    root.path.unlink()
    aside.rename(root)
    second = root.shard("b.bin", documents(2))
    until(lambda: root.val == val_of(first, second) and not problems())
    assert client.status()["pid"] == daemon.process.pid

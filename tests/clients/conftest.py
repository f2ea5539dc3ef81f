from contextlib import ExitStack, closing
from types import SimpleNamespace

import pytest

from shardfeed import Client
from tests.support.daemon import free_port, serving
from tests.support.root import Root
from tests.support.scripted import ScriptedDaemon


@pytest.fixture(scope="session")
def served(tmp_path_factory):
    """One daemon for all the tests that change no file."""
    tcp = f"tcp://127.0.0.1:{free_port()}"
    root = Root(tmp_path_factory.mktemp("served"))
    root.configure(server={"bind": tcp}, val={"docs_per_source": 2})
    root.configure(shards={"dtype": "uint32", "separator": 4})
    sets = {
        "v6": root.calibration("v6", seed=1, samples=150),
        "v7": root.calibration("v7", seed=2, samples=3),
        "wide": root.calibration("wide", seed=3, samples=600, width=700),
    }
    shards = [root.numbered_shard(f"{n}.bin", n, size) for n, size in enumerate([700, 333, 60])]
    with serving(root) as daemon:
        yield SimpleNamespace(root=root, tcp=tcp, sets=sets, shards=shards, daemon=daemon)


@pytest.fixture(params=["shortcut", "socket", "tcp"])
def client(request, served):
    target = served.tcp if request.param == "tcp" else served.root
    with Client(target, shortcut=request.param == "shortcut") as client:
        yield client


@pytest.fixture
def scripted():
    """Starts scripted daemons, and stops them after the test."""
    with ExitStack() as stack:
        yield lambda *arguments: stack.enter_context(closing(ScriptedDaemon(*arguments)))

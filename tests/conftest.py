import os
from contextlib import ExitStack

import pytest
from hypothesis import HealthCheck, settings

from tests.support.daemon import Daemon, free_port
from tests.support.root import Root

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
pytest.register_assert_rewrite("tests.support.batches")
for name in [name for name in os.environ if name.startswith("SHARDFEED_") or name == "WORLD_SIZE"]:
    del os.environ[name]


@pytest.fixture
def root(tmp_path):
    return Root(tmp_path / "data").configure(watch={"settle_seconds": 0.05, "rescan_seconds": 0.5})


@pytest.fixture
def tcp(root):
    """A loopback endpoint that `root` is configured to serve."""
    endpoint = f"tcp://127.0.0.1:{free_port()}"
    root.configure(server={"bind": [endpoint]})
    return endpoint


@pytest.fixture
def serve():
    """Starts daemons, and stops them after the test. None may have logged a traceback."""
    daemons = []
    with ExitStack() as stack:

        def start(root, **options):
            daemons.append(stack.enter_context(Daemon(root, **options)))
            return daemons[-1]

        yield start
        for daemon in daemons:
            print(daemon.log)
            assert "Traceback" not in daemon.log

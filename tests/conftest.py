import os
from contextlib import ExitStack

import pytest
from hypothesis import HealthCheck, settings

from tests.support import daemon
from tests.support.autostarted import stop_daemons_on
from tests.support.clock import Clock
from tests.support.daemon import free_port, serving
from tests.support.exclusive import ExclusiveTests, is_exclusive
from tests.support.root import QUICK_WATCH, Root

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
pytest.register_assert_rewrite("tests.support.batches")
_LAUNCH_VARIABLES = (
    "SHARDFEED_",
    "WORLD_SIZE",
    "SLURM_",
    "OMPI_",
    "PMI",
    "MPI_",
    "MV2_",
    "PALS_",
    "MLX_",
)
for name in [name for name in os.environ if name.startswith(_LAUNCH_VARIABLES)]:
    del os.environ[name]
# On a busy machine torch's threads spin for each other, and a tiny model trains many times slower.
os.environ["OMP_NUM_THREADS"] = "1"
_LONGEST_FIRST = (
    "tests/end_to_end/test_model.py",
    "tests/manual/test_tutorials.py",
    "tests/frameworks/",
    "tests/end_to_end/",
    "tests/stored/",
)


def pytest_configure(config):
    # pytest-xdist would start with the files that have the most tests, which are the quick ones.
    config.option.loadscopereorder = False
    if hasattr(config, "workerinput"):
        config.pluginmanager.register(ExclusiveTests(config))


def pytest_collection_modifyitems(config, items):
    """Have pytest-xdist hand out the long files early, so that no worker is left alone at the end.

    Exclusive tests come before all others. Later, each would keep workers idle until a long test ended.
    """
    if not hasattr(config, "workerinput"):
        return
    exclusive_files = {item.path for item in items if is_exclusive(item)}

    def order(item):
        is_elsewhere = [not item.nodeid.startswith(prefix) for prefix in _LONGEST_FIRST]
        return item.path not in exclusive_files, is_elsewhere

    items.sort(key=order)


def pytest_xdist_auto_num_workers():
    """`-n auto` starts three workers for two cores, since tests spend much of their time waiting."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores * 3 // 2, 12)


def pytest_runtest_setup(item):
    daemon.is_in_quick_test = item.get_closest_marker("slow") is None


@pytest.fixture
def root(tmp_path):
    return Root(tmp_path / "data").configure(watch=QUICK_WATCH)


@pytest.fixture
def tcp(root):
    """A loopback endpoint that `root` is configured to serve."""
    endpoint = f"tcp://127.0.0.1:{free_port()}"
    root.configure(server={"bind": [endpoint]})
    return endpoint


@pytest.fixture
def serve():
    """Starts daemons, and stops them after the test. Pass `tracebacks=True` if one may log any."""
    with ExitStack() as stack:
        yield lambda root, **options: stack.enter_context(serving(root, **options))


@pytest.fixture
def autostarts(root):
    """Stops the daemons that the test's clients start on `root`."""
    yield
    stop_daemons_on(root)


@pytest.fixture
def clock():
    return Clock()

import itertools
from contextlib import closing

import pytest

from tests.support.shared_daemon import SharedDaemon

_run_numbers = itertools.count()


@pytest.fixture
def root(root):
    """Each feeder is an interpreter to start, so a test that needs several asks for them."""
    return root.configure(server={"feeders": 1})


@pytest.fixture(scope="module")
def daemon_of_the_file(tmp_path_factory):
    with closing(SharedDaemon(tmp_path_factory.mktemp("shared") / "data")) as daemon:
        yield daemon
        logged_before = len(daemon.log)
        daemon.stop()
        assert "Traceback" not in daemon.log[logged_before:], "the daemon logged a traceback"


@pytest.fixture
def shared(daemon_of_the_file):
    """The daemon that this file's tests share. Fill `shared.root`, and then call `shared.serve()`."""
    daemon = daemon_of_the_file
    daemon.clear()
    logged_before = len(daemon.log)
    yield daemon
    print(log := daemon.log[logged_before:])
    assert "Traceback" not in log, "the daemon logged a traceback"


@pytest.fixture
def run():
    """A run name that no other test uses, since pins outlast a test on a shared daemon."""
    return f"job{next(_run_numbers)}"

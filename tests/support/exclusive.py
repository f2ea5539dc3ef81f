"""A pytest plugin: while one pytest-xdist worker runs an exclusive test, the others wait."""

import fcntl
from pathlib import Path

import pytest

EXCLUSIVE = (
    # These give a process up after one or two seconds of silence, which a busy machine can cause.
    "tests/clients/test_slow_link.py::",
    "tests/end_to_end/test_failing_builders.py::test_builders_that_are_slow_to_start_get_there",
    # These keep every core busy, so another test's daemon could be silent for 2.5 s.
    "tests/end_to_end/test_many_ranks.py::",
    "tests/end_to_end/test_soak.py::",
)
"""How the ids of the exclusive tests begin. All other workers stand idle for them, so keep them few."""


def is_exclusive(item):
    return item is not None and item.nodeid.startswith(EXCLUSIVE)


class ExclusiveTests:
    """Each test holds a lock that all the workers share: most tests together, and a few alone."""

    def __init__(self, config):
        folder = Path(config.option.basetemp).parent  # pytest-xdist gives each worker a subfolder
        self._queue = (folder / "queue.lock").open("a")
        self._lock = (folder / "machine.lock").open("a")
        self._is_held = False

    @pytest.hookimpl(wrapper=True, tryfirst=True)  # so that the wait is outside the test's timeout
    def pytest_runtest_protocol(self, item, nextitem):
        if not self._is_held:
            self._acquire(fcntl.LOCK_EX if is_exclusive(item) else fcntl.LOCK_SH)
        try:
            return (yield)
        finally:
            self._is_held = is_exclusive(item) and is_exclusive(nextitem)
            if not self._is_held:
                fcntl.flock(self._lock, fcntl.LOCK_UN)

    def pytest_unconfigure(self):
        self._queue.close()
        self._lock.close()

    def _acquire(self, mode):
        # flock lets shared holders overtake a waiting exclusive one for ever, so all queue first.
        fcntl.flock(self._queue, fcntl.LOCK_EX)
        fcntl.flock(self._lock, mode)
        fcntl.flock(self._queue, fcntl.LOCK_UN)

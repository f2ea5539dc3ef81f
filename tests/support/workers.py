"""A stand-in for a worker's process, for the tests of slots and runners."""

import itertools
from types import SimpleNamespace

HANG_SECONDS = 10
_pids = itertools.count(1 << 23)  # past any real pid, since scratch files are named by theirs


class Process:
    """What a slot needs of a worker. The test plays the worker's part."""

    def __init__(self, role):
        self.pid, self.inbox, self.has_ended = next(_pids), [], False
        self.link = SimpleNamespace(send=self.inbox.append)

    def end(self):
        self.has_ended = True
        return "was killed by SIGKILL"

"""The ways to read one root's data: by shortcut or TCP, from this checkout or from a release."""

import json
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from tests.support.daemon import Daemon, command_of, until
from tests.support.root import Root
from tests.tools.benchmarks.measuring import consume
from tests.tools.benchmarks.workloads import bind_tcp

OURS = "same host", "TCP"


class ReleasedDaemon(Daemon):
    """This checkout's client cannot talk to a release's daemon, so the release's command asks it."""

    def start(self):
        self.launch()
        until(self.status, what="the release's daemon")
        self.settle()
        return self

    def status(self):
        assert self.process.poll() is None, self.log
        command = [*self._command, "status", str(self.root), "--json"]
        return json.loads(subprocess.run(command, capture_output=True).stdout or "null")


class Way(NamedTuple):
    root: Root
    target: Root | str
    python: str = sys.executable
    """Runs both the daemon and its clients, which must be of one release."""

    def daemon(self):
        kind = Daemon if self.python == sys.executable else ReleasedDaemon
        return kind(self.root, command_of(self.python))

    def consume(self):
        return consume("shardfeed", self.target, python=self.python)


def ways_to(root, release, **settings):
    """This checkout's two ways, and two more if `release` is the path of a release's Python.

    The release's daemon gets a root beside `root`, which has `settings` and reads the same files.
    """
    ways = {"same host": Way(root, root), "TCP": Way(root, bind_tcp(root))}
    if release:
        old_root = Root(f"{root}-released").configure(**settings)
        old_root.configure(shards={"dir": str(root / "tokenized")}, calibration={"dir": str(root)})
        ways["released, same host"] = Way(old_root, old_root, release)
        ways["released, TCP"] = Way(old_root, bind_tcp(old_root), release)
    return ways


@contextmanager
def daemons(ways):
    """Runs the daemon of each root in `ways`, and yields this checkout's."""
    with ExitStack() as stack:
        if released := ways.get("released, same host"):
            stack.enter_context(released.daemon())
        yield stack.enter_context(ways["same host"].daemon())

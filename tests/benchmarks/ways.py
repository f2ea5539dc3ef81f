"""The four ways to read one root's data: from this commit or the released one, by shortcut or TCP."""

from contextlib import contextmanager
from typing import NamedTuple

from tests.benchmarks.measuring import consume, released
from tests.benchmarks.workloads import bind_tcp
from tests.support.daemon import Daemon
from tests.support.released import CURRENT, Installation
from tests.support.root import Root

OURS = "same host", "TCP"


class Way(NamedTuple):
    root: Root
    target: Root | str
    installation: Installation

    def daemon(self):
        return Daemon(self.root, self.installation.command)

    def consume(self):
        return consume("shardfeed", self.target, python=self.installation.python)


def ways_to(root, **settings):
    """The released daemon gets a root beside `root`, which has `settings` and reads the same files."""
    old_root = Root(f"{root}-released").configure(**settings)
    old_root.configure(shards={"dir": str(root / "tokenized")}, calibration={"dir": str(root)})
    return {
        "same host": Way(root, root, CURRENT),
        "released, same host": Way(old_root, old_root, released()),
        "TCP": Way(root, bind_tcp(root), CURRENT),
        "released, TCP": Way(old_root, bind_tcp(old_root), released()),
    }


@contextmanager
def both_daemons(ways):
    """Yields the current one."""
    with ways["same host"].daemon() as daemon, ways["released, same host"].daemon():
        yield daemon

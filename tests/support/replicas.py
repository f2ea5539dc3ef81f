"""Further daemons on copies of a root."""

import shutil

from tests.support.daemon import free_port
from tests.support.root import Root


def replica_of(root, serve, name="replica"):
    """Start a daemon on a copy of `root`, and return it. Its `endpoint` is on loopback."""
    replica, endpoint = Root(root.path.with_name(name)), f"tcp://127.0.0.1:{free_port()}"
    shutil.copytree(root, replica, dirs_exist_ok=True, ignore=shutil.ignore_patterns(".*"))
    replica.configure(**root.sections).configure(server={"bind": endpoint})
    daemon = serve(replica)
    daemon.endpoint = endpoint
    return daemon

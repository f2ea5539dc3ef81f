"""Where every worker starts: `python -m` this module, with a role, a descriptor and a parent."""

import ctypes
import importlib
import os
import signal
import socket
import sys
import threading
import time
import traceback

from shardfeed.daemon.processes.link import Link
from shardfeed.daemon.processes.pool import collect_seldom

_MODULES = {
    "builder": "shardfeed.daemon.building.builder",
    "feeder": "shardfeed.daemon.feeder.loop",
    "watcher": "shardfeed.daemon.watching.watcher",
}
_PR_SET_PDEATHSIG = 1


def _end_with(parent: int) -> None:
    """Die when the supervisor does, even in the middle of a build."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(1)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def main(role: str, descriptor: str, parent: str) -> None:
    _end_with(int(parent))
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    link = Link(socket.socket(fileno=int(descriptor)))
    try:
        module = importlib.import_module(_MODULES[role])
        collect_seldom()
        module.run(link)
    except EOFError:
        os._exit(0)
    except Exception:
        traceback.print_exc()
    # Not a return, which would wait for threads.
    os._exit(1)


if __name__ == "__main__":
    main(*sys.argv[1:])

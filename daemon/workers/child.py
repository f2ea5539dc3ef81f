"""The entry point of every worker, which the supervisor runs with `python -m`.

The arguments are the worker's role, its module, the descriptor of its link, and the supervisor's pid.
The module's `run(link, progress)` does the work.
"""

import ctypes
import importlib
import os
import signal
import socket
import sys
import threading
import time

from shardfeed.daemon.problems import log_traceback
from shardfeed.daemon.workers.heartbeat import Progress
from shardfeed.daemon.workers.link import Link
from shardfeed.daemon.workers.process import collect_seldom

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


def main(module: str, descriptor: str, parent: str) -> None:
    _end_with(int(parent))
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    link = Link(socket.socket(fileno=int(descriptor)))
    try:
        run = importlib.import_module(module).run
        collect_seldom()
        progress = Progress(link.send_now)
        threading.Thread(target=progress.beat_for_ever, daemon=True).start()
        run(link, progress)
    except EOFError:
        os._exit(0)
    except Exception:
        log_traceback()
    # A plain return would wait for the worker's threads.
    os._exit(1)


if __name__ == "__main__":
    main(*sys.argv[2:])  # the first argument, the role, is there only for `ps`

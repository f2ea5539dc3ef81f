"""Checking that the root, the state folder and the socket are still there, in a background thread."""

import os
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from shardfeed.daemon.build.health import OwnProblems
from shardfeed.daemon.config.schema import Config
from shardfeed.daemon.problems import Problem, error, hung_volume
from shardfeed.daemon.store.folder import StateFolder
from shardfeed.daemon.supervisor.listeners import LocalSocket
from shardfeed.daemon.supervisor.wakeups import BackgroundCall

_GOES_ON = "the daemon goes on when it is back"


class RootCheck(NamedTuple):
    problem: Problem | None = None
    state_is_gone: bool = False
    """Whether the root is there, but this daemon's state folder is not."""
    socket_is_gone: bool = False
    root_is_gone: bool = False


class RootChecker:
    """Runs one check at a time in the background, and reports a root that is gone or that hangs."""

    def __init__(
        self, folder: StateFolder, problems: OwnProblems, wake: Callable[[], None]
    ) -> None:
        self._folder, self._problems, self._wake = folder, problems, wake
        self._checking: BackgroundCall[RootCheck] | None = None

    def start(self, config: Config, socket: LocalSocket) -> None:
        """Begin a check, unless one is still running. If that one has taken too long, report a hang."""
        if self._checking is None:
            check = partial(_check_root, config.root, self._folder, socket)
            self._checking = BackgroundCall(check, self._wake)
        elif time.monotonic() - self._checking.started > config.server.hung_volume_seconds:
            self._problems.report("root", hung_volume(config.root))

    def finished(self) -> RootCheck | None:
        """Return the result of a check that has just ended."""
        if not (self._checking and self._checking.future.done()):
            return None
        check, self._checking = self._checking.future.result(), None
        return check


def _check_root(root: Path, folder: StateFolder, socket: LocalSocket) -> RootCheck:
    """Return what is missing. If nothing is, also put back the root's pointer to the socket."""
    state_problem = None
    try:
        state_is_gone = folder.is_gone()
    except OSError as failure:
        state_is_gone, state_problem = False, _unreadable(folder.path, "state folder", failure)
    try:
        os.stat(f"{root}/")  # the slash makes it an error if this is no folder
    except (FileNotFoundError, NotADirectoryError):
        return RootCheck(
            error(root, "the root is gone", f"Put it back; {_GOES_ON}"), root_is_gone=True
        )
    except OSError as failure:
        return RootCheck(_unreadable(root, "root", failure))
    if state_problem or state_is_gone:
        return RootCheck(state_problem, state_is_gone)
    if not socket.is_in_place():
        return RootCheck(socket_is_gone=True)
    socket.write_pointer(root)
    return RootCheck()


def _unreadable(path: Path, what: str, failure: OSError) -> Problem:
    cause = f"the {what} cannot be reached ({failure.strerror})"
    return error(path, cause, f"Check its volume and permissions; {_GOES_ON}")

"""Problems, which are what the daemon tells users about their files, and the errors that carry them."""

import errno
import os
import sys
import traceback
from typing import Literal, NamedTuple

from shardfeed.protocol.text import printable

PathLike = str | os.PathLike[str]


class Problem(NamedTuple):
    """Something that a user should know about a file, with its cause and its remedy."""

    level: Literal["error", "warning"]
    file: str
    place: str
    """Where in the file the problem is, such as a line or a key. It may be empty."""
    cause: str
    remedy: str

    def __str__(self) -> str:
        where = f"{self.file}, {self.place}" if self.place else self.file
        return f"{where}: {self.cause}. {self.remedy}."

    def named_from(self, root: PathLike) -> "Problem":
        """Return the problem with its file's path made relative to the root, if it lies there."""
        return self._replace(file=self.file.removeprefix(f"{os.fspath(root)}/"))


def error(file: PathLike, cause: str, remedy: str, place: str = "") -> Problem:
    return Problem("error", os.fspath(file), place, cause, remedy)


def warning(file: PathLike, cause: str, remedy: str, place: str = "") -> Problem:
    return Problem("warning", os.fspath(file), place, cause, remedy)


class ProblemError(Exception):
    """Something that a user must put right. It is shown without a traceback."""

    def __init__(self, file: PathLike, cause: str, remedy: str, place: str = "") -> None:
        super().__init__(file, cause, remedy, place)
        self.problem = error(file, cause, remedy, place)

    def __str__(self) -> str:
        return str(self.problem)


class InputError(ProblemError):
    """An input is bad, and stays rejected until it changes."""


class TransientError(ProblemError):
    """A build failed for a reason that may pass without any input changing."""


class ConfigError(ProblemError):
    """The configuration, or the way a command was called, is wrong."""


class InputChangedError(Exception):
    """An input changed while it was being read."""


def problem_of(failure: ProblemError | OSError, file: PathLike) -> Problem:
    """Return the problem that a failure stands for. `file` is blamed if the failure names no file."""
    if isinstance(failure, ProblemError):
        return failure.problem
    if isinstance(failure, PermissionError):
        remedy = "Give the user that runs shardfeed access to it"
    elif failure.errno in (errno.ENOSPC, errno.EDQUOT):
        remedy = "Free some space, or lower server.retention_days"
    else:
        remedy = "Check the path and its volume"
    where = failure.filename2 or failure.filename
    named = os.fsdecode(where) if isinstance(where, str | bytes | os.PathLike) else file
    return error(named, failure.strerror or str(failure), remedy)


def missing_folder(config_file: PathLike, key: str, folder: PathLike) -> Problem:
    """Return the warning that the configuration's `key` names a folder that is not there."""
    cause = f"the folder {folder} does not exist"
    return warning(config_file, cause, "Correct the path, or mount its volume", key)


def hung_volume(file: PathLike) -> Problem:
    cause = "it does not answer, so its volume may be hung"
    return error(file, cause, "Check the mount; what is in the store stays in service")


def log_traceback() -> None:
    """Write the current exception's traceback to a worker's log, which is standard error."""
    lines = traceback.format_exc().splitlines()
    print(*map(printable, lines), sep="\n", file=sys.stderr, flush=True)

"""Gates: the modes of input files, and of the folders above them, that keep some users out."""

import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple

from shardfeed.protocol.files import EVERYONE, Audience, audience_of


class Gate(NamedTuple):
    folder: str | None
    """The folder's real path. None stands for the files' own modes, so that many are one gate."""
    audience: Audience
    """The users whom the gate lets through."""


class GateFinder:
    """Collects the gates of the inputs that one scan meets. It examines each folder once."""

    def __init__(self) -> None:
        self.gates: set[Gate] = set()
        self._named: set[str] = set()
        self._examined: set[str] = set()

    def add(self, path: str, status: os.stat_result, is_link: bool) -> None:
        """Note the gates of one input. A scan calls this for every file, so it must usually be cheap."""
        if (audience := audience_of(status)) is not EVERYONE:
            self.gates.add(Gate(None, audience))
        folder = (os.path.realpath(path) if is_link else path).rpartition("/")[0]
        if folder not in self._named:
            self._named.add(folder)
            self._climb(os.path.realpath(folder or "/"))

    def _climb(self, folder: str) -> None:
        """Note the gates of a folder and of all the folders above it."""
        while folder not in self._examined:
            self._examined.add(folder)
            with suppress(OSError):  # it has just gone, and the input with it
                if (audience := audience_of(os.stat(folder))) is not EVERYONE:
                    self.gates.add(Gate(folder, audience))
            folder = os.path.dirname(folder)


def audience_past(gates: Iterable[Gate], outputs: Sequence[str]) -> Audience:
    """Return who may read the files at the real paths `outputs`, if their inputs lie behind `gates`.

    A folder that is above the outputs too keeps the same users from both, and so does not count.
    """
    audience = EVERYONE
    for folder, admitted in gates:
        if folder is None or not all(output.startswith(f"{folder}/") for output in outputs):
            audience &= admitted
    return audience

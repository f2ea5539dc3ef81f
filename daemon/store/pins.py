"""Pins: which snapshot each epoch or round of a run reads.

Pins cannot be rebuilt from the inputs, so they are kept apart from the catalog, in one
append-only file for each run and settings. They are never removed: a pin whose snapshot is gone
must give an error, not other data.
"""

import functools
import json
import os
import zlib
from pathlib import Path
from typing import Any

from shardfeed.daemon.files import sync_data, write_at
from shardfeed.protocol.atomic import sync_folder
from shardfeed.protocol.errors import NotReadyError, SnapshotGoneError
from shardfeed.protocol.objects import digest_of

_OPEN_JOURNALS = 64
# A journal is padded with zeros. A pin then seldom changes its size, and so its sync need not
# wait for the file system's own journal, which a large build keeps busy.
_ROOM_BYTES = 1 << 14
Place = tuple[int, int]
"""An epoch and a round."""


class Pins:
    def __init__(self, state_dir: Path) -> None:
        self._folder = state_dir / "pins"
        self._journal_at = functools.lru_cache(_OPEN_JOURNALS)(Journal)

    def of(self, run: str, settings: dict[str, Any]) -> "Journal":
        name = digest_of(json.dumps([run, settings], sort_keys=True).encode())
        return self._journal_at(self._folder / name)


class Journal:
    """Lines of `EPOCH ROUND SNAPSHOT CRC32`. An unfinished last line was never promised to anyone."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._pins: dict[Place, str] = {}
        try:
            data = path.read_bytes()
        except FileNotFoundError:
            data = b""
        self._end = data.rfind(b"\n") + 1
        self._damaged = False
        for line in data[: self._end].splitlines():
            text = line.rpartition(b" ")[0]
            if _line(text) == line + b"\n":
                epoch, round_, snapshot = text.decode().split()
                self._pins[int(epoch), int(round_)] = snapshot
            else:
                self._damaged = True

    def get(self, place: Place) -> str | None:
        if self._damaged and place not in self._pins:
            raise SnapshotGoneError(
                f"The pins of this run are damaged ({self._path} on the daemon's host), so its "
                "ranks might not agree on the data. Load the state under a new run name."
            )
        return self._pins.get(place)

    def pin(self, place: Place, snapshot: str) -> None:
        try:
            self._path.parent.mkdir(exist_ok=True)
            descriptor = os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o666)
            try:
                # If the file was removed meanwhile, it gets back what is known.
                first = os.fstat(descriptor).st_size < self._end
                pins = {**self._pins, place: snapshot} if first else {place: snapshot}
                lines = [_line(f"{e} {r} {name}".encode()) for (e, r), name in pins.items()]
                end = write_at(descriptor, b"".join(lines), 0 if first else self._end)
                write_at(descriptor, bytes(-end % _ROOM_BYTES), end)
                sync_data(descriptor)
            finally:
                os.close(descriptor)
            if first or not self._end:
                sync_folder(self._path.parent)
                sync_folder(self._path.parent.parent)
        except OSError as failure:
            raise NotReadyError(
                f"The daemon cannot record this run's pin: {failure.strerror}. "
                "Check the disk that holds its state folder."
            ) from None
        self._end = end
        self._pins[place] = snapshot


def _line(text: bytes) -> bytes:
    return b"%s %08x\n" % (text, zlib.crc32(text))

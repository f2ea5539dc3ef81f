"""Pins: which snapshot each epoch or round of a run reads.

Pins cannot be rebuilt from the inputs, so they are kept apart from the catalog, in one
append-only **journal** for each run and settings. They are never removed: a pin whose snapshot is
gone must give an error, not other data.

A pin may have an attachment, in a file beside the journal: a line with its format and digest, then
its bytes.

A journal has a random identity. A rank carries it, with the number of pins that it has seen there,
as its **receipt**. So a rank can tell when the pins that its job was following have been lost.
"""

import functools
import json
import os
import secrets
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from shardfeed.daemon.file_io import write_at
from shardfeed.daemon.store.folder import FOLDER_MODE
from shardfeed.protocol.errors import NotReadyError, SnapshotGoneError
from shardfeed.protocol.files import sync_folder, sync_to_disk, written_whole
from shardfeed.protocol.objects import digest_of

_OPEN_JOURNALS = 1024  # the journal of each open stream is looked at every second
# A journal is padded with zeros. A pin then seldom changes its size, and so its sync need not
# wait for the file system's own journal, which a large build keeps busy.
_PADDING_BYTES = 1 << 14
SegmentId = tuple[int, int]
"""An epoch and a round."""
_IDENTITY: SegmentId = -1, 0  # a journal's identity is kept as a pin at this impossible segment
_ATTACHMENT_FORMAT = b"1"


class Pin(NamedTuple):
    snapshot: str
    attachment: bytes = b""
    """Data from the moment of pinning that must last as long as the pin, such as a corpus."""


class Pins:
    def __init__(self, state_dir: Path) -> None:
        self._folder = state_dir / "pins"
        self._journal_at = functools.lru_cache(_OPEN_JOURNALS)(Journal)

    def of(self, run: str, settings: dict[str, Any]) -> "Journal":
        """Return the journal of this run and pin key. It has no file until something is written."""
        name = digest_of(json.dumps([run, settings], sort_keys=True).encode())
        return self._journal_at(self._folder / name)


class Journal:
    """The pins of one run and pin key, as lines of `EPOCH ROUND SNAPSHOT CRC32`.

    An unfinished last line is ignored, since no trainer was ever told of that pin.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._pins: dict[SegmentId, str] = {}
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
        self._last_segments: dict[str, SegmentId] = {}
        """For each snapshot, the last segment at which it is pinned."""
        self._note_segments(self._pins)

    def get(self, segment: SegmentId) -> str | None:
        """Return the segment's snapshot, or None. Raise if a damaged line may have held its pin."""
        if self._damaged and segment not in self._pins:
            raise self._damage()
        return self._pins.get(segment)

    def snapshots(self, since: SegmentId = (0, 0)) -> list[str]:
        """Return each snapshot that is pinned at the segment `since` or a later one, once."""
        return [name for name, segment in self._last_segments.items() if segment >= since]

    def attachment(self, segment: SegmentId) -> bytes:
        try:
            header, newline, attachment = (
                self._attachment_path(segment).read_bytes().partition(b"\n")
            )
        except FileNotFoundError:
            return b""
        if header + newline != _attachment_header(attachment):
            raise self._damage()
        return attachment

    def pin(self, segment: SegmentId, snapshot: str, attachment: bytes = b"") -> None:
        """Record a pin, and return once it is on disk."""
        with self._writing():
            if attachment:
                with written_whole(self._attachment_path(segment), durable=True) as file:
                    file.write(_attachment_header(attachment) + attachment)
            self._append({segment: snapshot})

    def receipt(self) -> str:
        """Return a receipt for the pins as they are now. A new journal is given its identity first."""
        if _IDENTITY not in self._pins:
            with self._writing():
                self._append({})
        return f"{self._pins[_IDENTITY]}:{len(self._pins)}"

    def holds(self, receipt: str) -> bool:
        """Return whether every pin that was here when `receipt` was given is still here."""
        identity, _, count = receipt.partition(":")
        is_same = identity == self._pins.get(_IDENTITY)
        return is_same and count.isdecimal() and int(count) <= len(self._pins)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            self._path.parent.mkdir(FOLDER_MODE, exist_ok=True)
            yield
        except OSError as failure:
            raise NotReadyError(
                f"The daemon cannot record this run's pin: {failure.strerror}. "
                "Check the disk that holds its state folder."
            ) from None

    def _append(self, new: dict[SegmentId, str]) -> None:
        if _IDENTITY not in self._pins:
            new = {_IDENTITY: secrets.token_hex(8), **new}
        descriptor = os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o666)
        try:
            # If the file was removed meanwhile, all the pins in memory are written again.
            was_removed = os.fstat(descriptor).st_size < self._end
            pins, start = (self._pins | new, 0) if was_removed else (new, self._end)
            lines = [_line(f"{e} {r} {name}".encode()) for (e, r), name in pins.items()]
            end = write_at(descriptor, b"".join(lines), start)
            write_at(descriptor, bytes(-end % _PADDING_BYTES), end)
            sync_to_disk(descriptor, with_times=False)
        finally:
            os.close(descriptor)
        if start == 0:
            sync_folder(self._path.parent)
            sync_folder(self._path.parent.parent)
        self._end = end
        self._pins |= new
        self._note_segments(new)

    def _note_segments(self, pins: dict[SegmentId, str]) -> None:
        for segment, name in pins.items():
            self._last_segments[name] = max(segment, self._last_segments.get(name, segment))

    def _attachment_path(self, segment: SegmentId) -> Path:
        epoch, round_ = segment
        return Path(f"{self._path}.{epoch}.{round_}")

    def _damage(self) -> SnapshotGoneError:
        return SnapshotGoneError(
            f"The pins of this run are damaged ({self._path} on the daemon's host), so its "
            "ranks might not agree on the data. Load the state under a new run name."
        )


def _line(text: bytes) -> bytes:
    return b"%s %08x\n" % (text, zlib.crc32(text))


def _attachment_header(attachment: bytes) -> bytes:
    return b"%s %s\n" % (_ATTACHMENT_FORMAT, digest_of(attachment).encode())

"""Outputs: the files that the daemon keeps current outside the store, and sends to `fetch` in chunks.

An output is replaced whole, and only if its bytes change. A file at its path that the daemon did not
write is a **stranger's**, and is backed up first.

Each output has two small records in the state folder. `outputs/NAME` has the digests of what the
daemon last wrote, and the audience that it wrote them for. `outputs/NAME.audience` says who may read
the output from now on. Without that record everyone may, as far as the umask allows.
"""

import functools
import glob
import hashlib
import itertools
import os
import shutil
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from shardfeed.daemon.file_io import AlignedWriter, digest_of_file
from shardfeed.daemon.store.folder import FOLDER_MODE
from shardfeed.daemon.store.objects import Store
from shardfeed.protocol.files import (
    EVERYONE,
    Audience,
    Stamp,
    audience_of,
    close_to,
    stamp_at,
    stamp_of,
    sync_folder,
    temporary_beside,
    written_whole,
)
from shardfeed.protocol.objects import digest_of

CHUNK_BYTES = 1 << 20
BACKUP_SUFFIX = ".bak"
_RECORD_BYTES = 96


class Chunk(NamedTuple):
    data: bytes
    size: int
    sha256: str
    """The digest of the whole file. `size` too is that of the whole file."""


ReadChunk = Callable[[Store, str, int], Chunk]
"""A function that reads a chunk, given a version's key and an offset. It is pickled for a feeder."""


def chunk_of(read: Callable[[Store, str], bytes], store: Store, key: str, offset: int) -> Chunk:
    """Return a chunk of the output that `read` makes of an object."""
    whole, sha256 = _read_once(read, store, key)
    return Chunk(whole[offset : offset + CHUNK_BYTES], len(whole), sha256)


@functools.lru_cache(maxsize=2)
def _read_once(read: Callable[[Store, str], bytes], store: Store, key: str) -> tuple[bytes, str]:
    return (whole := read(store, key)), hashlib.sha256(whole).hexdigest()


def read_object_chunk(store: Store, key: str, offset: int) -> Chunk:
    """Read a chunk of an output that is a copy of one stored object."""
    return chunk_of(Store.read, store, key, offset)


class Published(NamedTuple):
    """An output's file, as `publish` or `withdraw` has left it."""

    path: Path
    stamp: Stamp | None
    """The file's stamp, or None if there is no file."""
    backup: Path | None
    """The copy that was made of a stranger's file, if there was one."""


class _Written(NamedTuple):
    stamp: Stamp
    digest: str


# What this process last wrote at each path, so that a long-lived builder need not read it back.
_last_written: dict[Path, _Written] = {}


@dataclass(frozen=True)
class Output:
    name: str
    """The name by which clients fetch the output."""
    path: Path
    config_key: str
    """The key of the configuration that sets `path`."""
    root: Path
    state_dir: Path
    read_chunk: ReadChunk

    def publish(
        self, parts: Sequence[bytes], before_replacing: Callable[[], None] | None = None
    ) -> Published:
        """Make the file hold `parts`. If it must be replaced, call `before_replacing` just before."""
        target = self._real_path()
        if target.is_relative_to(self.root):
            self.root.stat()  # raise if the root is gone: a new one would block its return
        with suppress(OSError):  # a builder that died may have left its temporary file
            temporary_beside(target).unlink()
        digest, audience = digest_of(*parts), self.audience()
        try:
            before = stamp_of(status := target.stat())
            known = _last_written.get(target)
            present = known.digest if known and known.stamp == before else digest_of_file(target)
        except FileNotFoundError:
            before, present = None, ""
        # To open a file to more users, it is written anew, so that the umask still applies.
        if (
            before
            and present == digest
            and audience.covers(status)
            and self._was_written_for(audience)
        ):
            self._remember(audience, digest)
            return Published(self.path, before, None)
        is_strangers = present not in ("", digest, *self._remembered())
        backup = _back_up(target, audience) if is_strangers else None
        # Both digests are recorded before the rename, so that after a crash either is known as ours.
        self._remember(audience, present, digest)
        target.parent.mkdir(parents=True, exist_ok=True)
        with written_whole(target, durable=True, audience=audience) as file:
            writer = AlignedWriter(file.fileno(), 0)
            for part in parts:
                writer.write(part)
            writer.flush()
            if before_replacing:
                before_replacing()
        written = _last_written[target] = _Written(stamp_of(target.stat()), digest)
        return Published(self.path, written.stamp, backup)

    def withdraw(self, is_stale: Callable[[Path], bool]) -> Published:
        """Remove the file if there is one and it is stale. A stranger's file is backed up first."""
        target = self._real_path()
        if not (stamp := stamp_at(target)) or not is_stale(target):
            return Published(self.path, stamp, None)
        backup = None if self.is_ours() else _back_up(target, self.audience())
        target.unlink()
        sync_folder(target.parent)
        return Published(self.path, None, backup)

    def is_ours(self) -> bool:
        """Return whether the file holds what the daemon last wrote there."""
        return digest_of_file(self.path) in self._remembered()

    def audience(self) -> Audience:
        """Return who may read this output. Only the state folder is touched."""
        try:
            return Audience.parse(self._audience_record().read_text(errors="replace"))
        except FileNotFoundError:
            return EVERYONE

    def set_audience(self, audience: Audience) -> None:
        """Record who may read the output, and close it and its backups to all other users now.

        Only `publish` opens the file to more users.
        """
        target = self._real_path()
        backups = target.parent.glob(f"{glob.escape(target.name)}*{BACKUP_SUFFIX}")
        # An output that another user owns cannot be changed here, but `publish` replaces it.
        for path in (target, temporary_beside(target), *backups):
            close_to(path, audience)
        _overwrite(self._audience_record(), str(audience))

    def _real_path(self) -> Path:
        """Return the path to write to. If the output is a link, that is its target, so the link stays."""
        return self.path.resolve() if self.path.is_symlink() else self.path

    def _record(self) -> Path:
        return self.state_dir / "outputs" / self.name

    def _audience_record(self) -> Path:
        return Path(f"{self._record()}.audience")

    def _was_written_for(self, audience: Audience) -> bool:
        noted = [word.removeprefix("for=") for word in self._remembered() if "=" in word]
        return audience == (Audience.parse(noted[0]) if noted else EVERYONE)

    def _remembered(self) -> list[str]:
        """Return the words of the output's record: digests, and then `for=AUDIENCE`."""
        try:
            return self._record().read_text(errors="replace").split()
        except FileNotFoundError:
            return []

    def _remember(self, audience: Audience, *digests: str) -> None:
        _overwrite(self._record(), " ".join([*digests, f"for={audience}"]))


def _overwrite(record: Path, text: str) -> None:
    """Write over a record's old text, with no truncation, so that it needs no space on a full disk."""
    record.parent.mkdir(FOLDER_MODE, exist_ok=True)
    descriptor = os.open(record, os.O_WRONLY | os.O_CREAT, 0o666)
    try:
        os.pwrite(descriptor, text.encode().ljust(_RECORD_BYTES), 0)
    finally:
        os.close(descriptor)


def _back_up(path: Path, audience: Audience) -> Path:
    """Copy the file to the first free backup name, and return that name."""
    numbers = itertools.chain([""], (f".{n}" for n in itertools.count(2)))
    names = (Path(f"{path}{number}{BACKUP_SUFFIX}") for number in numbers)
    backup = next(name for name in names if not os.path.lexists(name))
    audience &= audience_of(path.stat())
    with (
        written_whole(
            backup, durable=True, temporary=temporary_beside(path), audience=audience
        ) as copy,
        open(path, "rb") as original,
    ):
        shutil.copyfileobj(original, copy)
    return backup

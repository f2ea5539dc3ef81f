"""Putting an output in place: whole, only if its bytes change, and never over a stranger's file."""

import itertools
import os
import shutil
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from shardfeed.daemon.reading import digest_of_file
from shardfeed.daemon.store.chunks import ReadChunk
from shardfeed.daemon.writing import AlignedWriter
from shardfeed.protocol.atomic import sync_folder, temporary_beside, written_whole
from shardfeed.protocol.objects import digest_of
from shardfeed.protocol.stamp import Stamp, stamp_at, stamp_of

BACKUP_SUFFIX = ".bak"


class Published(NamedTuple):
    path: Path
    stamp: Stamp | None
    """None if there is no file."""
    backup: Path | None


class _Written(NamedTuple):
    stamp: Stamp
    digest: str


# A builder that stays need not read back what it wrote itself.
_last_written: dict[Path, _Written] = {}


@dataclass(frozen=True)
class Output:
    name: str
    """What clients fetch it by."""
    path: Path
    config_key: str
    """The one that sets `path`."""
    root: Path
    state_dir: Path
    read_chunk: ReadChunk

    def publish(
        self, parts: Sequence[bytes], before_replacing: Callable[[], None] | None = None
    ) -> Published:
        target = self._target()
        if target.is_relative_to(self.root):
            self.root.stat()  # a root that is gone must not be made anew, in the real one's way
        with suppress(OSError):  # a builder that died may have left one
            temporary_beside(target).unlink()
        digest = digest_of(*parts)
        try:
            before = stamp_of(target.stat())
            known = _last_written.get(target)
            present = known.digest if known and known.stamp == before else digest_of_file(target)
        except FileNotFoundError:
            before, present = None, ""
        if before and present == digest:
            self._remember(digest)
            return Published(self.path, before, None)
        backup = _back_up(target) if present and present not in self._remembered() else None
        # Before the rename, so that after a crash either file is known to be ours.
        self._remember(present, digest)
        target.parent.mkdir(parents=True, exist_ok=True)
        with written_whole(target, durable=True) as file:
            writer = AlignedWriter(file.fileno(), 0)
            for part in parts:
                writer.write(part)
            writer.flush()
            if before_replacing:
                before_replacing()
        written = _last_written[target] = _Written(stamp_of(target.stat()), digest)
        return Published(self.path, written.stamp, backup)

    def withdraw(self, is_stale: Callable[[Path], bool]) -> Published:
        """Remove the file if there is one and it is stale. A stranger's is backed up first."""
        target = self._target()
        if not (stamp := stamp_at(target)) or not is_stale(target):
            return Published(self.path, stamp, None)
        backup = None if self.is_ours() else _back_up(target)
        target.unlink()
        sync_folder(target.parent)
        return Published(self.path, None, backup)

    def is_ours(self) -> bool:
        return digest_of_file(self.path) in self._remembered()

    def _target(self) -> Path:
        """An output that is a link stays one."""
        return self.path.resolve() if self.path.is_symlink() else self.path

    def _record(self) -> Path:
        return self.state_dir / "outputs" / self.name

    def _remembered(self) -> list[str]:
        try:
            return self._record().read_text(errors="replace").split()
        except FileNotFoundError:
            return []

    def _remember(self, *digests: str) -> None:
        record = self._record()
        record.parent.mkdir(exist_ok=True)
        descriptor = os.open(record, os.O_WRONLY | os.O_CREAT, 0o666)
        try:
            os.pwrite(descriptor, " ".join(digests).encode().ljust(80), 0)
        finally:
            os.close(descriptor)


def _back_up(path: Path) -> Path:
    numbers = itertools.chain([""], (f".{n}" for n in itertools.count(2)))
    names = (Path(f"{path}{number}{BACKUP_SUFFIX}") for number in numbers)
    backup = next(name for name in names if not os.path.lexists(name))
    with (
        written_whole(backup, durable=True, temporary=temporary_beside(path)) as copy,
        open(path, "rb") as original,
    ):
        shutil.copyfileobj(original, copy)
    return backup

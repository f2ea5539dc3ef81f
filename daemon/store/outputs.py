"""Putting an output in place: whole, only if its bytes change, and never over a stranger's file.

Each output has two small records in the state folder. `outputs/NAME` has the digests of what the
daemon last wrote, and the audience that it wrote them for. `outputs/NAME.audience` says who may read
the output from now on. Without that record everyone may, as far as the umask allows.
"""

import glob
import itertools
import os
import shutil
import stat
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from shardfeed.daemon.reading import digest_of_file
from shardfeed.daemon.store.access import FOLDER_MODE
from shardfeed.daemon.store.chunks import ReadChunk
from shardfeed.daemon.writing import AlignedWriter
from shardfeed.protocol.files import (
    EVERYONE,
    Audience,
    Stamp,
    audience_of,
    stamp_at,
    stamp_of,
    sync_folder,
    temporary_beside,
    written_whole,
)
from shardfeed.protocol.objects import digest_of

BACKUP_SUFFIX = ".bak"
_RECORD_BYTES = 96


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
        digest, audience = digest_of(*parts), self.audience()
        try:
            before = stamp_of(status := target.stat())
            known = _last_written.get(target)
            present = known.digest if known and known.stamp == before else digest_of_file(target)
        except FileNotFoundError:
            before, present = None, ""
        # A file is opened to more users by writing it anew, so that the umask has its say.
        if before and present == digest and audience.covers(status) and self._was_for(audience):
            self._remember(audience, digest)
            return Published(self.path, before, None)
        is_strangers = present not in ("", digest, *self._remembered())
        backup = _back_up(target, audience) if is_strangers else None
        # Before the rename, so that after a crash either file is known to be ours.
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
        """Remove the file if there is one and it is stale. A stranger's is backed up first."""
        target = self._target()
        if not (stamp := stamp_at(target)) or not is_stale(target):
            return Published(self.path, stamp, None)
        backup = None if self.is_ours() else _back_up(target, self.audience())
        target.unlink()
        sync_folder(target.parent)
        return Published(self.path, None, backup)

    def is_ours(self) -> bool:
        return digest_of_file(self.path) in self._remembered()

    def audience(self) -> Audience:
        """Who may read this output. Only the state folder is touched."""
        try:
            return Audience.parse(self._audience_record().read_text(errors="replace"))
        except FileNotFoundError:
            return EVERYONE

    def set_audience(self, audience: Audience) -> None:
        """Close the file and its copies to all other users now. Only `publish` opens it to more."""
        target = self._target()
        backups = target.parent.glob(f"{glob.escape(target.name)}*{BACKUP_SUFFIX}")
        for path in (target, temporary_beside(target), *backups):
            # `publish` replaces an output that is another user's.
            with suppress(FileNotFoundError, NotADirectoryError, PermissionError):
                if not audience.covers(status := path.stat()):
                    allowed = 0o750 if status.st_gid == audience.group else 0o700
                    path.chmod(stat.S_IMODE(status.st_mode) & allowed)
        _overwrite(self._audience_record(), str(audience))

    def _target(self) -> Path:
        """An output that is a link stays one."""
        return self.path.resolve() if self.path.is_symlink() else self.path

    def _record(self) -> Path:
        return self.state_dir / "outputs" / self.name

    def _audience_record(self) -> Path:
        return Path(f"{self._record()}.audience")

    def _was_for(self, audience: Audience) -> bool:
        """Whether the file was last written for this audience."""
        noted = [word.removeprefix("for=") for word in self._remembered() if "=" in word]
        return audience == (Audience.parse(noted[0]) if noted else EVERYONE)

    def _remembered(self) -> list[str]:
        try:
            return self._record().read_text(errors="replace").split()
        except FileNotFoundError:
            return []

    def _remember(self, audience: Audience, *digests: str) -> None:
        _overwrite(self._record(), " ".join([*digests, f"for={audience}"]))


def _overwrite(record: Path, text: str) -> None:
    """The text goes over the old one, with no truncation, so it needs no space on a full disk."""
    record.parent.mkdir(FOLDER_MODE, exist_ok=True)
    descriptor = os.open(record, os.O_WRONLY | os.O_CREAT, 0o666)
    try:
        os.pwrite(descriptor, text.encode().ljust(_RECORD_BYTES), 0)
    finally:
        os.close(descriptor)


def _back_up(path: Path, audience: Audience) -> Path:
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

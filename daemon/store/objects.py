"""Immutable files, named by the digest of their bytes: `store/KIND/DIGEST`.

Small objects are verified whenever they are read, so they are written without fsync. Large
ones are mapped instead of read: they are synced first, and trusted while their stamp holds.
"""

import itertools
import os
import re
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from shardfeed.daemon.file_io import digest_of_file
from shardfeed.daemon.store.folder import FOLDER_MODE
from shardfeed.protocol.files import Stamp, stamp_at, sync_folder, sync_to_disk, written_whole
from shardfeed.protocol.objects import digest_of, read_object, version_of

_DIGEST = re.compile(r"[0-9a-f]{32}")
_serial = itertools.count()


Entry = tuple[Any, ...]


class ListForm(NamedTuple):
    """How an object is a list of entries, of which one version shares most with the next."""

    split: Callable[[bytes], list[Entry]]
    """A function from an object's bytes to its entries, which are tuples of strings and numbers."""
    join: Callable[[list[Entry]], bytes]
    references: Callable[[Iterable[Entry]], Iterable[str]]
    """A function from some entries to the keys of the objects that they refer to."""


@dataclass(frozen=True)
class ObjectKind:
    """One folder of the store, as the job that fills it describes it."""

    name: str
    description: str
    """A noun for error messages, such as "BPE table"."""
    is_mapped: bool = False
    """Whether readers map such an object, and so check its stamp in place of its digest."""
    refers_to: tuple[str, ...] = ()
    """The kinds of the objects that such an object refers to, and so keeps from expiring."""
    references: "Callable[[Store, str], Iterable[str]] | None" = None
    """A function from an object's key to the keys that it refers to. It runs in a builder."""
    as_list: ListForm | None = None
    """If this is given, earlier versions are kept as differences. See history.py."""


@dataclass(frozen=True)
class Store:
    state_dir: Path

    @property
    def folder(self) -> str:
        return f"{self.state_dir}/store"

    def path(self, key: str) -> str:
        return f"{self.folder}/{key}"

    def put(self, kind: str, data: bytes) -> str:
        """Store a small object, unless a sound copy is there, and return its key."""
        key = f"{kind}/{digest_of(data)}"
        if not self.is_sound(key):
            self.write(key, data)
        return key

    def write(self, key: str, data: bytes) -> None:
        with written_whole(
            self._prepare_path(key), durable=False, temporary=self._scratch_path()
        ) as file:
            file.write(data)

    def sync(self, key: str) -> None:
        """Make an object that `put` stored outlast a power cut."""
        with open(path := self.path(key), "rb") as file:
            sync_to_disk(file.fileno())
        sync_folder(Path(path).parent)

    def read(self, key: str) -> bytes:
        return read_object(self.folder, key)

    def is_sound(self, key: str, advance: Callable[[int], None] | None = None) -> bool:
        """Return whether the object is there and matches its digest."""
        try:
            return digest_of_file(self.path(key), advance) == version_of(key)
        except OSError:
            return False

    @contextmanager
    def scratch_file(self) -> Iterator[tuple[Path, int]]:
        """Yield a new file's path and descriptor. The file is removed afterwards, unless it was adopted."""
        path = self._scratch_path()
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_TRUNC, 0o666)
        try:
            yield path, descriptor
        except OSError as failure:
            failure.filename = failure.filename or str(self.state_dir)
            raise
        finally:
            os.close(descriptor)
            path.unlink(missing_ok=True)

    @contextmanager
    def scratch_folder(self) -> Iterator[Path]:
        (path := self._scratch_path()).mkdir()
        try:
            yield path
        finally:
            shutil.rmtree(path, ignore_errors=True)

    def adopt(
        self,
        key: str,
        scratch: Path,
        advance: Callable[[int], None] | None = None,
        *,
        durable: bool = True,
    ) -> None:
        """Move a scratch file into the store. A sound copy stays, since it may be in use.

        For a `durable` object, the file must have been synced.
        """
        if not self.is_sound(key, advance):
            path = self._prepare_path(key)
            os.replace(scratch, path)
            if durable:
                sync_folder(path.parent)

    def remove(self, key: str) -> None:
        with suppress(FileNotFoundError):
            os.unlink(self.path(key))

    def scan(self, kinds: Iterable[str]) -> dict[str, Stamp]:
        """Return the stamp of each object of these kinds, by its key."""
        found = {}
        for kind in kinds:
            with suppress(FileNotFoundError):
                for name in filter(_DIGEST.fullmatch, os.listdir(self.path(kind))):
                    if stamp := stamp_at(self.path(key := f"{kind}/{name}")):
                        found[key] = stamp
        return found

    def clear_scratch(self, pid: int | None = None) -> None:
        """Remove the scratch files of one process, or by default those of all processes."""
        for path in (self.state_dir / "tmp").glob(f"shardfeed-{pid or '*'}-*"):
            shutil.rmtree(path, ignore_errors=True)
            path.unlink(missing_ok=True)

    def _prepare_path(self, key: str) -> Path:
        """Return the object's path, with its folder made."""
        path = Path(self.path(key))
        if not path.parent.is_dir():
            # The state folder itself is never made here: if it is gone, the supervisor starts afresh.
            path.parent.parent.mkdir(FOLDER_MODE, exist_ok=True)
            path.parent.mkdir(exist_ok=True)
        return path

    def _scratch_path(self) -> Path:
        folder = self.state_dir / "tmp"
        if not folder.is_dir():
            folder.mkdir(FOLDER_MODE, exist_ok=True)
        return folder / f"shardfeed-{os.getpid()}-{next(_serial)}"

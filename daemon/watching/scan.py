"""Listing a job's input files. The scan is the truth; file events only say when to scan."""

import os
import stat
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from shardfeed.protocol.stamp import Stamp, stamp_at, stamp_of


@dataclass(frozen=True)
class Area:
    """Where one job's inputs are. It crosses to the watcher, so `wanted` must pickle."""

    job: str
    folder: Path | None
    wanted: Callable[[str], bool]
    """Whether a file, named from `folder`, can be an input."""
    outputs: tuple[Path, ...] = ()
    recursive: bool = False
    state_dir: Path | None = None


@dataclass(frozen=True)
class WatchOrder:
    areas: list[Area]
    settle_seconds: float
    rescan_seconds: float


@dataclass
class Listing:
    files: dict[str, Stamp] = field(default_factory=dict)
    unreadable: dict[str, str] = field(default_factory=dict)
    """Why a file or folder could not be examined. The area's own folder is named ""."""
    outputs: tuple[Stamp | None, ...] = ()
    unsettled: frozenset[str] = frozenset()
    """Files that changed or vanished too recently to be acted on."""
    rewritten: frozenset[str] = frozenset()
    """Files that a writer has closed. They may have changed with no new stamp."""

    def hides(self, name: str) -> bool:
        """Whether `name` may still exist behind something unreadable."""
        return any(not at or name == at or name.startswith(f"{at}/") for at in self.unreadable)


def scan(area: Area, alive: Callable[[], None] = lambda: None) -> Listing:
    listing = Listing(outputs=tuple(map(stamp_at, area.outputs)))
    if area.folder is None:
        return listing
    state = _identity(area.state_dir) if area.state_dir else None
    pending: list[tuple[str, frozenset[object]]] = [("", frozenset([state]))]
    while pending:
        prefix, ancestors = pending.pop()
        try:
            descriptor = os.open(area.folder / prefix, os.O_RDONLY | os.O_DIRECTORY)
            try:
                if (identity := _identity(descriptor)) not in ancestors:  # else a link loops
                    folders = _scan_folder(area, descriptor, prefix, listing, alive)
                    pending += [(folder, ancestors | {identity}) for folder in folders]
            finally:
                os.close(descriptor)
        except FileNotFoundError:
            pass
        except OSError as failure:
            listing.unreadable[prefix.rstrip("/")] = str(failure.strerror)
    return _without_outputs(area, listing)


def look_again(area: Area, before: Listing, names: set[str]) -> Listing | None:
    """`before`, with only these files examined anew. None if it takes a whole scan to be sure."""
    files = dict(before.files)
    for name in names:
        try:
            status = os.stat(path := f"{area.folder}/{name}")
        except OSError as failure:
            gone = isinstance(failure, FileNotFoundError) and not os.path.islink(path)
            if not gone or name not in files:
                return None
            del files[name]
        else:
            if not stat.S_ISREG(status.st_mode) or before.hides(name):
                return None
            files[name] = stamp_of(status)
    return _without_outputs(area, Listing(files, before.unreadable, before.outputs))


def _without_outputs(area: Area, listing: Listing) -> Listing:
    for output in area.outputs:
        if area.folder and output.is_relative_to(area.folder):
            listing.files.pop(output.relative_to(area.folder).as_posix(), None)
    return listing


def _scan_folder(
    area: Area, descriptor: int, prefix: str, listing: Listing, alive: Callable[[], None]
) -> list[str]:
    folders = []
    for index, base in enumerate(os.listdir(descriptor)):
        if index % 64 == 0:
            alive()
        name = prefix + base
        wanted = area.wanted(name)
        if base[0] == "." or not (wanted or area.recursive):
            continue
        try:
            status = os.stat(base, dir_fd=descriptor)
        except OSError as failure:
            if not isinstance(failure, FileNotFoundError):
                listing.unreadable[name] = str(failure.strerror)
            elif wanted and area.folder and (area.folder / name).is_symlink():
                listing.unreadable[name] = "The link's target is missing"
            continue
        if stat.S_ISREG(status.st_mode):
            if wanted:
                listing.files[name] = stamp_of(status)
        elif area.recursive and stat.S_ISDIR(status.st_mode):
            folders.append(f"{name}/")
    return folders


def _identity(folder: Path | int) -> tuple[int, int] | None:
    try:
        status = os.stat(folder)
    except OSError:
        return None
    return status.st_dev, status.st_ino

"""Listing a job's input files. The scan is the truth; file events only say when to scan."""

import os
import stat
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from shardfeed.daemon.watching.gates import GateFinder
from shardfeed.daemon.watching.listing import Listing, Tally, WatchSpec
from shardfeed.protocol.files import stamp_at, stamp_of

Visit = Callable[[str], None]
"""A callback that gets each path before it is examined, so that a path that hangs can be named."""


def scan(spec: WatchSpec, visit: Visit = lambda _: None) -> Listing:
    """List all the spec's files. A scan follows links, and skips names that begin with a dot."""
    listing = Listing(scanned_at=time.monotonic())
    for output in spec.outputs:
        visit(str(output))
        listing.outputs += (stamp_at(output),)
        listing.output_paths += (os.path.realpath(output),)
    if spec.folder is None:
        return listing
    state = identity_of(spec.state_dir) if spec.state_dir else None
    finder = GateFinder()
    pending: list[tuple[str, frozenset[object]]] = [("", frozenset([state]))]
    while pending:
        prefix, ancestors = pending.pop()
        visit(str(spec.folder / prefix))
        try:
            descriptor = os.open(spec.folder / prefix, os.O_RDONLY | os.O_DIRECTORY)
            try:
                if (identity := identity_of(descriptor)) not in ancestors:  # links may form a loop
                    folders = _scan_folder(spec, descriptor, prefix, listing, finder, visit)
                    pending += [(folder, ancestors | {identity}) for folder in folders]
            finally:
                os.close(descriptor)
        except FileNotFoundError:
            listing.is_missing = not prefix
        except OSError as failure:
            listing.unreadable[prefix.rstrip("/")] = str(failure.strerror)
    listing.gates = frozenset(finder.gates)
    return _without_outputs(spec, listing)


def scan_again(spec: WatchSpec, before: Listing, names: set[str], visit: Visit) -> Listing | None:
    """Return `before` with only these files examined anew, or None if a whole scan is needed."""
    files, finder = dict(before.files), GateFinder()
    outputs = set(map(str, spec.ignored))
    for name in names:
        visit(path := f"{spec.folder}/{name}")
        try:
            status = os.stat(path)
        except OSError as failure:
            gone = isinstance(failure, FileNotFoundError) and not os.path.islink(path)
            if not gone or name not in files:
                return None
            del files[name]
        else:
            if not stat.S_ISREG(status.st_mode) or before.hides(name):
                return None
            files[name] = stamp_of(status)
            if path not in outputs:
                finder.add(path, status, os.path.islink(path))
    return _without_outputs(spec, replace(before, files=files, gates=before.gates | finder.gates))


def _without_outputs(spec: WatchSpec, listing: Listing) -> Listing:
    for output in spec.ignored:
        if spec.folder and output.is_relative_to(spec.folder):
            listing.files.pop(output.relative_to(spec.folder).as_posix(), None)
    return listing


def _scan_folder(
    spec: WatchSpec,
    descriptor: int,
    prefix: str,
    listing: Listing,
    finder: GateFinder,
    visit: Visit,
) -> list[str]:
    """Add one folder's files to `listing`, and return the subfolders that must be scanned too."""
    folders, top, wants = [], f"{spec.folder}/", spec.wants
    outputs = set(map(str, spec.ignored))
    with os.scandir(descriptor) as entries:
        for entry in entries:
            name = prefix + entry.name
            visit(top + name)
            wanted = wants(name)
            if entry.name.startswith(".") or not (wanted or spec.recursive):
                continue
            try:
                status = os.stat(entry.name, dir_fd=descriptor)
            except OSError as failure:
                if not isinstance(failure, FileNotFoundError):
                    listing.unreadable[name] = str(failure.strerror)
                elif wanted and os.path.islink(top + name):
                    listing.unreadable[name] = "The link's target is missing"
                continue
            if stat.S_ISREG(status.st_mode) and top + name not in outputs:
                if wanted:
                    listing.files[name] = stamp_of(status)
                    finder.add(top + name, status, entry.is_symlink())
                elif spec.why_not:
                    listing.unwanted.setdefault(spec.why_not(name), Tally()).add(name)
            elif spec.recursive and stat.S_ISDIR(status.st_mode):
                folders.append(f"{name}/")
    return folders


def identity_of(folder: Path | str | int) -> tuple[int, int] | None:
    """Return the folder's device and inode, or None if it cannot be examined."""
    try:
        status = os.stat(folder)
    except OSError:
        return None
    return status.st_dev, status.st_ino

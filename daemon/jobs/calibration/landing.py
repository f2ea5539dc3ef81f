"""The rules that tell from their history whether a set's three files belong together. There is no I/O.

They also apply to the two files of a part that is a matrix and its texts.

A file is **renewed** when its content or its modification time changes: it was replaced, or
touched. A chmod renews nothing, and neither does a copy of the whole folder.

Invariants:
- Files that hold what the last good set was built from belong together, whatever their stamps.
- Any other files belong together only once all are renewed. Until then, the rest are
  **left behind**, and the set is not built.
- A file that is renewed with the same content may be the first of a new version, as the text is
  when only the teacher changes. It counts for `partial_wait_seconds`, and is then forgotten.
- After a rejection, the one bad file can be replaced alone.
"""

from dataclasses import dataclass

from shardfeed.daemon.jobs.calibration.compiler import CompiledSet
from shardfeed.daemon.jobs.calibration.contents import SetContents
from shardfeed.protocol.files import Stamp

Stamps = tuple[Stamp | None, ...]
"""The stamps of a set's files, in the order of `set_files`."""


@dataclass(frozen=True)
class BuiltSet:
    """The last good build of a set."""

    snapshot: CompiledSet
    stamps: Stamps
    """The stamps of the files that the snapshot was compiled from."""
    digests: tuple[str, ...] = ()
    """The digests of those files. Release 0.1 did not record them."""
    left_behind: tuple[str, ...] = ()
    """The files of another version that release 0.1 compiled with the rest."""
    is_withdrawn: bool = False
    """Whether release 0.1 compiled it from files that are now rejected."""

    @property
    def is_sound(self) -> bool:
        return not (self.left_behind or self.is_withdrawn)

    def was_compiled_unchecked_from(self, stamps: tuple[Stamp, ...]) -> bool:
        """Return whether release 0.1 seems to have compiled these files. A copy keeps their sizes."""
        sizes = [stamp and stamp.size for stamp in self.stamps]
        return not self.digests and sizes == [stamp.size for stamp in stamps]


@dataclass(frozen=True)
class Landing:
    """A set's files as they were last read. It is saved, so that a wait survives a restart."""

    contents: SetContents
    renewed: tuple[str, ...]
    """The files that have been renewed for the version that is landing."""
    since: float
    """When a file was last renewed, on the wall clock."""

    def left_behind(self, files: tuple[str, ...], built: tuple[str, ...]) -> tuple[str, ...]:
        """Return the files that are not renewed. `built` has the digests of the last good build's files."""
        if self.contents.digests == built:
            return ()
        return tuple(file for file in files if file not in self.renewed)


def first_landing(
    files: tuple[str, ...], contents: SetContents, built: BuiltSet | None, now: float
) -> Landing:
    return Landing(contents, _renewed_since_build(files, contents, built), now)


def next_landing(
    files: tuple[str, ...],
    before: Landing,
    contents: SetContents,
    built: tuple[str, ...],
    *,
    was_rejected: bool,
    now: float,
    wait_seconds: float,
) -> Landing:
    """Return what `before` becomes, now that the files have been read and hold `contents`."""
    earlier, fresh = set(before.renewed), _renewed(files, before.contents, contents)
    was_complete = earlier == set(files)
    if before.contents.digests == built:
        if was_complete or now - before.since >= wait_seconds:
            earlier.clear()
    elif was_complete and not was_rejected and _has_replacement(before.contents, contents):
        earlier.clear()  # the next version has begun to land before the last one was built
    if contents.digests == built and not wait_seconds:
        return Landing(contents, (), now)
    renewed = tuple(file for file in files if file in earlier or file in fresh)
    return Landing(contents, renewed, now if fresh else before.since)


def _renewed(files: tuple[str, ...], then: SetContents, now: SetContents) -> set[str]:
    is_copy = now.folder_inode != then.folder_inode  # which gave every file a new time
    return {
        file
        for at, file in enumerate(files)
        if now.digests[at] != then.digests[at]
        or (now.stamps[at].mtime_ns != then.stamps[at].mtime_ns and not is_copy)
    }


def _has_replacement(then: SetContents, now: SetContents) -> bool:
    """Return whether a sound file was replaced by another. One that changes in place may be unfinished."""
    return any(
        digest not in ("", now.digests[at]) and then.stamps[at].inode != now.stamps[at].inode
        for at, digest in enumerate(then.digests)
    )


def _renewed_since_build(
    files: tuple[str, ...], contents: SetContents, built: BuiltSet | None
) -> tuple[str, ...]:
    """Return the renewed files of a set that has no `Landing`, going by sizes and modification times."""
    if built is None:
        return files
    same = tuple(
        file
        for file, now, then in zip(files, contents.stamps, built.stamps, strict=True)
        if then and (now.size, now.mtime_ns) == (then.size, then.mtime_ns)
    )
    if built.left_behind:
        return tuple(file for file in files if file not in same or file not in built.left_behind)
    return files if same == files else tuple(file for file in files if file not in same)

"""Whether a set's three files belong together, going by which of them changed. No I/O."""

from dataclasses import dataclass

from shardfeed.daemon.jobs.calibration.compile import Compiled
from shardfeed.daemon.jobs.calibration.names import set_files
from shardfeed.protocol.stamp import Stamp

Stamps = tuple[Stamp | None, ...]
"""Of a set's files, in the order of `set_files`."""


@dataclass(frozen=True)
class BuiltSet:
    snapshot: Compiled
    stamps: Stamps
    """Of the files that it was compiled from. None for one that has been rewritten since."""
    left_behind: tuple[str, ...]
    """The files that did not change when the others did."""


@dataclass(frozen=True)
class Change:
    """Files that differ from what was last built. It is saved, so that its age survives a restart."""

    stamps: Stamps
    since: float


def left_behind(name: str, before: BuiltSet | None, stamps: Stamps) -> tuple[str, ...]:
    """The files that have not changed along with the others since the last good snapshot."""
    if before is None or stamps == before.stamps:
        return ()
    pairs = zip(set_files(name), stamps, before.stamps, strict=True)
    same = tuple(file for file, now, then in pairs if now == then)
    # Files that arrive late complete the earlier change. They do not begin a new one.
    if set(before.left_behind) - set(same):
        return tuple(file for file in before.left_behind if file in same)
    return same


def built_set(name: str, before: BuiltSet | None, stamps: Stamps, snapshot: Compiled) -> BuiltSet:
    behind = left_behind(name, before, stamps)
    if before and stamps == before.stamps:
        behind = before.left_behind
    elif before and before.snapshot.key == snapshot.key:
        # Nothing new is published. Touching a file that was left behind vouches for it.
        behind = tuple(file for file in before.left_behind if file in behind)
    return BuiltSet(snapshot, stamps, behind)

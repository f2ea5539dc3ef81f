"""What a job asks the watcher to watch, and what it is told."""

import bisect
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from shardfeed.daemon.watching.gates import Gate
from shardfeed.protocol.files import Stamp

_NAMES_IN_A_TALLY = 20


@dataclass(frozen=True)
class WatchSpec:
    """Where one job's files are. A spec is sent to the watcher's process, so it must pickle."""

    folder: Path | None = None
    names: Callable[[str], bool] | str = ""
    """The name of the one input, or a test of whether a path below `folder` can be an input."""
    recursive: bool = False
    outputs: tuple[Path, ...] = ()
    """Files that are only stamped, into `Listing.outputs`. They are the job's own outputs."""
    ignored: tuple[Path, ...] = ()
    """The outputs of all the jobs. They never count as inputs, even if they lie in `folder`."""
    state_dir: Path | None = None
    """The state folder, which a scan never enters."""
    why_not: Callable[[str], str] | None = None
    """A function that says why a file is no input. A recursive scan counts such files by reason."""

    @property
    def wants(self) -> Callable[[str], bool]:
        """The test of whether a path below `folder` can be an input."""
        return self.names.__eq__ if isinstance(self.names, str) else self.names


@dataclass
class Tally:
    """A number of files, and the first few of them in name order."""

    count: int = 0
    first: list[str] = field(default_factory=list)

    def add(self, name: str) -> None:
        self.count += 1
        bisect.insort(self.first, name)
        del self.first[_NAMES_IN_A_TALLY:]


@dataclass
class Listing:
    """The files of one `WatchSpec`, as the watcher last saw them."""

    files: dict[str, Stamp] = field(default_factory=dict)
    """The stamp of each input, by its path below the spec's folder."""
    unreadable: dict[str, str] = field(default_factory=dict)
    """Why each file or folder could not be examined, by name. The spec's own folder is named ""."""
    unsettled: frozenset[str] = frozenset()
    """Files that changed or vanished too recently to be acted on."""
    rewritten: frozenset[str] = frozenset()
    """Files that a writer has closed. They may have changed with no new stamp."""
    unwanted: dict[str, Tally] = field(default_factory=dict)
    """The files that are no inputs, by the spec's `why_not`, as of the last whole scan."""
    gates: frozenset[Gate] = frozenset()
    """The gates that keep some users from `files`. Only a whole scan finds that a gate has gone."""
    is_missing: bool = False
    """Whether the spec's folder does not exist."""
    hung: str | None = None
    """A path that does not answer. The other fields are then as they were last seen."""
    outputs: tuple[Stamp | None, ...] = field(default=(), compare=False)
    """The stamp of each of the spec's outputs, or None for one that is missing."""
    output_paths: tuple[str, ...] = ()
    """Where the outputs really lie, with links followed."""
    scanned_at: float = field(default=0.0, compare=False)
    """When the last whole scan began, on the monotonic clock. `outputs` is from that scan."""

    def hides(self, name: str) -> bool:
        """Return whether the file `name` may still exist behind something unreadable."""
        return any(not at or name == at or name.startswith(f"{at}/") for at in self.unreadable)


class ListingUpdate(NamedTuple):
    """A listing on its way to the supervisor, with only the files that differ from the last."""

    watch: str
    """The name under which the spec was given to the watcher."""
    changed: Listing
    removed: list[str] | None
    """The files that have gone. None marks a watcher's first update, which replaces all before it."""

    @classmethod
    def between(cls, watch: str, before: Listing | None, now: Listing) -> "ListingUpdate":
        """Return the update that turns `before` into `now`."""
        if before is None:
            return cls(watch, now, None)
        known = before.files
        if now.files is known:
            return cls(watch, replace(now, files={}), [])
        changed = {name: stamp for name, stamp in now.files.items() if known.get(name) != stamp}
        return cls(watch, replace(now, files=changed), list(known.keys() - now.files.keys()))

    def applied_to(self, before: Listing | None) -> Listing:
        """Return the listing that this update makes of `before`."""
        if before is None or self.removed is None:
            return self.changed
        if not (self.changed.files or self.removed):
            return replace(self.changed, files=before.files)
        files = before.files | self.changed.files
        for name in self.removed:
            del files[name]
        return replace(self.changed, files=files)


@dataclass(frozen=True)
class WatcherConfig:
    specs: dict[str, WatchSpec]
    """What to watch, by the name under which each listing is reported."""
    settle_seconds: float
    rescan_seconds: float
    hung_seconds: float


class Rescan(NamedTuple):
    """Asks the watcher to scan these jobs' files now."""

    jobs: list[str]

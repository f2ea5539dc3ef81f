"""One set at one moment: what is in service, what it waits for, and what is wrong. No I/O."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from shardfeed.daemon.build.target import Record, Retrying
from shardfeed.daemon.jobs.calibration.compiler import CompiledSet
from shardfeed.daemon.jobs.calibration.landing import BuiltSet, Landing, Stamps
from shardfeed.daemon.jobs.calibration.names import set_files
from shardfeed.daemon.problems import Problem, error, warning
from shardfeed.protocol.objects import version_of


@dataclass(frozen=True)
class SetState:
    name: str
    folder: Path
    stamps: Stamps
    record: Record[BuiltSet]
    landing: Landing | None
    is_current: bool
    """Whether the record's last attempt was with the current files and settings."""
    is_building: bool
    retry: Retrying | None
    """The failure after which the current files will be tried again."""
    is_overdue: bool
    """Whether any wait for some of the set's files has passed `partial_wait_seconds`."""

    @property
    def text_file(self) -> Path:
        text, _, _ = set_files(self.name)
        return self.folder / text

    @property
    def in_service(self) -> CompiledSet | None:
        built = self.record.result
        return built.snapshot if built and built.is_sound and not self.record.lost else None

    @property
    def built_digests(self) -> tuple[str, ...]:
        return self.record.result.digests if self.record.result else ()

    @property
    def missing(self) -> tuple[str, ...]:
        pairs = zip(set_files(self.name), self.stamps, strict=True)
        return tuple(file for file, stamp in pairs if not stamp)

    @property
    def left_behind(self) -> tuple[str, ...]:
        """The files that the last reading found left behind, less those that have changed since."""
        if self.missing or self.landing is None:
            return ()
        behind = self.landing.left_behind(set_files(self.name), self.built_digests)
        files = zip(set_files(self.name), self.landing.contents.stamps, self.stamps, strict=True)
        return tuple(
            file
            for file, then, now in files
            if file in behind and now and now.mtime_ns == then.mtime_ns
        )

    @property
    def awaited(self) -> tuple[str, ...]:
        """The files that must land before the set can be built."""
        return self.missing or self.left_behind

    @property
    def refusal(self) -> Problem | None:
        """The reason why the set's files, as they are now, give no snapshot."""
        if self.is_current:
            return self.record.rejection
        if self.retry and not self.retry.is_builders_fault:
            return self.retry.problem
        return self._mismatch

    @property
    def will_be_built(self) -> bool:
        return not (self.is_current or self.awaited or self.refusal)

    def problems(self) -> Iterator[Problem]:
        if rejection := self._mismatch or (not self.missing and self.record.rejection):
            yield self.noting_last_good(rejection)
        if snapshot := self.in_service:
            yield from snapshot.warnings
        if self.missing and self.is_overdue:
            cause = f"set {self.name} lacks {' and '.join(self.missing)}"
            remedy = "It is built when all three files are there"
            yield self.noting_last_good(warning(self.text_file, cause, remedy))

    def noting_last_good(self, problem: Problem) -> Problem:
        """Return the problem, with a note that the last good set stays in service, if one does."""
        if not self.in_service:
            return problem
        return problem._replace(cause=f"{problem.cause}; the last good set stays in service")

    def status(self) -> dict[str, Any]:
        snapshot = self.in_service
        if self.is_building:
            state = "building"
        elif self.awaited:
            state = "waiting"
        elif self.refusal:
            state = "rejected"
        else:
            state = "ready" if snapshot else "waiting"
        return status_row(self.name, state, snapshot, self.awaited)

    @property
    def _mismatch(self) -> Problem | None:
        """The error for a set that is still half replaced when its wait is over."""
        if not (self.landing and self.left_behind and self.is_overdue):
            return None
        return self.landing.contents.fault or error(
            self.folder / self.left_behind[0],
            f"set {self.name} is half replaced: {' and '.join(self.left_behind)} did not change "
            "with the rest, so its texts and embeddings may be of different versions",
            "Replace what is old, or touch it if it is right",
        )


def status_row(
    name: str, state: str, snapshot: CompiledSet | None, awaited: tuple[str, ...]
) -> dict[str, Any]:
    return {
        "name": name,
        "state": state,
        "snapshot": snapshot and version_of(snapshot.key),
        "samples": snapshot and snapshot.samples,
        "width": snapshot and snapshot.width,
        "full_width": snapshot and snapshot.full_width,
        "framing": snapshot and snapshot.framing and asdict(snapshot.framing),
        "waiting_for": list(awaited),
    }

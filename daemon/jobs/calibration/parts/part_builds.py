"""Building each part once its files have landed, and saying why a part is not built."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from shardfeed.daemon.build.builds import Tasks
from shardfeed.daemon.build.job import Job
from shardfeed.daemon.build.target import Fingerprint
from shardfeed.daemon.build.task import Task
from shardfeed.daemon.config.schema import Config
from shardfeed.daemon.jobs.calibration.contents import SetContents
from shardfeed.daemon.jobs.calibration.landing import Landing, first_landing, next_landing
from shardfeed.daemon.jobs.calibration.parts.compiler import (
    CompiledPart,
    PartSettings,
    compile_part,
    read_part_contents,
)
from shardfeed.daemon.jobs.calibration.parts.names import (
    SETS_FOLDER,
    Part,
)
from shardfeed.daemon.jobs.tokenizer.root_tokenizer import TokenizerRequest
from shardfeed.daemon.problems import Problem, error
from shardfeed.daemon.watching.listing import Listing
from shardfeed.protocol.objects import digest_of
from shardfeed.protocol.streams.calibration.layouts import PARTS_FORMAT
from shardfeed.protocol.text import listed


@dataclass(frozen=True)
class _PartLanding:
    files: tuple[str, ...]
    landing: Landing


@dataclass(frozen=True)
class _BuiltPart:
    compiled: CompiledPart
    digests: tuple[str, ...]
    settings: str


class Obstacle(NamedTuple):
    """Why a part is not built as its files now are. With no problem, it is only landing."""

    problem: Problem | None = None
    awaited: tuple[str, ...] = ()
    since: float = 0.0
    """If files are awaited, the problem counts only once `partial_wait_seconds` have passed since then."""


class PartBuilds:
    """The last good build of each part in `job`'s folder."""

    def __init__(self, job: Job) -> None:
        self._job, self._context, self._builds = job, job.context, job.builds
        self._landings = job.builds.targets("part_landings", _PartLanding, lambda _: ())
        self._parts = job.builds.targets("parts", _BuiltPart, lambda built: (built.compiled.key,))

    @property
    def count(self) -> int:
        return sum([bool(record.result) for record in self._parts.records.values()])

    @property
    def wait_seconds(self) -> float:
        return self._context.config.calibration.partial_wait_seconds if self._context.serving else 0

    def known_files(self) -> Iterator[str]:
        for record in self._landings.records.values():
            yield from record.result.files if record.result else ()

    def invalidate(self, files: frozenset[str]) -> None:
        for name, record in list(self._landings.records.items()) if files else ():
            if record.result and not files.isdisjoint(record.result.files):
                self._landings.invalidate(name)

    def forget(self, is_gone: Callable[[str], bool]) -> None:
        for targets in (self._landings, self._parts):
            for name in list(filter(is_gone, targets.records)):
                targets.forget(name)

    def last_good(self, parts: list[Part], settings: PartSettings) -> dict[str, CompiledPart]:
        """Return each part's last good build, by the part's name, if that was made with these settings."""
        built, wanted = (
            ((part.name, self._parts.last_good(part.name)) for part in parts),
            _digest_of(settings),
        )
        return {name: one.compiled for name, one in built if one and one.settings == wanted}

    def was_built(self, part: Part) -> bool:
        return bool(self._built_digests(part))

    def size(self, part: Part) -> int:
        return sum([stamp.size for _, stamp in (self._stamps(part) or Fingerprint()).files])

    def is_due(self, part: Part, settings: PartSettings) -> bool:
        if (landing := self._landing(part)) is None:
            return self._stamps(part) is not None
        return not self._parts.is_current(part.name, _fingerprint(landing, settings))

    def build(self, part: Part, settings: PartSettings, tokenizer: TokenizerRequest) -> Tasks:
        if (fingerprint := self._stamps(part)) is None:
            return
        folder, stamps = sets_folder(self._context.config), tuple(dict(fingerprint.files).values())
        task, file = Task(read_part_contents, folder, part.files, stamps), folder / part.name
        to_landing = functools.partial(self._next_landing, part)
        yield from self._builds.run(self._landings, part.name, fingerprint, task, file, to_landing)
        landing = self._landing(part)
        if landing is None or landing.left_behind(part.files, self._built_digests(part)):
            return
        store, paced = self._context.inventory.store, any(self._context.streamed())
        task = Task(compile_part, store, folder, part, stamps, settings, tokenizer, paced)
        digests, wanted = landing.contents.digests, _fingerprint(landing, settings)
        to_built = functools.partial(_BuiltPart, digests=digests, settings=_digest_of(settings))
        yield from self._builds.run(self._parts, part.name, wanted, task, file, to_built)

    def obstacle(
        self, part: Part, settings: PartSettings, *, has_matrices: bool
    ) -> Obstacle | None:
        """`has_matrices` says that the set has some, so that a table may be texts that await theirs."""
        folder, landing = sets_folder(self._context.config), self._landing(part)
        for targets in (self._landings, self._parts):
            if (retry := targets.retries.get(part.name)) and retry.problem:
                return Obstacle(retry.problem)
        if not self._listing.unsettled.isdisjoint(part.files):
            return Obstacle()
        if part.is_ambiguous:
            cause = f"it is not clear which of {listed(part.files)} belong together"
            remedy = "Keep one matrix and one file of texts for each stem"
            return Obstacle(error(folder / part.name, cause, remedy))
        if part.missing:
            cause = f"it has no {'matrix' if part.texts else 'texts'} of the same stem beside it"
            unread = "Vectors within JSONL are" if part.texts else "A file that ends in .json is"
            remedy = f"Land {Path(part.missing).name}, or move this file away. {unread} not read"
            return Obstacle(
                error(folder / part.name, cause, remedy), (part.missing,), self._landed(part)
            )
        if landing and (behind := landing.left_behind(part.files, self._built_digests(part))):
            cause = (
                "it did not change with the part's other file, so they may be of different versions"
            )
            problem = error(folder / behind[0], cause, "Replace it, or touch it if it is right")
            return Obstacle(problem, behind, landing.since)
        if landing is None or self.is_due(part, settings):
            return Obstacle()
        if (rejection := self._parts.records[part.name].rejection) is None:
            return None
        awaited = (f"{part.stem}.npy",) if has_matrices and not part.matrices else ()
        return Obstacle(rejection, awaited, self._landed(part))

    @property
    def _listing(self) -> Listing:
        return self._job.listing or Listing()

    def _landed(self, part: Part) -> float:
        stamps = filter(None, map(self._listing.files.get, part.files))
        return max([stamp.ctime_ns / 1e9 for stamp in stamps], default=0.0)

    def _stamps(self, part: Part) -> Fingerprint | None:
        """Return the stamps of the part's files, if it is whole and they have settled."""
        listing = self._listing
        if part.is_ambiguous or part.missing or not listing.unsettled.isdisjoint(part.files):
            return None
        files = tuple([(file, listing.files[file]) for file in part.files if file in listing.files])
        return Fingerprint(files) if len(files) == len(part.files) else None

    def _landing(self, part: Part) -> Landing | None:
        """Return what the part's files hold, if they have been read as they are now."""
        stamps, read = self._stamps(part), self._landings.last_good(part.name)
        return (
            read.landing
            if stamps and read and self._landings.is_current(part.name, stamps)
            else None
        )

    def _built_digests(self, part: Part) -> tuple[str, ...]:
        record = self._parts.records.get(part.name)
        return record.result.digests if record and record.result else ()

    def _next_landing(self, part: Part, contents: SetContents) -> _PartLanding:
        before, now = self._landings.last_good(part.name), self._context.wall_clock()
        if before is None or before.files != part.files:
            return _PartLanding(part.files, first_landing(part.files, contents, None, now))
        record = self._parts.records.get(part.name)
        landing = next_landing(
            part.files,
            before.landing,
            contents,
            self._built_digests(part),
            was_rejected=bool(record and record.rejection),
            now=now,
            wait_seconds=self.wait_seconds,
        )
        return _PartLanding(part.files, landing)


def sets_folder(config: Config) -> Path:
    return config.root / SETS_FOLDER


def _digest_of(settings: PartSettings) -> str:
    """Return a digest of what a part's file depends on. A chat template and the padding do not count."""
    identity = settings.identity
    tokenizer = identity and (identity.text, identity.opening, identity.closing)
    return digest_of(repr((PARTS_FORMAT, *settings[:-1], tokenizer)).encode())


def _fingerprint(landing: Landing, settings: PartSettings) -> Fingerprint:
    return Fingerprint(settings=" ".join([*landing.contents.digests, _digest_of(settings)]))

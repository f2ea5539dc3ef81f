"""The calibration job: compile each set whose files changed, once all three have landed.

This job also answers for the sets in parts, which `PartsJob` builds.
"""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from shardfeed.daemon.build.builds import Tasks, lost_build
from shardfeed.daemon.build.job import Job, JobContext
from shardfeed.daemon.build.product import Product, Version
from shardfeed.daemon.build.target import Fingerprint, Record, settings_text
from shardfeed.daemon.build.task import Task
from shardfeed.daemon.config.schema import Config
from shardfeed.daemon.jobs.calibration.compiler import compile_set
from shardfeed.daemon.jobs.calibration.contents import SetContents, read_contents
from shardfeed.daemon.jobs.calibration.framing import compile_settings
from shardfeed.daemon.jobs.calibration.landing import (
    BuiltSet,
    Landing,
    Stamps,
    first_landing,
    next_landing,
)
from shardfeed.daemon.jobs.calibration.names import is_set_file, set_files, set_of
from shardfeed.daemon.jobs.calibration.parts.job import PartsJob
from shardfeed.daemon.jobs.calibration.parts.manifest import keys_of_parts
from shardfeed.daemon.jobs.calibration.parts.names import SETS_FOLDER
from shardfeed.daemon.jobs.calibration.set_state import SetState
from shardfeed.daemon.jobs.tokenizer.job import TokenizerJob
from shardfeed.daemon.problems import Problem, error, hung_volume, missing_folder
from shardfeed.daemon.store.objects import ObjectKind
from shardfeed.daemon.watching.listing import Listing, WatchSpec
from shardfeed.protocol.errors import (
    NotReadyError,
    RejectedInputError,
    ShardfeedError,
    UnknownNameError,
)
from shardfeed.protocol.objects import version_of
from shardfeed.protocol.streams.calibration.layouts import PART_KIND
from shardfeed.protocol.text import listed


@dataclass(frozen=True)
class _IncompleteSet:
    """A set that lacks files. It is saved, so that its age survives a restart."""

    stamps: Stamps
    since: float


class CalibrationJob(Job, Product):
    name = "calibration"
    stores = (
        ObjectKind(
            "calibration",
            "such set",
            is_mapped=True,
            refers_to=(PART_KIND,),
            references=keys_of_parts,
        ),
    )

    def __init__(self, context: JobContext) -> None:
        super().__init__(context)
        self._sets = self.builds.targets("sets", BuiltSet, lambda built: (built.snapshot.key,))
        self._landings = self.builds.targets("set_landings", Landing, lambda _: ())
        self._incomplete = context.catalog.table("set_changes", _IncompleteSet)
        self._in_parts = context.job(PartsJob)

    @classmethod
    def inputs(cls, config: Config) -> WatchSpec:
        return WatchSpec(_folder(config), is_set_file)

    @classmethod
    def settings(cls, config: Config) -> object:
        return _folder(config), compile_settings(config.calibration)

    def observe(self, listing: Listing) -> None:
        for file in listing.rewritten:
            self._sets.invalidate(str(set_of(file)))
            self._landings.invalidate(str(set_of(file)))
        super().observe(listing)

    def reconcile(self) -> Tasks:
        # Small sets first, so that a large one holds up as little as possible.
        for name in sorted(self._names(), key=self._size):
            if self._has_settled(name):
                yield from self._read_contents(name)
            if self._has_landed(name):
                yield from self._compile(name)
            else:
                self._wait_or_forget(name)
        lacking = {name for name in self._names() if not all(self._stamps(name))}
        for name in self._incomplete.keys() - lacking:
            del self._incomplete[name]

    def suppliers(self) -> list[Job]:
        return [self.context.job(TokenizerJob), self._in_parts]

    def facts(self) -> dict[str, str]:
        """Return why no new stream may start, for each set in parts of which that is so."""
        views = map(self._in_parts.view, self._names_in_parts())
        return {view.name: view.refusal(self.context.config.root) for view in views if view.errors}

    def current(self, name: str | None) -> str | None:
        if self._is_in_parts(name):
            return self._in_parts.current(name)
        snapshot = self._state(str(name)).in_service
        return snapshot.key if snapshot else None

    def may_build(self, name: str | None) -> bool:
        if self.listing is None:
            return True
        if self._is_in_parts(name) or self._in_parts.listing is None:
            return self._in_parts.may_build(name)
        state = self._state(str(name))
        # Nobody can say when a hung volume will be back, so a set that is in service is served.
        return state.in_service is None if self.is_hung else state.will_be_built

    def explain_absence(self, name: str | None) -> ShardfeedError:
        state, shortened = self._state(str(name)), self.context.shortened
        if self.listing is None or self._in_parts.listing is None:
            return NotReadyError("The daemon is still looking at its files.")
        if self._is_in_parts(name):
            return self._in_parts.explain_absence(name)
        if self.listing.hung:
            return NotReadyError(str(hung_volume(self.listing.hung)))
        if not any(state.stamps):
            names = sorted([*self._names(), *self._names_in_parts()])
            known = f"The sets are {listed(names, 30)}." if names else "It has no sets."
            return UnknownNameError(
                f"The daemon has no calibration set {name!r}. {self._missing_folder or known} A set "
                f"NAME is the tables in {self.context.config.root / SETS_FOLDER}/NAME, or the files "
                f"NAME_tokenize.txt, cal_NAME_q.npz and cal_NAME_d.npz in {state.folder}."
            )
        if refusal := state.refusal:
            return RejectedInputError(f"The set {name!r} was rejected. {shortened(refusal)}")
        if state.awaited:
            return NotReadyError(f"The set {name!r} waits for {listed(state.awaited)}.")
        why = f" {shortened(state.retry.problem)}" if state.retry and state.retry.problem else ""
        return NotReadyError(f"The set {name!r} is landing or being built.{why}")

    def explain_lag(self, name: str | None) -> ShardfeedError | None:
        if self._is_in_parts(name):
            return self._in_parts.explain_progress() if self.may_build(name) else None
        state = self._state(str(name))
        lags = f"The set {name!r} is not built with the settings that the stream's other sets have"
        if refusal := state.refusal:
            return RejectedInputError(
                f"{lags}, and was rejected. {self.context.shortened(refusal)}"
            )
        if state.left_behind:
            return NotReadyError(f"{lags}, and waits for {listed(state.left_behind)}.")
        if self.is_hung or self.may_build(name):
            return NotReadyError(
                f"The set {name!r} is being rebuilt, and does not yet agree with the rest."
            )
        if state.missing:
            return RejectedInputError(
                f"{lags}, and lacks a file. Put it back, or leave the set out."
            )
        return None

    def versions(self) -> Iterator[Version]:
        for name, record in sorted(self._sets.records.items()):
            if snapshot := self._state(name).in_service:
                version, title = version_of(snapshot.key), f"Set {name}"
                yield Version("calibration", name, version, record.built, title, snapshot.summary)
        yield from filter(None, map(self._in_parts.version, self._names_in_parts()))

    def own_problems(self) -> Iterator[Problem]:
        if self._missing_folder:
            yield self._missing_folder
        for state in map(self._state, self._names()):
            if state.record.lost:
                yield lost_build(state.text_file)
            yield from state.problems()
            yield from self._clash(state.name)

    def problems_for(self, name: str | None) -> Iterator[Problem]:
        if self._is_in_parts(name):
            yield from self._in_parts.problems_for(name)
            return
        yield from self._clash(str(name))
        state = self._state(str(name))
        if self.listing and self.listing.hung:
            yield hung_volume(self.listing.hung)
        for file in ("", *set_files(state.name)):
            if cause := self.listing and self.listing.unreadable.get(file):
                yield state.noting_last_good(error(state.folder / file, cause, "Make it readable"))
        if self._missing_folder:
            yield self._missing_folder
        if state.retry and state.retry.problem:
            yield state.noting_last_good(state.retry.problem)
        yield from state.problems()

    def status_sections(self) -> dict[str, Any]:
        rows = [self._state(name).status() for name in self._names()]
        rows += map(self._in_parts.status_row, self._names_in_parts())
        return {"sets": sorted(rows, key=lambda row: row["name"])}

    def _is_in_parts(self, name: str | None) -> bool:
        """A set of three files with the same name is served instead, while any of those is there."""
        has_no_files = not any(self._stamps(str(name)))
        return self.listing is not None and has_no_files and name in self._in_parts.names

    def _names_in_parts(self) -> list[str]:
        return sorted(filter(self._is_in_parts, self._in_parts.names))

    def _clash(self, name: str) -> Iterator[Problem]:
        if name in self._in_parts.names:
            cause = (
                f"the set {name} is also {set_files(name)[0]} and two archives, which are served"
            )
            yield error(
                self.context.config.root / SETS_FOLDER / name, cause, "Rename one of the two"
            )

    def _names(self) -> list[str]:
        """Return the names of all sets that have a file or a record."""
        files = self.listing.files if self.listing else {}
        names = {*self._sets.records, *self._landings.records, *filter(None, map(set_of, files))}
        return sorted(name for name in names if not self._is_in_parts(name))

    def _state(self, name: str) -> SetState:
        context, fingerprint = self.context, self._fingerprint(name)
        retries = (
            (self._landings.retries.get(name), self._files_fingerprint(name)),
            (self._sets.retries.get(name), fingerprint),
        )
        deadline = self._deadline(name)
        return SetState(
            name,
            _folder(context.config),
            self._stamps(name),
            self._sets.records.get(name, Record()),
            self._landings.last_good(name),
            is_current=self._sets.is_current(name, fingerprint),
            is_building=self._sets.is_building(name) or self._landings.is_building(name),
            retry=next((one for one, own in retries if one and one.fingerprint == own), None),
            is_overdue=deadline is not None and deadline <= context.wall_clock(),
        )

    def _stamps(self, name: str) -> Stamps:
        files = self.listing.files if self.listing else {}
        return tuple(map(files.get, set_files(name)))

    def _size(self, name: str) -> int:
        return sum(stamp.size for stamp in self._stamps(name) if stamp)

    def _files_fingerprint(self, name: str) -> Fingerprint:
        """Return the fingerprint for reading the set's contents, on which no setting bears."""
        pairs = zip(set_files(name), self._stamps(name), strict=True)
        return Fingerprint(tuple((file, stamp) for file, stamp in pairs if stamp))

    def _fingerprint(self, name: str) -> Fingerprint:
        settings = settings_text(compile_settings(self.context.config.calibration))
        return self._files_fingerprint(name)._replace(settings=settings)

    @property
    def _wait_seconds(self) -> float:
        return self.context.config.calibration.partial_wait_seconds if self.context.serving else 0

    def _deadline(self, name: str) -> float | None:
        """Return when a wait for some of the set's files becomes a problem, on the wall clock."""
        change = (
            self._landings.last_good(name)
            if all(self._stamps(name))
            else self._incomplete.get(name)
        )
        if self.listing is None or change is None:
            return None
        return change.since + self._wait_seconds if self._wait_seconds else 0

    def _wait_or_forget(self, name: str) -> None:
        """Have the job wake when the set's wait is overdue, and drop a set that is long gone."""
        assert self.listing is not None
        gap, stamps = self._incomplete.get(name), self._stamps(name)
        if not all(stamps) and (gap is None or gap.stamps != stamps):
            self._incomplete[name] = _IncompleteSet(stamps, self.context.wall_clock())
        if not (any(stamps) or self.listing.unreadable or self._is_retained(name)):
            self._sets.forget(name)
            self._landings.forget(name)
        elif deadline := self._deadline(name):
            self._wait_until(deadline)

    def _is_retained(self, name: str) -> bool:
        """Return whether a set whose files are gone has been used within the retention time."""
        config = self.context.config
        kept = max(config.server.retention_days * 86_400, config.calibration.partial_wait_seconds)
        entry = self.context.inventory.entries.get(self.current(name) or "")
        return bool(
            entry and self._wait_until(max(entry.used, self._incomplete[name].since) + kept)
        )

    def _wait_until(self, moment: float) -> bool:
        """Have the job wake at this moment on the wall clock. Return False if the moment has passed."""
        left = moment - self.context.wall_clock()
        if left > 0:
            self.wake(self.context.clock() + left)
        return left > 0

    def _has_settled(self, name: str) -> bool:
        assert self.listing is not None
        return all(self._stamps(name)) and self.listing.unsettled.isdisjoint(set_files(name))

    def _has_landed(self, name: str) -> bool:
        """Return whether the set's files, as they are now, are known to belong together."""
        is_read = self._landings.is_current(name, self._files_fingerprint(name))
        return is_read and self._has_settled(name) and not self._state(name).left_behind

    @property
    def _missing_folder(self) -> Problem | None:
        config = self.context.config
        if not (self.listing and self.listing.is_missing and config.calibration.is_set("dir")):
            return None
        return missing_folder(config.file, "calibration.dir", _folder(config))

    def _read_contents(self, name: str) -> Tasks:
        state, fingerprint = self._state(name), self._files_fingerprint(name)
        task = Task(read_contents, state.folder, name, tuple(dict(fingerprint.files).values()))
        to_result = functools.partial(self._next_landing, state)
        yield from self.builds.run(
            self._landings, name, fingerprint, task, state.text_file, to_result
        )

    def _next_landing(self, state: SetState, contents: SetContents) -> Landing:
        now, retry = self.context.wall_clock(), self._sets.retries.get(state.name)
        if not self.caught_up:  # the files may have changed long ago, while no daemon ran
            now = min(now, max(stamp.ctime_ns for stamp in contents.stamps) / 1e9)
        if state.landing is None:
            return first_landing(set_files(state.name), contents, state.record.result, now)
        return next_landing(
            set_files(state.name),
            state.landing,
            contents,
            state.built_digests,
            was_rejected=bool(state.record.rejection or (retry and retry.problem)),
            now=now,
            wait_seconds=self._wait_seconds,
        )

    def _compile(self, name: str) -> Tasks:
        """Compile the set. If that rejects files which release 0.1 accepted, withdraw its snapshot."""
        context, state, fingerprint = self.context, self._state(name), self._fingerprint(name)
        assert state.landing is not None
        stamps, digests = state.landing.contents.stamps, state.landing.contents.digests
        settings, paced = compile_settings(context.config.calibration), any(context.streamed())
        task = Task(
            compile_set, context.inventory.store, state.folder, name, stamps, settings, paced
        )
        to_result = functools.partial(BuiltSet, stamps=stamps, digests=digests)
        yield from self.builds.run(self._sets, name, fingerprint, task, state.text_file, to_result)
        record = self._sets.records.get(name, Record())
        is_rejected = record.rejection and record.fingerprint == fingerprint
        if is_rejected and record.result and record.result.was_compiled_unchecked_from(stamps):
            withdrawn = replace(record.result, is_withdrawn=True)
            self._sets.records[name] = replace(record, result=withdrawn)


def _folder(config: Config) -> Path:
    return config.resolve(config.calibration.dir)

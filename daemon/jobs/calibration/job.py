"""The calibration job: compile each set whose files changed, once all three have landed."""

import functools
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from shardfeed.daemon.build.job import Job, JobContext, Steps, Version
from shardfeed.daemon.build.target import Fingerprint, Record, settings_text
from shardfeed.daemon.build.task import Task
from shardfeed.daemon.config.schema import Config
from shardfeed.daemon.jobs.calibration.compile import CompileSettings, compile_set
from shardfeed.daemon.jobs.calibration.landing import (
    BuiltSet,
    Change,
    Stamps,
    built_set,
    left_behind,
)
from shardfeed.daemon.jobs.calibration.names import is_set_file, set_files, set_of
from shardfeed.daemon.problems import Problem, hung_volume, warning
from shardfeed.daemon.store.objects import ObjectKind
from shardfeed.daemon.watching.listing import Listing, WatchSpec
from shardfeed.protocol.errors import (
    NotReadyError,
    RejectedInputError,
    ShardfeedError,
    UnknownNameError,
)
from shardfeed.protocol.objects import version_of
from shardfeed.protocol.text import listed


class _Wait(NamedTuple):
    files: tuple[str, ...]
    is_overdue: bool


class CalibrationJob(Job):
    name = "calibration"
    group = "calibration"
    stores = (ObjectKind("calibration", "such set", is_mapped=True),)

    def __init__(self, context: JobContext) -> None:
        super().__init__(context)
        self._sets = self.targets("sets", BuiltSet, lambda built: (built.snapshot.key,))
        self._changes = context.catalog.table("set_changes", Change)
        self._waits: dict[str, _Wait] = {}
        """The sets that wait for some of their files."""

    @classmethod
    def inputs(cls, config: Config) -> WatchSpec:
        return WatchSpec(_folder(config), is_set_file)

    @classmethod
    def settings(cls, config: Config) -> object:
        return _folder(config), _compile_settings(config)

    def observe(self, listing: Listing) -> None:
        for file in listing.rewritten:
            name = str(set_of(file))
            self._sets.invalidate(name)
            if built := self._record(name).result:
                pairs = zip(set_files(name), built.stamps, strict=True)
                stamps = tuple(None if own == file else stamp for own, stamp in pairs)
                self._sets.amend(name, replace(built, stamps=stamps))
        super().observe(listing)

    def reconcile(self) -> Steps:
        # Small sets first, so that a large one holds up as little as possible.
        for name in sorted(self._names(), key=self._size):
            if not self._drop_if_long_gone(name) and self._has_landed(name):
                yield from self._compile(name)
        names = self._names()
        self._waits = {name: wait for name, wait in self._waits.items() if name in names}
        for name in self._changes.keys() - names:
            del self._changes[name]

    def current(self, name: str | None) -> str | None:
        built = self._sets.last_good(str(name))
        return built.snapshot.key if built else None

    def may_build(self, name: str | None) -> bool:
        if self.listing is None or self.is_hung:
            return True
        name = str(name)
        is_built = self._sets.is_current(name, self._fingerprint(name))
        return all(self._stamps(name)) and not is_built

    def explain_absence(self, name: str | None) -> ShardfeedError:
        name = str(name)
        if self.listing is None:
            return NotReadyError("The daemon is still looking at its files.")
        if self.listing.hung:
            return NotReadyError(str(hung_volume(self.listing.hung)))
        if not any(self._stamps(name)):
            known = (
                f"The sets are {listed(names, 30)}"
                if (names := self._names())
                else "It has no sets"
            )
            return UnknownNameError(
                f"The daemon has no calibration set {name!r}. {known}. A set NAME is the files "
                f"NAME_tokenize.txt, cal_NAME_q.npz and cal_NAME_d.npz in {_folder(self.context.config)}."
            )
        if refusal := self._refusal(name):
            return RejectedInputError(
                f"The set {name!r} was rejected. {self.context.shortened(refusal)}"
            )
        if name in self._waits:
            return NotReadyError(f"The set {name!r} waits for {listed(self._waits[name].files)}.")
        retry = self._sets.retries.get(name)
        why = f" {self.context.shortened(retry.problem)}" if retry and retry.problem else ""
        return NotReadyError(f"The set {name!r} is landing or being built.{why}")

    def explain_lag(self, name: str | None) -> ShardfeedError | None:
        name = str(name)
        lags = f"The set {name!r} is not built with the settings that the stream's other sets have"
        if refusal := self._refusal(name):
            return RejectedInputError(
                f"{lags}, and was rejected. {self.context.shortened(refusal)}"
            )
        if self.may_build(name):
            return NotReadyError(
                f"The set {name!r} is being rebuilt, and does not yet agree with the rest."
            )
        if not all(self._stamps(name)):
            return RejectedInputError(
                f"{lags}, and lacks a file. Put it back, or leave the set out."
            )
        return None

    def versions(self) -> Iterator[Version]:
        for name, record in sorted(self._sets.records.items()):
            if key := self.current(name):
                yield Version(
                    "calibration", name, version_of(key), record.built, title=f"Set {name}"
                )

    def own_problems(self) -> Iterator[Problem]:
        for name in self._names():
            record, built = self._record(name), self._sets.last_good(name)
            text = self._text_file(name)
            if record.rejection and all(self._stamps(name)):
                yield record.rejection
            if record.lost:
                yield self.lost_build(text)
            if built:
                yield from built.snapshot.warnings
            if built and built.left_behind:
                yield warning(
                    text,
                    f"set {name} was published though {' and '.join(built.left_behind)} did not "
                    "change with the rest, so its tokens and embeddings may not belong together",
                    "Replace what is old, or touch it if it is right",
                )
            if (wait := self._waits.get(name)) and wait.is_overdue:
                serving = "; its last snapshot stays in service" if built else ""
                cause = f"set {name} lacks {' and '.join(wait.files)}{serving}"
                yield warning(text, cause, "It is built when all three files are there")

    def status_sections(self) -> dict[str, Any]:
        return {"sets": [self._status_of(name) for name in self._names()]}

    def _names(self) -> list[str]:
        files = self.listing.files if self.listing else {}
        return sorted({*self._sets.records, *filter(None, map(set_of, files))})

    def _record(self, name: str) -> Record[BuiltSet]:
        return self._sets.records.get(name, Record())

    def _text_file(self, name: str) -> Path:
        text, _, _ = set_files(name)
        return _folder(self.context.config) / text

    def _stamps(self, name: str) -> Stamps:
        files = self.listing.files if self.listing else {}
        return tuple(map(files.get, set_files(name)))

    def _size(self, name: str) -> int:
        return sum(stamp.size for stamp in self._stamps(name) if stamp)

    def _fingerprint(self, name: str) -> Fingerprint:
        pairs = zip(set_files(name), self._stamps(name), strict=True)
        files = tuple((file, stamp) for file, stamp in pairs if stamp)
        return Fingerprint(files, settings_text(_compile_settings(self.context.config)))

    def _changed_since(self, name: str) -> float:
        """When the set's files were first seen as they are now, on the wall clock."""
        change, stamps = self._changes.get(name), self._stamps(name)
        if change is None or change.stamps != stamps:
            change = self._changes[name] = Change(stamps, self.context.wall_clock())
        return change.since

    def _wait_until(self, moment: float) -> bool:
        """Whether this moment on the wall clock is still to come. If so, the job wakes then."""
        left = moment - self.context.wall_clock()
        if left > 0:
            self.wake(self.context.clock() + left)
        return left > 0

    def _drop_if_long_gone(self, name: str) -> bool:
        """A set whose files are gone stays until it has been unused for the retention time."""
        assert self.listing is not None
        if any(self._stamps(name)) or self.listing.unreadable:
            return False
        config = self.context.config
        kept = max(config.server.retention_days * 86_400, config.calibration.partial_wait_seconds)
        entry = self.context.inventory.entries.get(self.current(name) or "")
        if entry and self._wait_until(max(entry.used, self._changed_since(name)) + kept):
            return False
        self._sets.forget(name)
        return True

    def _has_landed(self, name: str) -> bool:
        """Whether the set has changed, and waits for none of its files."""
        assert self.listing is not None
        self._waits.pop(name, None)
        if self._sets.is_current(name, self._fingerprint(name)):
            if name in self._changes:
                del self._changes[name]
            return False
        files, stamps = set_files(name), self._stamps(name)
        deadline = self._changed_since(name) + self.context.config.calibration.partial_wait_seconds
        missing = tuple(file for file, stamp in zip(files, stamps, strict=True) if not stamp)
        if awaited := missing or left_behind(name, self._record(name).result, stamps):
            is_overdue = not (self.context.serving and self._wait_until(deadline))
            if missing or not is_overdue:
                self._waits[name] = _Wait(awaited, is_overdue)
                return False
        return self.listing.unsettled.isdisjoint(files)

    def _compile(self, name: str) -> Steps:
        config, fingerprint = self.context.config, self._fingerprint(name)
        stamps = tuple(stamp for _, stamp in fingerprint.files)
        store, settings = self.context.inventory.store, _compile_settings(config)
        paced = any(self.context.streamed())
        task = Task(compile_set, store, _folder(config), name, stamps, settings, paced)
        to_result = functools.partial(built_set, name, self._record(name).result, stamps)
        yield from self.build(self._sets, name, fingerprint, task, self._text_file(name), to_result)

    def _refusal(self, name: str) -> Problem | None:
        """Why the set's files, as they are now, give no snapshot."""
        fingerprint, retry = self._fingerprint(name), self._sets.retries.get(name)
        if self._sets.is_current(name, fingerprint):
            return self._record(name).rejection
        if retry and retry.fingerprint == fingerprint and not retry.is_builders_fault:
            return retry.problem
        return None

    def _status_of(self, name: str) -> dict[str, Any]:
        built, wait = self._sets.last_good(name), self._waits.get(name)
        if self._sets.is_building(name):
            state = "building"
        elif wait:
            state = "waiting"
        elif self._refusal(name):
            state = "rejected"
        else:
            state = "ready" if built else "waiting"
        return {
            "name": name,
            "state": state,
            "snapshot": built and version_of(built.snapshot.key),
            "samples": built and built.snapshot.samples,
            "width": built and built.snapshot.width,
            "waiting_for": list(wait.files) if wait else [],
        }


def _folder(config: Config) -> Path:
    return config.resolve(config.calibration.dir)


def _compile_settings(config: Config) -> CompileSettings:
    section = config.calibration
    prefixes = tuple(section.query_prefix), tuple(section.doc_prefix)
    return CompileSettings(section.dim, *prefixes, section.bos, section.eos, section.pad)

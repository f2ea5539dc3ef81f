"""The job that has each part compiled once it has landed, and keeps each set's manifest up to date."""

from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from shardfeed.daemon.build.builds import Tasks
from shardfeed.daemon.build.job import Job, JobContext
from shardfeed.daemon.build.product import Product, Version
from shardfeed.daemon.build.target import Fingerprint
from shardfeed.daemon.build.task import Task
from shardfeed.daemon.build.writers import OpenFiles
from shardfeed.daemon.config.schema import Config
from shardfeed.daemon.jobs.calibration.compiler import CompiledSet
from shardfeed.daemon.jobs.calibration.parts.compiler import (
    PartSettings,
)
from shardfeed.daemon.jobs.calibration.parts.manifest import (
    Parts,
    draft_of,
    fitting_parts,
    store_draft,
)
from shardfeed.daemon.jobs.calibration.parts.names import (
    Part,
    is_part_file,
    parts_by_set,
    set_of,
    stem_of,
)
from shardfeed.daemon.jobs.calibration.parts.part_builds import Obstacle, PartBuilds, sets_folder
from shardfeed.daemon.jobs.calibration.parts.view import SetView
from shardfeed.daemon.jobs.calibration.set_state import status_row
from shardfeed.daemon.jobs.tokenizer.job import KnownTokenizer, TokenizerJob
from shardfeed.daemon.problems import Problem, error, hung_volume, warning
from shardfeed.daemon.store.objects import ObjectKind
from shardfeed.daemon.watching.listing import Listing, WatchSpec
from shardfeed.protocol.errors import NotReadyError, RejectedInputError, ShardfeedError
from shardfeed.protocol.objects import version_of
from shardfeed.protocol.streams.calibration.layouts import PART_KIND
from shardfeed.protocol.text import listed

MAX_PARTS = 10_000


class PartsJob(Job, Product):
    name = "sets"
    stores = (ObjectKind(PART_KIND, "part of a set", is_mapped=True),)
    has_many_tasks = True

    def __init__(self, context: JobContext) -> None:
        super().__init__(context)
        self._parts = PartBuilds(self)
        self._sets = self.builds.targets("sets_in_parts", CompiledSet, lambda one: (one.key,))
        self._tokenizer, self._open = KnownTokenizer(self), OpenFiles(self)
        self._listed: set[str] = set()
        """The sets that have a file now."""
        self._views: dict[str, SetView] = {}
        self._to_do: set[str] = set()
        """The sets that the running `reconcile` has yet to finish."""
        self._bytes_done = self._bytes_in_all = 0

    @classmethod
    def inputs(cls, config: Config) -> WatchSpec:
        return WatchSpec(sets_folder(config), is_part_file, recursive=True)

    @classmethod
    def settings(cls, config: Config) -> object:
        return config.calibration, sorted(config.calibration.model_fields_set)

    def follows(self, other: Job) -> bool:
        return isinstance(other, TokenizerJob)

    def observe(self, listing: Listing) -> None:
        self._parts.invalidate(listing.rewritten)
        self._listed = set(map(set_of, listing.files))
        super().observe(listing)

    def reconcile(self) -> Tasks:
        assert self.listing is not None
        listing = self.listing
        # A file that has only just gone, or that cannot be looked at, is taken to be there still.
        known = self._parts.known_files()
        files = {*listing.files, *(f for f in known if f in listing.unsettled or listing.hides(f))}
        sets = parts_by_set(files)
        self._forget_all_but(sets, set(map(stem_of, files)))
        self._to_do = set(sets)
        if sets and not self._tokenizer.is_absent:
            yield from self._tokenizer.update()
        settings = self._part_settings()
        due = {name: self._due_among(parts, settings) for name, parts in sets.items()}
        yield from self._open.check(
            self._folder, [file for parts in due.values() for part in parts for file in part.files]
        )
        sizes = {name: sum(map(self._parts.size, parts)) for name, parts in due.items()}
        self._bytes_done, self._bytes_in_all = 0, sum(sizes.values())
        for name in sorted(sets, key=sizes.__getitem__):  # so that a large set holds up few others
            for part in due[name]:
                if settings and not any(file in self._open.names for file in part.files):
                    yield from self._parts.build(part, settings, self._tokenizer.request)
                self._bytes_done += self._parts.size(part)
            yield from self._publish(name, sets[name], settings)
            self._to_do.remove(name)

    @property
    def is_off(self) -> bool:
        return not self.names

    @property
    def has_results(self) -> bool:
        return bool(self._sets.records)

    @property
    def settling(self) -> int:
        return len({*(self.listing.unsettled if self.listing else ()), *self._open.names})

    def may_build(self, name: str | None) -> bool:
        if name is None or self.listing is None:
            return self.is_working
        is_due = not self.caught_up or self.due <= self.context.clock()
        return name in self._listed and (
            is_due or name in self._to_do or self.view(name).is_landing
        )

    def explain_progress(self) -> NotReadyError | None:
        if not self.is_running:
            return None
        return self.waiting_error(
            "The daemon is building the sets", self._bytes_done, self._bytes_in_all
        )

    def own_problems(self) -> Iterator[Problem]:
        for view in self._views.values():
            yield from view.problems
        yield from self._open.problems()

    def summary(self) -> dict[str, Any]:
        return {"parts": self._parts.count}

    # The calibration job calls the methods of this group.

    @property
    def names(self) -> Collection[str]:
        return self._listed | self._sets.records.keys()

    def view(self, name: str) -> SetView:
        return self._views.get(name) or SetView(name)

    def current(self, name: str | None) -> str | None:
        compiled = self._sets.last_good(str(name))
        return compiled.key if compiled else None

    def version(self, name: str) -> Version | None:
        if (compiled := self._sets.last_good(name)) is None:
            return None
        version, built = version_of(compiled.key), self._sets.records[name].built
        return Version("calibration", name, version, built, f"Set {name}", compiled.summary)

    def explain_absence(self, name: str | None) -> ShardfeedError:
        view = self.view(str(name))
        if progress := self.explain_progress():
            return progress
        if view.errors:
            return RejectedInputError(view.refusal(self.context.config.root))
        if view.awaited:
            return NotReadyError(
                f"The set {name!r} waits for {listed(view.awaited)}. A part is a Parquet or Arrow table "
                "with vectors, or a matrix beside the table or the .jsonl file of its texts."
            )
        return NotReadyError(f"The set {name!r} is landing or being built.")

    def problems_for(self, name: str | None) -> Iterator[Problem]:
        if self.listing and self.listing.hung:
            yield hung_volume(self.listing.hung)
        yield from self.view(str(name)).problems

    def status_row(self, name: str) -> dict[str, Any]:
        view, compiled = self.view(name), self._sets.last_good(name)
        if self.is_running and name in self._to_do:
            state = "building"
        elif view.errors:
            state = "rejected"
        else:
            state = "ready" if compiled and not view.awaited else "waiting"
        return status_row(name, state, compiled, tuple(view.awaited))

    @property
    def _folder(self) -> Path:
        return sets_folder(self.context.config)

    def _part_settings(self) -> PartSettings | None:
        """Return what to compile with, or None while the root has a tokenizer that is not known."""
        section, tokenizer = self.context.config.calibration, self._tokenizer
        if not (tokenizer.is_absent or tokenizer.is_sound):
            return None
        dim = section.dim if section.is_set("dim") else None
        identity = None if tokenizer.is_absent else tokenizer.identity
        return PartSettings(section.text_column, section.embedding_column, dim, identity)

    def _due_among(self, parts: list[Part], settings: PartSettings | None) -> list[Part]:
        if settings is None or len(parts) > MAX_PARTS:
            return []
        return [part for part in parts if self._parts.is_due(part, settings)]

    def _publish(self, name: str, parts: list[Part], settings: PartSettings | None) -> Tasks:
        """Put the set's good parts in service, and note what is wrong with the others."""
        view = SetView(name, list(self._unreadable_in(name)))
        if len(parts) > MAX_PARTS:
            cause = f"it holds {len(parts):,} parts, and the limit is {MAX_PARTS:,}"
            view.problems.append(error(self._folder / name, cause, "Merge some, or make two sets"))
        elif settings is None:
            self._note(view, Obstacle(self._tokenizer.problem))
        elif fitting := self._parts_to_serve(view, parts, settings):
            draft = draft_of(name, fitting, self.context.config.calibration, settings.identity)
            task = Task(store_draft, self.context.inventory.store, draft)
            wanted = Fingerprint(settings=draft.compiled.key)
            yield from self.builds.run(self._sets, name, wanted, task, self._folder / name)
        self._views[name] = view

    def _parts_to_serve(self, view: SetView, parts: list[Part], settings: PartSettings) -> Parts:
        """Return the parts of the set's next version, or none if its last version should stay."""
        good, has_matrices = (
            self._parts.last_good(parts, settings),
            any(one.matrices for one in parts),
        )
        is_rebuilding = False
        for part in parts:
            if obstacle := self._parts.obstacle(part, settings, has_matrices=has_matrices):
                self._note(view, obstacle)
                is_missed = part.name not in good and self._parts.was_built(part)
                is_rebuilding |= is_missed and obstacle.problem is None
        by_path = {self._folder / name: compiled for name, compiled in good.items()}
        fitting, problems = fitting_parts(by_path, self._sets.last_good(view.name))
        view.problems += problems
        if len(good) == len(parts) and not (fitting or problems):
            cause, remedy = "its parts have no row", "Land a part that has some"
            view.problems.append(error(self._folder / view.name, cause, remedy))
        return {} if is_rebuilding else fitting

    def _note(self, view: SetView, obstacle: Obstacle) -> None:
        problem, awaited, since = obstacle
        view.awaited += [file.partition("/")[2] for file in awaited]
        wait = self._parts.wait_seconds if awaited else 0
        if problem is None:
            view.is_landing = True
        elif wait and (left := since + wait - self.context.wall_clock()) > 0:
            self.wake(self.context.clock() + left)
        else:
            view.problems.append(problem)

    def _unreadable_in(self, name: str) -> Iterator[Problem]:
        for file, cause in (self.listing or Listing()).unreadable.items():
            if set_of(file) in ("", name):
                remedy = "Make it readable; what was built from it stays in service"
                yield error(self._folder / file, cause, remedy)

    def _forget_all_but(self, sets: Collection[str], stems: Collection[str]) -> None:
        """Forget what has gone. A set with no file left may be unmounted, and stays while it is in use."""
        context, self._views = self.context, {n: v for n, v in self._views.items() if n in sets}
        for name in self._sets.records.keys() - sets:
            entry = context.inventory.entries.get(self.current(name) or "")
            days = context.config.server.retention_days
            if entry and (left := entry.used + days * 86_400 - context.wall_clock()) > 0:
                cause = "it holds no part now; the last good set stays in service"
                problem = warning(self._folder / name, cause, "Check that it is mounted")
                self._views[name] = SetView(name, [problem])
                self.wake(context.clock() + left)
            else:
                self._sets.forget(name)
        kept = self._sets.records.keys() - sets
        self._parts.forget(lambda name: stem_of(name) not in stems and set_of(name) not in kept)

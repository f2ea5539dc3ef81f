"""The shards job's second stage: assemble val.bin and val.json when the shards' heads change."""

import difflib
from collections.abc import Collection, Iterator
from typing import Any

from shardfeed.daemon.build.builds import SOLE, Tasks, lost_build
from shardfeed.daemon.build.job import problems_of_listing
from shardfeed.daemon.build.outputs import OutputJob
from shardfeed.daemon.build.product import Product, Version
from shardfeed.daemon.build.target import Fingerprint
from shardfeed.daemon.build.task import Task
from shardfeed.daemon.config.schema import Config
from shardfeed.daemon.jobs.shards.repeats import without_repeats
from shardfeed.daemon.jobs.shards.survey_stage import SurveyStage
from shardfeed.daemon.jobs.shards.val.assembly import (
    Assembled,
    Plan,
    ValVersion,
    assemble,
    documents_in,
    plan_val,
    restore,
    withdraw,
)
from shardfeed.daemon.jobs.shards.val.fetch import read_val_bin_chunk, read_val_json_chunk
from shardfeed.daemon.problems import Problem, warning
from shardfeed.daemon.store.outputs import Output
from shardfeed.protocol.errors import NotReadyError, ShardfeedError
from shardfeed.protocol.objects import version_of
from shardfeed.protocol.streams.validation.format import Encoding
from shardfeed.protocol.text import listed

_MANY_SOURCES = 64
_MOST_COMPARISONS = 2000


class ValStage(Product):
    """The version of val.bin that is in service. `job` keeps track of the files that are written for it."""

    serves_while_starting = False  # a run keeps the first version that it gets

    def __init__(self, job: OutputJob, surveys: SurveyStage) -> None:
        self._job, self._surveys, self.context, self.builds = job, surveys, job.context, job.builds
        self._val = self.builds.targets(
            "val", ValVersion, lambda val: (val.key, *val.joined_pieces)
        )
        self._plan: Plan | None = None
        """What val.bin should hold now, or None until the shards have been surveyed.

        The plan is too long to be a fingerprint, so `_update_plan` invalidates the target instead.
        """

    @property
    def is_behind(self) -> bool:
        """Whether the version in service is not what today's heads and `[val]` ask for."""
        record = self._val.records.get(SOLE)
        if record is None or record.result is None:
            return False
        is_built = self._val.is_current(SOLE, _fingerprint(self.context.config))
        return not (self._plan and is_built and record.rejection is None)

    @property
    def has_sources(self) -> bool:
        """Whether any shard gives val.bin a document today."""
        return bool(self._plan)

    def update(self) -> Tasks:
        """Build a new version if the plan has changed, and put back an output that is lost or altered."""
        config, store = self.context.config, self.context.inventory.store
        outputs, encoding = val_outputs(config), val_encoding(config)
        self._update_plan()
        if self._plan:
            has_version = self._val.last_good(SOLE) is not None
            task = Task(assemble, store, outputs, encoding, self._plan, has_version)
            fingerprint = _fingerprint(config)
            yield from self.builds.run(
                self._val, SOLE, fingerprint, task, outputs[0].path, self._note_assembled
            )
        elif self._plan is not None:
            self._val.withdraw_rejection(SOLE)
            if self._surveys.is_val_refuted and SOLE in self._val.records:
                yield from self._withdraw(outputs)
                return
        if (val := self._val.last_good(SOLE)) and SOLE not in self._val.retries:
            yield from self._job.keep_outputs(val.key, Task(restore, store, outputs, val.key))

    def current(self, name: str | None) -> str | None:
        val = self._val.last_good(SOLE)
        return val.key if val else None

    def versions(self) -> Iterator[Version]:
        if val := self._val.last_good(SOLE):
            built = self._val.records[SOLE].built
            yield Version("val", "val.bin", version_of(val.key), built, title="val.bin")

    def summary(self) -> dict[str, Any]:
        if (val := self._val.last_good(SOLE)) is None:
            return {}
        return {"sources": val.sources, "documents": val.documents, "tokens": val.tokens}

    def status_sections(self) -> dict[str, Any]:
        plan = self._plan or []
        return {
            "sources": [{"name": name, "documents": documents_in(parts)} for name, parts in plan]
        }

    def problems(self) -> Iterator[Problem]:
        config, surveys = self.context.config, self._surveys
        path, record = val_outputs(config)[0].path, self._val.records.get(SOLE)
        if record and record.rejection:
            yield record.rejection
        if record and record.lost:
            yield lost_build(path)
        if surveys.names:
            yield from _unmatched_warnings(config, surveys.selection.missing, surveys.names)
        if self._plan is None:
            return
        if len(self._plan) > _MANY_SOURCES:
            cause = f"it has more than {_MANY_SOURCES} sources, and grows with every shard"
            yield warning(
                path, cause, "Set val.group_by, so that the shards of one corpus are one source"
            )
        if record and record.result and not self._plan:
            cause = "no shard gives it a document now, so it stays as it was"
            remedy = f"Check that {config.shards.dir} is mounted and holds what val.sources names"
            yield warning(path, cause, remedy)
        for names in _sources_that_share_a_piece(self._plan):
            cause = f"{listed(names)} begin with the same documents, so it holds them twice or more"
            yield warning(path, cause, "Remove the copy, or list it in val.exclude")

    def explain_absence(self, name: str | None) -> ShardfeedError | None:
        surveys, val = self._surveys, self.context.config.val
        if not (surveys.names and val.exclude) or surveys.selection.shards or self._job.is_working:
            return None
        return NotReadyError(
            "There is no val.bin, since val.exclude leaves out every shard that val.sources matches. "
            "Change those keys, or land a shard with more than one document."
        )

    def problems_for(self, name: str | None) -> Iterator[Problem]:
        surveys = self._surveys
        yield from problems_of_listing(self._job.output_listing)
        yield from self.builds.problems()
        yield from self.problems()
        of_sources = (
            one for name, one in surveys.problems_by_shard() if name in surveys.selection.shards
        )
        yield from without_repeats(of_sources)
        yield from dict.fromkeys(problem for _, problem in surveys.text.problems_by_shard())

    def _withdraw(self, outputs: list[Output]) -> Tasks:
        """Take a version out of service that was cut from shards which were read wrongly."""
        if (yield from self.builds.run_once("withdraw", Task(withdraw, outputs), outputs[0].path)):
            self.context.inventory.touch(self.builds.objects())  # its time in retention starts now
            self._val.forget(SOLE)
            self._job.removed_outputs()

    def _update_plan(self) -> None:
        surveys = self._surveys
        if surveys.found is None or surveys.is_past_limit:
            self._plan = None
            return
        heads = surveys.heads() if surveys.found else {}
        plan = plan_val(surveys.selection, heads, self.context.config.val.docs_per_source)
        if plan != self._plan:
            self._plan = plan
            self._val.invalidate(SOLE)

    def _note_assembled(self, assembled: Assembled) -> ValVersion:
        if assembled.published:  # otherwise `keep_outputs` tries again, and reports the cause
            self._job.wrote_outputs(assembled.version.key, assembled.published)
        return assembled.version


def val_outputs(config: Config) -> list[Output]:
    path = config.resolve(config.val.path)
    beside = path.parent / f"{path.stem}.json"
    return [
        Output("val.bin", path, "val.path", config.root, config.state_dir, read_val_bin_chunk),
        Output("val.json", beside, "val.path", config.root, config.state_dir, read_val_json_chunk),
    ]


def val_encoding(config: Config) -> Encoding:
    return Encoding(config.val.format, config.shards.dtype, config.shards.separator)


def _fingerprint(config: Config) -> Fingerprint:
    return Fingerprint(settings=repr(val_encoding(config)))


def _sources_that_share_a_piece(plan: Plan) -> list[list[str]]:
    """Return each group of sources that begin with the same documents."""
    holders: dict[str, list[str]] = {}
    for name, parts in plan:
        for piece, _, _ in parts:
            holders.setdefault(piece, []).append(name)
    return [names for names in holders.values() if len(names) > 1]


def _unmatched_warnings(
    config: Config, entries: list[str], names: Collection[str]
) -> Iterator[Problem]:
    for entry in entries:
        remedy = "It joins val.bin when it lands"
        if len(names) * len(entries) < _MOST_COMPARISONS:
            base = entry.removeprefix(f"{config.shards.dir}/")
            for nearest in difflib.get_close_matches(base, names, n=1, cutoff=0.9):
                remedy += f"; the nearest shard is {nearest}"
        cause = f"no shard in {config.shards.dir} matches {entry}"
        yield warning(config.file, cause, remedy, "val.sources")

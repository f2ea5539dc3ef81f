"""The shards job's first stage: decide which shards to survey, and keep the last good survey of each."""

import itertools
import os
from collections.abc import Collection, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from shardfeed.daemon.build.builds import Builds, Tasks, lost_build
from shardfeed.daemon.build.job import Job
from shardfeed.daemon.build.target import Fingerprint, settings_text
from shardfeed.daemon.build.task import BuilderError, Outcome, Task
from shardfeed.daemon.config.schema import Config
from shardfeed.daemon.jobs.shards.contents.layout import ContradictionError
from shardfeed.daemon.jobs.shards.contents.masks import (
    is_mask_name,
    mask_names,
    orphaned_mask_error,
)
from shardfeed.daemon.jobs.shards.contents.separator_position import (
    first_of_each_series,
    followed_firsts,
)
from shardfeed.daemon.jobs.shards.folder import (
    ClassifiedFiles,
    OtherInputs,
    PassedOver,
    ShardFiles,
    classify_files,
    is_excluded,
    no_shard_warning,
    owners_of,
    passed_over_status,
    shard_files,
    tally_passed_over,
    unmatched_entries,
    watch_spec,
)
from shardfeed.daemon.jobs.shards.history import (
    keep_after_contradiction,
    merge_with_last_survey,
    readable_shard,
)
from shardfeed.daemon.jobs.shards.prefixes import Prefix, Prefixes
from shardfeed.daemon.jobs.shards.repeats import without_repeats
from shardfeed.daemon.jobs.shards.survey_task import (
    JUDGED_KEYS,
    StoredHead,
    Survey,
    SurveyRequest,
    SurveySettings,
    find_changed_shards,
    survey_shards,
)
from shardfeed.daemon.jobs.shards.val_sources import ValSelection, documents_taken, select_sources
from shardfeed.daemon.jobs.text.job import TextJob
from shardfeed.daemon.problems import Problem, error, missing_folder, warning
from shardfeed.daemon.watching.listing import Listing, WatchSpec
from shardfeed.protocol.streams.tokens.ledger import MAX_NAMES_BYTES, MAX_SHARDS
from shardfeed.protocol.streams.tokens.names import NameMatcher, ending_of, is_shard_name
from shardfeed.protocol.streams.tokens.shard import Shard

_SHARDS_PER_TASK = 512
_LONGEST_RECHECK_SECONDS = 3600


class SurveyStage:
    """The last good survey of each shard in `job`'s folder, from which the later stages work."""

    def __init__(self, job: Job, builds: Builds, text: TextJob) -> None:
        self._job, self.context, self.builds, self.text = job, job.context, builds, text
        self._targets = self.builds.targets("shards", Survey, _objects_of)
        self.prefixes = Prefixes(self.context.catalog)
        self.selection = ValSelection([], frozenset(), [])
        """The shards that `[val]` takes."""
        self.names: Collection[str] = ()
        """The shards that are listed or still have a survey. `selection` was made from them."""
        self._selected_by: object = None
        """The `[val]` settings that `selection` was made with."""
        self._names_bytes = 0
        self.found: int | None = None
        """The number of shards in the folder, or None until the folder has been listed."""
        self._updated_from = Listing()
        """The listing that the last `update` worked from. `listing` may be newer."""
        self._files = ClassifiedFiles({}, {})
        """The files of that listing."""
        self._recheck_at = self._recheck_after = 0.0
        self._series_firsts: Collection[str] = ()
        """The first shard of each series."""
        self._followed_firsts: Collection[str] = ()
        """The first shard of each series in which `[val]` takes a later shard."""
        self._unreadable: dict[str, str] = {}
        """All that the watcher could not examine. `listing` leaves out the names that are excluded."""
        self._unmatched: list[tuple[str, str]] = []

    @property
    def listing(self) -> Listing | None:
        return self._job.listing

    @property
    def has_foreign_shards(self) -> bool:
        """Whether any surveyed file is a shard that was not made from text, even a rejected one."""
        return any(
            one.rejection
            or (one.result and not one.result.not_a_shard and one.result.head_ends is None)
            for one in self._targets.records.values()
        )

    @property
    def is_past_limit(self) -> bool:
        """Whether the shards are too many, or their names too long, for a stream's ledger."""
        return (self.found or 0) > MAX_SHARDS or self._names_bytes > MAX_NAMES_BYTES

    @property
    def is_val_refuted(self) -> bool:
        """Whether a head that val.bin took has proved wrong, and no other is left to replace it."""
        surveys = [one.result for one in self._targets.records.values() if one.result]
        return any(one.is_refuted for one in surveys) and not any(one.head for one in surveys)

    def heads(self) -> dict[str, StoredHead]:
        """Return each shard's last good head.

        A head that was cut under another dtype or separator is left out, since it would corrupt val.bin.
        """
        shards = self.context.config.shards
        return {
            name: head
            for name, record in self._targets.records.items()
            if record.result and not record.lost and (head := record.result.head)
            if head.dtype == shards.dtype and head.separator == shards.separator
        }

    def readable(self) -> list[tuple[Shard, Survey]]:
        """Return the shards whose tokens can be read now, each with its survey.

        One that was made from text holds out only what val.bin takes, since it may be one document.
        """
        pairs = [
            (shard, record.result)
            for record in self._targets.records.values()
            if record.result and (shard := readable_shard(record))
        ]
        if not any(survey.head_ends for _, survey in pairs):
            return pairs
        heads, wanted = self.heads(), self.context.config.val.docs_per_source
        taken: dict[str, int] = {}
        for _, shards in self.selection.sources:
            taken.update(documents_taken(shards, heads, wanted))
        for at, (shard, survey) in enumerate(pairs):
            if survey.head_ends:
                ends = 0, *survey.head_ends
                held_out = ends[min(taken.get(shard.name, 0), len(survey.head_ends))]
                pairs[at] = shard._replace(held_out=held_out), survey
        return pairs

    def problems_by_shard(self) -> Iterator[tuple[str, Problem]]:
        """Yield the name and the problem of each file that has settled. A folder's name ends in a slash."""
        if self.listing is None:
            return
        folder = shards_folder(self.context.config)
        for name, cause in self.listing.unreadable.items():
            is_file = is_shard_name(name) and ending_of(name)
            yield (
                name if is_file else f"{name or '.'}/",
                error(folder / name, cause, "Make it readable"),
            )
        for name in self._files.shards:
            record, retry = self._targets.records.get(name), self._targets.retries.get(name)
            if retry and retry.problem:
                found = [retry.problem]
            elif record and record.rejection:
                found = [record.rejection]
            else:
                found = list(record.result.warnings) if record and record.result else []
            if found and self.listing.unsettled.isdisjoint(shard_files(name)):
                yield from ((name, problem) for problem in found)

    def landing(self) -> set[str]:
        """Return the shards that are still being written."""
        unsettled = self.listing.unsettled if self.listing else frozenset()
        return {*self._unfinished(), *(unsettled & self._files.shards.keys())}

    def with_landing_masks(self) -> list[str]:
        """Return the shards whose loss masks are still being written."""
        masks = set(filter(is_mask_name, self.listing.unsettled)) if self.listing else set()
        return [name for name in self._files.shards if masks and masks & {*mask_names(name)}]

    def observe(self, listing: Listing) -> Listing:
        """Take in a new listing, and return it without the problems of the files that are excluded."""
        for name in owners_of(listing.rewritten, listing.files):
            self._targets.invalidate(name)
        settings = self.context.config.shards
        self._unreadable = listing.unreadable
        unreadable = {
            n: why for n, why in listing.unreadable.items() if not is_excluded(n, settings)
        }
        return replace(listing, unreadable=unreadable)

    def update(self) -> Tasks:
        """Forget the shards that have gone, and survey those that are new or changed and have settled."""
        assert self.listing is not None
        listing, records = self.listing, self._targets.records
        self._updated_from = listing
        self._files = classify_files(listing.files, self.context.config.shards)
        shards = self._files.shards
        self.found, self._names_bytes = len(shards), len(os.fsencode("".join(shards)))
        if self.is_past_limit:
            return
        self._unmatched = unmatched_entries(
            replace(listing, unreadable=self._unreadable), self.context.config.shards
        )
        # A folder with no shard at all may mean an unmounted volume or a wrong setting. So in that
        # case no survey is forgotten.
        if shards:
            for name in records.keys() - shards.keys():
                if name not in listing.unsettled and not listing.hides(name):
                    self._targets.forget(name)
        self._update_selection(shards.keys() | records.keys())
        self._recheck_unfinished()
        outdated = self._outdated_requests(shards)
        ready = [
            request
            for request in outdated
            if listing.unsettled.isdisjoint(shard_files(request.name))
            and self._targets.needs_build(request.name, _fingerprint(request))
        ]
        for first in range(0, len(ready), _SHARDS_PER_TASK):
            yield from self._run_surveys(ready[first : first + _SHARDS_PER_TASK])
        if shards:
            waiting = [
                r.name for r in outdated if not self._targets.is_current(r.name, _fingerprint(r))
            ]
            yield from self._withdraw_changed([*waiting, *(records.keys() - shards.keys())])
        if self._unfinished():
            self._job.wake(self._recheck_at)

    def problems(self) -> Iterator[Problem]:
        folder = shards_folder(self.context.config)
        if (self.found or 0) > MAX_SHARDS:
            cause = f"it holds {self.found:,} shards, and the limit is {MAX_SHARDS:,}"
            yield error(folder, cause, "Merge some, or use two roots")
        elif self.is_past_limit:
            cause = (
                f"its shards' paths take {self._names_bytes:,} bytes together, and the limit is "
                f"{MAX_NAMES_BYTES:,}"
            )
            yield error(folder, cause, "Shorten them, merge some shards, or use two roots")
        yield from self._problems_of_settings()
        yield from self.orphaned_masks().values()
        if (
            self.found is not None
            and not self._may_hold_a_shard()
            and (found := self._passed_over())
        ):
            yield no_shard_warning(folder, found)
        yield from without_repeats(self._problems_of_surveys())

    def orphaned_masks(self) -> dict[str, Problem]:
        """Return an error for each loss mask that has settled with no shard beside it."""
        folder = shards_folder(self.context.config)
        names = sorted(self._files.orphaned_masks - self._updated_from.unsettled)
        return {name: orphaned_mask_error(folder / name) for name in names}

    def status_sections(self) -> dict[str, Any]:
        return passed_over_status(self._passed_over())

    def _problems_of_settings(self) -> Iterator[Problem]:
        config = self.context.config
        if self.listing and self.listing.is_missing and config.shards.is_set("dir"):
            yield missing_folder(config.file, "shards.dir", shards_folder(config))
            return
        to_come = NameMatcher(set(self.text.shards_to_come() if self._unmatched else ()))
        for key, entry in self._unmatched:
            if to_come.match(entry).names:
                continue
            cause = f"no file in {config.shards.dir} matches {entry}"
            yield warning(config.file, cause, "Correct it, unless the file has yet to land", key)

    def _problems_of_surveys(self) -> Iterator[Problem]:
        folder = shards_folder(self.context.config)
        present = self.listing.files if self.listing else {}
        for name, record in self._targets.records.items():
            if record.lost:
                yield lost_build(folder / name)
            if name not in present:
                continue
            if record.rejection:
                yield record.rejection
            elif record.result:
                yield from record.result.warnings

    def _may_hold_a_shard(self) -> bool:
        """Return whether the folder holds a shard, or a file that may yet prove to be one."""
        return not all(map(self._why_not_a_shard, self._files.shards))

    def _passed_over(self) -> PassedOver:
        listing, files = self._updated_from, self._files
        by_content = {name: what for name in files.shards if (what := self._why_not_a_shard(name))}
        return tally_passed_over(listing, files, by_content, other_inputs_of(self.context.config))

    def _why_not_a_shard(self, name: str) -> str:
        """Return what the survey found the file to be instead of a shard, or else an empty string."""
        record = self._targets.records.get(name)
        return (
            record.result.not_a_shard if record and record.result and not record.rejection else ""
        )

    def _update_selection(self, names: Collection[str]) -> None:
        val = self.context.config.val
        if (names, val) != (self.names, self._selected_by):
            self.names, self._selected_by = names, val
            self.selection = select_sources(names, val.sources, val.exclude, val.group_by)
            self._series_firsts = firsts = first_of_each_series(names)
            self._followed_firsts = followed_firsts(self.selection.shards, firsts)

    def _unfinished(self) -> list[str]:
        """Return the shards that end in a long run of zeros, which their writers have yet to fill."""
        records = self._targets.records.items()
        return [
            name
            for name, one in records
            if one.result and one.result.unfinished and not one.rejection
        ]

    def _recheck_unfinished(self) -> None:
        """Have the unfinished shards surveyed again from time to time.

        A shard that is filled through a memory map may change with no new stamp and no file event.
        """
        if (now := self.context.clock()) < self._recheck_at:
            return
        unfinished = self._unfinished()
        for name in unfinished:
            self._targets.invalidate(name)
        # The wait doubles each time, since a shard may end in zeros for good.
        wait = 2 * self._recheck_after if unfinished else 0
        least = self.context.config.watch.rescan_seconds * (1 + len(unfinished) // 100)
        self._recheck_after = max(least, min(wait, _LONGEST_RECHECK_SECONDS))
        self._recheck_at = now + self._recheck_after

    def _outdated_requests(self, shards: dict[str, ShardFiles]) -> list[SurveyRequest]:
        """Return a request for each shard whose files or settings have changed, in name order."""
        config = self.context.config
        # Each landing runs the loop below for every shard, so all eight settings are made beforehand.
        choices = {}
        for role in itertools.product((False, True), repeat=3):
            settings = _survey_settings(config, *role)
            choices[role] = settings, settings_text(settings)
        requests, records, matched = [], self._targets.records, self.selection.shards
        for name, files in shards.items():
            settings, text = choices[
                name in matched, name in self._series_firsts, name in self._followed_firsts
            ]
            record = records.get(name)
            if record is None or record.fingerprint != (files, text):
                requests.append(SurveyRequest(name, files, settings))
        return sorted(requests, key=lambda request: request.name)

    def _run_surveys(self, requests: list[SurveyRequest]) -> Tasks:
        """Survey these shards in one task. If one of them kills the builder, go on without it."""
        folder = shards_folder(self.context.config)
        for request in requests:
            self._targets.begin_attempt(request.name)
        outcomes, failure = yield Task(
            survey_shards, folder, self.context.inventory.store, requests
        )
        if failure is None:
            for request, outcome in zip(requests, outcomes, strict=True):
                self._record(request, outcome, folder / request.name)
        elif isinstance(failure, BuilderError) and failure.input is not None:
            (culprit,) = [request for request in requests if request.name == failure.input]
            self._record(culprit, Outcome(None, failure), folder / culprit.name)
            if innocent := [request for request in requests if request is not culprit]:
                yield from self._run_surveys(innocent)
        else:
            for request in requests:
                self._record(request, Outcome(None, failure), folder)

    def _record(self, request: SurveyRequest, outcome: Outcome, file: Path) -> None:
        before = self._targets.last_good(request.name)
        if outcome.value:
            if shard := outcome.value.shard:
                self.prefixes.add(
                    shard.digest, Prefix(outcome.value.prefix, self.context.wall_clock())
                )
            outcome = Outcome(merge_with_last_survey(before, outcome.value, request.files))
        elif before and isinstance(outcome.failure, ContradictionError):
            self._targets.amend(request.name, keep_after_contradiction(before, request.settings))
        self.builds.record(self._targets, request.name, _fingerprint(request), outcome, file)

    def _withdraw_changed(self, names: list[str]) -> Tasks:
        """Take those of these shards whose tokens have changed out of the corpus.

        This keeps new rounds away from a shard that is being rewritten, and cannot be surveyed yet.
        """
        folder, records = shards_folder(self.context.config), self._targets.records
        surveys = {
            name: survey for name in names if name in records and (survey := records[name].result)
        }
        if shards := [survey.shard for survey in surveys.values() if survey.shard]:
            lost = yield from self.builds.run_once(
                "withdraw", Task(find_changed_shards, folder, shards), folder
            )
            for name in lost or ():
                self._targets.amend(name, replace(surveys[name], shard=None))


def shards_spec(config: Config) -> WatchSpec:
    return watch_spec(shards_folder(config), config.shards, other_inputs_of(config))


def shards_folder(config: Config) -> Path:
    return config.resolve(config.shards.dir)


def other_inputs_of(config: Config) -> OtherInputs:
    return OtherInputs.within(shards_folder(config), config)


def unset_keys(config: Config) -> tuple[str, ...]:
    """Return those of `JUDGED_KEYS` that the configuration leaves at their defaults."""
    return tuple(key for key in JUDGED_KEYS if not config.shards.is_set(key))


def _survey_settings(
    config: Config, is_matched: bool, is_first: bool, is_followed: bool
) -> SurveySettings:
    shards = config.shards
    return SurveySettings(
        shards.dtype,
        shards.separator,
        before=shards.separator_position == "before",
        allow_zero_tail=shards.allow_zero_tail,
        documents=config.val.docs_per_source if is_matched else 0,
        unset=unset_keys(config),
        is_first=is_first and (is_matched or is_followed),
        is_followed=is_followed,
    )


def _fingerprint(request: SurveyRequest) -> Fingerprint:
    return Fingerprint(request.files, settings_text(request.settings))


def _objects_of(survey: Survey) -> tuple[str, ...]:
    return (survey.head.piece,) if survey.head else ()

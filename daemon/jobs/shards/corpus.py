"""The shards job's last stage: store the list of the readable shards whenever it changes."""

import glob
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from shardfeed.daemon.build.builds import SOLE, Builds
from shardfeed.daemon.build.job import JobContext, problems_of_listing
from shardfeed.daemon.build.product import Product
from shardfeed.daemon.build.target import Fingerprint
from shardfeed.daemon.build.task import Outcome
from shardfeed.daemon.config.schema import Config
from shardfeed.daemon.corpus import holdouts
from shardfeed.daemon.corpus.objections import objections_to_settings
from shardfeed.daemon.corpus.snapshot import CorpusFacts, pack_corpus, unpack_corpus
from shardfeed.daemon.jobs.shards.survey_stage import SurveyStage, shards_folder, shards_spec
from shardfeed.daemon.jobs.shards.val.stage import ValStage
from shardfeed.daemon.jobs.shards.val_sources import (
    ValSelection,
    looks_like_validation,
    select_sources,
    source_names,
)
from shardfeed.daemon.problems import Problem, hung_volume, warning
from shardfeed.protocol.errors import NotReadyError, RejectedInputError, ShardfeedError
from shardfeed.protocol.objects import DamagedObjectError, version_of
from shardfeed.protocol.streams.documents import Separator
from shardfeed.protocol.streams.tokens.shard import Shard
from shardfeed.protocol.text import listed


@dataclass(frozen=True)
class StoredCorpus:
    """The catalog's record of a corpus. `key` is that of the list of shards in the store."""

    key: str
    shards: int
    tokens: int
    folder: str = ""
    """The `shards.dir` that the shards lie in."""


class CorpusStage(Product):
    """The corpus that is in service."""

    serves_while_starting = False  # a list of shards from before a restart may be unreadable now

    def __init__(
        self, context: JobContext, builds: Builds, surveys: SurveyStage, val: ValStage
    ) -> None:
        self.context, self.builds, self._surveys, self._val = context, builds, surveys, val
        self._corpus = self.builds.targets("corpus", StoredCorpus, lambda corpus: (corpus.key,))
        self._shards: list[Shard] | None = None
        """The list that the last `update` made, or None before the first."""
        self._holdout_warnings: list[Problem] = []
        self._unmatched_reserved: list[Problem] = []
        self._facts: CorpusFacts | None = None
        self._source_rows: list[dict[str, Any]] = []
        self._source_rows_key: object = None
        """The corpus and the `val.group_by` that `_source_rows` was made for."""
        self._folder_is_checked = False
        """Whether the shards have been looked for in the `shards.dir` that is configured now."""
        self._set_served_folder()

    def reloaded(self) -> None:
        self._folder_is_checked = False
        self._facts = None

    def update(self) -> None:
        surveys, self._facts = self._surveys, None
        self._folder_is_checked = True
        if not surveys.found or surveys.is_past_limit:
            return
        shards, folder = self._apply_holdouts(), self.context.config.shards.dir
        if not shards and self._is_of_another_folder():
            return
        if shards != self._shards:
            self._shards = shards
            self._corpus.invalidate(SOLE)
        fingerprint = Fingerprint(settings=folder)
        if not shards:
            self.context.inventory.touch(self.builds.objects())
            self._corpus.forget(SOLE)
        elif self._corpus.needs_build(SOLE, fingerprint):
            state_dir = self.context.config.state_dir
            self.builds.record(self._corpus, SOLE, fingerprint, self._store(shards), state_dir)
        self._set_served_folder()

    def current(self, name: str | None) -> str | None:
        corpus = self._corpus.last_good(SOLE)
        return corpus.key if corpus else None

    def explain_lag(self, name: str | None) -> ShardfeedError | None:
        """Return why no new stream may start on the corpus in service, if there is a reason.

        That corpus stays in service for the streams that are under way.
        """
        surveys = self._surveys
        why = " ".join(str(self.context.shortened(one)) for one in self.problems_for(name))
        if surveys.is_past_limit or self._is_of_another_folder():
            return RejectedInputError(f"No new token stream starts on the last good shards. {why}")
        if surveys.found == 0 and not (surveys.listing and surveys.listing.hung):
            cause = (
                f"{self.context.config.shards.dir} holds no shard now. Check that it is mounted."
            )
            return NotReadyError(f"{cause} {why}".strip())
        return None

    def problems(self) -> Iterator[Problem]:
        yield from self._holdout_warnings
        yield from self._unmatched_reserved
        if self._folder_is_checked and self._is_of_another_folder():
            cause = (
                f"it holds no readable shard, so token streams still read {self.context.shards_dir}"
            )
            yield warning(
                self.context.config.file, cause, "Correct it, or land the shards", "shards.dir"
            )

    def status_sections(self) -> dict[str, Any]:
        corpus = self._corpus.last_good(SOLE) or StoredCorpus("", 0, 0)
        snapshot = version_of(corpus.key) or None
        if self._source_rows_key != (rows_key := (corpus.key, self.context.config.val.group_by)):
            self._source_rows_key = rows_key
            self._source_rows = _status_rows(self._last_shards() if corpus.key else [], rows_key[1])
        return {
            "corpus": {"snapshot": snapshot, "shards": corpus.shards, "tokens": corpus.tokens},
            "corpus_sources": self._source_rows,
        }

    def facts(self) -> CorpusFacts:
        if self._facts is None:
            self._facts = _gather_facts(
                self._surveys, self._val, self._last_shards(), self._reserved()
            )
        return self._facts

    def look_up(self, keys: Iterable[str]) -> dict[str, str]:
        """Return the digests of the prefixes of the shards that have these digests."""
        return self._surveys.prefixes.of(keys)

    def problems_for(self, name: str | None) -> Iterator[Problem]:
        """Yield the problems of the folder as a whole. A stream finds those of its shards in `facts`."""
        config, surveys = self.context.config, self._surveys
        whole = {str(config.file), str(shards_folder(config))}
        yield from self.builds.problems()
        yield from (problem for problem in self.problems() if problem not in self._holdout_warnings)
        of_listing = problems_of_listing(surveys.listing, shards_spec(config))
        of_surveys = (*of_listing, *surveys.builds.problems(), *surveys.problems())
        yield from (problem for problem in of_surveys if problem.file in whole)
        if surveys.listing and surveys.listing.hung:
            yield hung_volume(surveys.listing.hung)

    def _is_of_another_folder(self) -> bool:
        """Return whether the corpus in service lists a folder that is no longer `shards.dir`."""
        configured = shards_folder(self.context.config)
        return self.current(None) is not None and self.context.shards_dir != configured

    def _set_served_folder(self) -> None:
        """Have feeders read from the folder of the corpus in service, even if `shards.dir` has changed."""
        config, corpus = self.context.config, self._corpus.last_good(SOLE)
        self.context.shards_dir = config.resolve((corpus and corpus.folder) or config.shards.dir)

    def _apply_holdouts(self) -> list[Shard]:
        """Return the readable shards with their hold-outs, and renew the facts and warnings about them."""
        config, surveyed = self.context.config, self._surveys.readable_shards()
        reserved = self._reserved()
        # While an earlier val.bin stays in service, so must the hold-outs that it was cut under.
        floor = self._last_shards() if self._val.is_behind else []
        shards = holdouts.for_corpus(surveyed, reserved.shards, floor)
        self._facts = _gather_facts(self._surveys, self._val, shards, reserved)
        self._holdout_warnings = list(_holdout_warnings(config, surveyed, shards, self._facts))
        self._unmatched_reserved = [
            warning(
                config.file,
                f"no shard in {config.shards.dir} matches {entry}, so it keeps nothing from training",
                "Correct it, unless the shard has yet to land",
                "val.reserved",
            )
            for entry in reserved.missing
            if entry not in self._facts.missing_reserved
        ]
        return shards

    def _reserved(self) -> ValSelection:
        """Return what `val.reserved` matches. Until the folder has been listed, go by the last corpus."""
        entries, surveys = self.context.config.val.reserved, self._surveys
        if not entries:
            return select_sources((), ())
        return select_sources(
            surveys.names or {shard.name for shard in self._last_shards()}, entries, [], None
        )

    def _last_shards(self) -> list[Shard]:
        if self._shards is None and (key := self.current(None)):
            with suppress(DamagedObjectError):  # the audit reports that
                return unpack_corpus(self.context.inventory.store.read(key))
        return self._shards or []

    def _store(self, shards: list[Shard]) -> Outcome:
        """Store the list from this process, since sending it to a builder would cost more than that."""
        try:
            key = self.context.inventory.store.put("corpus", pack_corpus(shards))
        except OSError as failure:
            return Outcome(None, failure)
        tokens = sum([shard.tokens for shard in shards])
        return Outcome(StoredCorpus(key, len(shards), tokens, self.context.config.shards.dir))


def _gather_facts(
    surveys: SurveyStage, val_stage: ValStage, corpus: Sequence[Shard], reserved: ValSelection
) -> CorpusFacts:
    """Collect what feeders need to know, besides the corpus, to refuse a stream or to warn it."""
    context = surveys.context
    shards, val = context.config.shards, context.config.val
    problems: dict[str, dict[str, str]] = {"error": {}, "warning": {}}
    for name, problem in surveys.problems_by_shard():
        # No stream reads a reserved shard, but its fault may be that of a setting which all share.
        level = "warning" if name in reserved.shards else problem.level
        problems[level].setdefault(name, str(context.shortened(problem)))
    trained = (shard.name for shard in corpus if not shard.is_held_out_whole)
    is_before, positions = shards.separator_position == "before", surveys.separators_before()
    return CorpusFacts(
        separator=Separator(shards.separator, is_before),
        other_position=frozenset(name for name in positions if positions[name] != is_before),
        unseparated=frozenset(surveys.unseparated()),
        has_validation=val_stage.has_sources,
        reserved=reserved.shards,
        reserved_content=tuple(shard for shard in corpus if shard.name in reserved.shards),
        missing_reserved=tuple(entry for entry in reserved.missing if not glob.has_magic(entry)),
        named_as_validation=frozenset(
            () if val.is_set("reserved") else filter(looks_like_validation, trained)
        ),
        default_documents=None if val.is_set("docs_per_source") else val.docs_per_source,
        rejected=problems["error"],
        doubted=problems["warning"],
        landing=frozenset(surveys.landing()),
    )


def _holdout_warnings(
    config: Config, surveyed: Sequence[Shard], corpus: Sequence[Shard], facts: CorpusFacts
) -> Iterator[Problem]:
    folder = shards_folder(config)
    for objection in objections_to_settings(corpus, facts):
        cause = f"{objection.cause}, so token streams that are new are refused"
        yield warning(config.file, cause, objection.remedy)
    whole = (shard.name for shard in surveyed if shard.is_held_out_whole)
    if short := sorted(name for name in whole if name not in facts.reserved):
        yield warning(
            folder,
            f"too few documents leave nothing to train on in {listed(short)}: a shard with no more "
            f"than val.docs_per_source = {config.val.docs_per_source:,} is held out whole",
            "Check shards.separator, or lower that key, or list such shards in val.exclude to train on "
            "them, or in val.reserved if this is meant",
        )


def _status_rows(shards: Sequence[Shard], group_by: str | None) -> list[dict[str, Any]]:
    """Return a row of `status` for each source, largest first. `tokens` counts those to train on."""
    rows: dict[str, dict[str, Any]] = {}
    names = source_names([shard.name for shard in shards], group_by)
    for name, shard in zip(names, shards, strict=True):
        row = rows.setdefault(name, {"name": name, "shards": 0, "tokens": 0, "held_out": 0})
        held_out = min(shard.held_out, shard.tokens)
        row["shards"] += 1
        row["tokens"] += shard.tokens - held_out
        row["held_out"] += held_out
    return sorted(rows.values(), key=lambda row: (-row["tokens"], row["name"]))

"""The shards job's last stage: store the list of the indexed shards whenever it changes."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from shardfeed.daemon.build.builds import SOLE, Builds
from shardfeed.daemon.build.job import JobContext, problems_of_listing
from shardfeed.daemon.build.product import Product
from shardfeed.daemon.build.target import Fingerprint
from shardfeed.daemon.build.task import Outcome
from shardfeed.daemon.config.schema import Config
from shardfeed.daemon.corpus import holdouts
from shardfeed.daemon.corpus.objections import objections_to_settings
from shardfeed.daemon.corpus.snapshot import Corpus, CorpusFacts
from shardfeed.daemon.jobs.shards.facts import gather_facts, with_facts_of_text
from shardfeed.daemon.jobs.shards.index.job import IndexJob
from shardfeed.daemon.jobs.shards.index.task import IndexRequest
from shardfeed.daemon.jobs.shards.survey_stage import SurveyStage, shards_folder, shards_spec
from shardfeed.daemon.jobs.shards.val.stage import ValStage
from shardfeed.daemon.jobs.shards.val_sources import (
    ValSelection,
    select_sources,
    source_names,
)
from shardfeed.daemon.jobs.text.recipe import shards_named_for_texts
from shardfeed.daemon.problems import Problem, warning
from shardfeed.protocol.errors import NotReadyError, RejectedInputError, ShardfeedError
from shardfeed.protocol.files import written_whole
from shardfeed.protocol.objects import DamagedObjectError, snapshot_name, version_of
from shardfeed.protocol.streams.documents import Separator
from shardfeed.protocol.streams.tokens.reader import EDITS_FILE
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
    is_indexed: bool = False


class CorpusStage(Product):
    """The corpus that is in service."""

    serves_while_starting = False  # a list of shards from before a restart may be unreadable now

    def __init__(
        self,
        context: JobContext,
        builds: Builds,
        surveys: SurveyStage,
        val: ValStage,
        index: IndexJob,
    ) -> None:
        self.context, self.builds, self._surveys, self._val = context, builds, surveys, val
        self._corpus = self.builds.targets("corpus", StoredCorpus, lambda corpus: (corpus.key,))
        self._index = index
        self._readable: Sequence[Shard] | None = None
        """The readable shards as of the last `update`, indexed or not, or None before the first."""
        self._published: Corpus | None = None
        self._validation = val.current(None)
        """The version of val.bin that `status` names with the corpus. It waits for the shards' indexes,
        so that the name changes only once for a landing."""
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
        readable, folder = self._apply_holdouts(), self.context.config.shards.dir
        if not readable and self._is_of_another_folder():
            return
        self._readable, last = readable, self._last_corpus()
        corpus = self._corpus_of(readable, last)
        if corpus != last or not self._index.has_work:
            self._validation = self._val.current(None)
        if corpus != self._published:
            self._announce_edits(last, corpus)
            self._published = corpus
            self._corpus.invalidate(SOLE)
        fingerprint = Fingerprint(settings=folder)
        if not readable:
            self.context.inventory.touch(self.builds.objects())
            self._corpus.forget(SOLE)
        elif self._corpus.needs_build(SOLE, fingerprint):
            state_dir = self.context.config.state_dir
            self.builds.record(self._corpus, SOLE, fingerprint, self._store(corpus), state_dir)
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

    def explain_wait(self) -> NotReadyError | None:
        is_behind = self._index.has_work or self._known_facts().coming
        return self._index.explain_wait() if is_behind else self._surveys.text.explain_progress()

    def until_complete(self) -> Iterator[NotReadyError]:
        for name in self._known_facts().coming:
            while name in self._known_facts().coming:
                yield self._index.explain_wait()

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
        keys = [corpus.key, self._validation if corpus.is_indexed else None]
        snapshot = snapshot_name(map(version_of, filter(None, keys))) if corpus.shards else None
        if self._source_rows_key != (rows_key := (corpus.key, self.context.config.val.group_by)):
            self._source_rows_key = rows_key
            self._source_rows = _status_rows(
                self._last_corpus().shards if corpus.key else [], rows_key[1]
            )
        return {
            "corpus": {"snapshot": snapshot, "shards": corpus.shards, "tokens": corpus.tokens},
            "corpus_sources": self._source_rows,
        }

    def facts(self) -> CorpusFacts:
        corpus = version_of(self.current(None) or "")
        facts = replace(self._known_facts(), corpus=corpus, indexing=self.explain_wait())
        return with_facts_of_text(facts, self._surveys.text)

    def look_up(self, keys: Iterable[str]) -> dict[str, str]:
        """Return the digests of the prefixes of the shards that have these digests."""
        return self._surveys.prefixes.of(keys)

    def problems_for(self, name: str | None) -> Iterator[Problem]:
        """Yield the problems of the folder as a whole. A stream finds those of its shards in `facts`."""
        config, surveys = self.context.config, self._surveys
        hung = surveys.listing and surveys.listing.hung
        whole = {str(path) for path in (config.file, shards_folder(config), hung) if path}
        yield from self.builds.problems()
        yield from (problem for problem in self.problems() if problem not in self._holdout_warnings)
        of_listing = problems_of_listing(surveys.listing, shards_spec(config))
        of_surveys = (*of_listing, *surveys.builds.problems(), *surveys.problems())
        yield from (problem for problem in of_surveys if problem.file in whole)

    def _is_of_another_folder(self) -> bool:
        """Return whether the corpus in service lists a folder that is no longer `shards.dir`."""
        configured = shards_folder(self.context.config)
        return self.current(None) is not None and self.context.shards_dir != configured

    def _set_served_folder(self) -> None:
        """Have feeders read from the folder of the corpus in service, even if `shards.dir` has changed."""
        config, corpus = self.context.config, self._corpus.last_good(SOLE)
        self.context.shards_dir = config.resolve((corpus and corpus.folder) or config.shards.dir)

    def _known_facts(self) -> CorpusFacts:
        if self._facts is None:
            self._facts = gather_facts(
                self._surveys, self._val, self._index, self._last_readable(), self._reserved()
            )
        return self._facts

    def _with_indexes(self) -> list[Shard]:
        """Tell the index job of the readable shards, and return them, each with its index if it has one."""
        readable, default = self._surveys.readable(), self.context.config.shards.separator
        self._index.follow(
            IndexRequest(
                shard,
                survey.files,
                Separator(
                    default if survey.separator is None else survey.separator, survey.is_before
                ),
            )
            for shard, survey in readable
        )
        if self._index.is_off:
            return [shard for shard, _ in readable]
        results = ((shard, self._index.result(shard.name)) for shard, _ in readable)
        return [shard.indexed_as(result.shard) if result else shard for shard, result in results]

    def _corpus_of(self, readable: list[Shard], last: Corpus) -> Corpus:
        """Return the corpus to publish. A shard that is being indexed again keeps its last entry."""
        if self._index.is_off:
            return Corpus(tuple(sorted(readable)))
        facts = self._known_facts()
        again = {shard.name for shard in facts.unindexed} - facts.rejected.keys()
        kept = [shard for shard in last.shards if shard.name in again] if again else []
        shards = sorted([shard for shard in (*readable, *kept) if shard.index_version])
        reserved = {shard.index_version for shard in shards if shard.name in facts.reserved}
        return Corpus(tuple(shards), tuple(sorted(reserved)), is_indexed=True)

    def _announce_edits(self, last: Corpus, now: Corpus) -> None:
        """Tell the readers if a shard has changed in a way that its sampled blocks may not show."""
        known = {shard.name: shard for shard in last.shards if shard.full_digest}
        for shard in now.shards:
            before = known.get(shard.name, shard)
            if before.full_digest == shard.full_digest or not (
                result := self._index.result(shard.name)
            ):
                continue
            may_be_longer = before.tokens < shard.tokens and result.grown_from != before.full_digest
            if may_be_longer or before.content == shard.content:
                path = Path(self.context.inventory.store.path(EDITS_FILE))
                with written_whole(path, durable=False) as file:
                    file.write(shard.full_digest.encode())
                return

    def _apply_holdouts(self) -> list[Shard]:
        """Return the readable shards with their hold-outs, and renew the facts and warnings about them."""
        config, surveyed = self.context.config, self._with_indexes()
        reserved = self._reserved()
        # While an earlier val.bin stays in service, so must the hold-outs that it was cut under.
        floor = self._last_readable() if self._val.is_behind else []
        shards = holdouts.for_corpus(surveyed, reserved.shards, floor)
        self._facts = gather_facts(self._surveys, self._val, self._index, shards, reserved)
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
            surveys.names or {shard.name for shard in self._last_readable()}, entries, [], None
        )

    def _last_readable(self) -> Sequence[Shard]:
        return self._last_corpus().shards if self._readable is None else self._readable

    def _last_corpus(self) -> Corpus:
        if self._published is None and (key := self.current(None)):
            with suppress(DamagedObjectError):  # the audit reports that
                return Corpus.parse(self.context.inventory.store.read(key))
        return self._published or Corpus(())

    def _store(self, corpus: Corpus) -> Outcome:
        """Store the list from this process, since sending it to a builder would cost more than that."""
        try:
            key = self.context.inventory.store.put("corpus", corpus.dump())
        except OSError as failure:
            return Outcome(None, failure)
        tokens, folder = sum([one.tokens for one in corpus.shards]), self.context.config.shards.dir
        return Outcome(StoredCorpus(key, len(corpus.shards), tokens, folder, corpus.is_indexed))


def _holdout_warnings(
    config: Config, surveyed: Sequence[Shard], corpus: Sequence[Shard], facts: CorpusFacts
) -> Iterator[Problem]:
    folder = shards_folder(config)
    for objection in objections_to_settings(corpus, facts):
        cause = f"{objection.cause}, so token streams that are new are refused"
        yield warning(config.file, cause, objection.remedy)
    whole = {shard.name for shard in surveyed if shard.is_held_out_whole} - facts.reserved
    if of_texts := shards_named_for_texts(config, whole):
        # A text may be one document, so only a source that has nothing else is worth a warning.
        trained = [shard.name for shard in surveyed if not shard.is_held_out_whole]
        with_more = set(source_names(trained, config.val.group_by))
        sources = zip(of_texts, source_names(of_texts, config.val.group_by), strict=True)
        whole -= {name for name, source in sources if source in with_more}
    if short := sorted(whole):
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

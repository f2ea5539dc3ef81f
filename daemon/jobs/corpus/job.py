"""The corpus job: store the list of the readable shards whenever it changes."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from shardfeed.daemon.build.job import SOLE, Job, JobContext, Steps
from shardfeed.daemon.build.target import Fingerprint
from shardfeed.daemon.build.task import Outcome
from shardfeed.daemon.config.schema import Config
from shardfeed.daemon.corpus import holdouts
from shardfeed.daemon.corpus.snapshot import CorpusFacts, pack_corpus, unpack_corpus
from shardfeed.daemon.jobs.corpus.facts import gather_facts
from shardfeed.daemon.jobs.corpus.sources import by_source
from shardfeed.daemon.jobs.corpus.warnings import holdout_warnings
from shardfeed.daemon.jobs.shards.job import ShardsJob
from shardfeed.daemon.jobs.shards.selection import Selection, select
from shardfeed.daemon.jobs.val.job import ValJob
from shardfeed.daemon.problems import Problem, hung_volume, warning
from shardfeed.daemon.store.objects import ObjectKind
from shardfeed.protocol.errors import NotReadyError, RejectedInputError, ShardfeedError
from shardfeed.protocol.objects import DamagedObjectError, version_of
from shardfeed.protocol.streams.tokens.shard import Shard


@dataclass(frozen=True)
class Corpus:
    key: str
    shards: int
    tokens: int
    folder: str = ""
    """The `shards.dir` that it lists."""


class CorpusJob(Job):
    name = "corpus"
    group = "val"
    is_quick = True
    stores = (ObjectKind("corpus", "shard that token streams can read"),)
    serves_while_starting = False  # a list of shards from before a restart may be unreadable now

    def __init__(self, context: JobContext) -> None:
        super().__init__(context)
        self._corpus = self.targets("corpus", Corpus, lambda corpus: (corpus.key,))
        self._shards: list[Shard] | None = None
        self._warnings: list[Problem] = []
        self._unmatched: list[Problem] = []
        self._facts: CorpusFacts | None = None
        self._sources: list[dict[str, Any]] = []
        self._listed_for: object = None
        self._serve_from_folder()

    @classmethod
    def settings(cls, config: Config) -> object:
        return (
            config.val.reserved,
            config.val.is_set("reserved"),
            config.val.is_set("docs_per_source"),
        )

    def follows(self, other: Job) -> bool:
        return isinstance(other, ShardsJob | ValJob)

    def reloaded(self) -> None:
        super().reloaded()
        self._facts = None

    def reconcile(self) -> Steps:
        surveys, self._facts = self.context.job(ShardsJob), None
        # After a reload in the middle of a pass, the surveys are still those of the old settings.
        if not (surveys.caught_up and surveys.found) or surveys.is_past_limit:
            return
        shards, folder = self._with_holdouts(surveys), self.context.config.shards.dir
        if not shards and self._is_of_another_folder():
            return
        if shards != self._shards:
            self._shards = shards
            self._corpus.invalidate(SOLE)
        fingerprint = Fingerprint(settings=folder)
        if not shards:
            self.context.inventory.touch(self.objects())
            self._corpus.forget(SOLE)
        elif self._corpus.needs_build(SOLE, fingerprint):
            state_dir = self.context.config.state_dir
            self.record(self._corpus, SOLE, fingerprint, self._store(shards), state_dir)
        self._serve_from_folder()
        yield from ()

    def current(self, name: str | None) -> str | None:
        corpus = self._corpus.last_good(SOLE)
        return corpus.key if corpus else None

    def explain_lag(self, name: str | None) -> ShardfeedError | None:
        """The last corpus stays in service for streams that are under way, but no new one takes it."""
        surveys = self.context.job(ShardsJob)
        why = " ".join(str(self.context.shortened(one)) for one in self.problems_for(name))
        if surveys.is_past_limit or self._is_of_another_folder():
            return RejectedInputError(f"No new token stream starts on the last good shards. {why}")
        if surveys.found == 0 and not surveys.is_hung:
            cause = (
                f"{self.context.config.shards.dir} holds no shard now. Check that it is mounted."
            )
            return NotReadyError(f"{cause} {why}".strip())
        return None

    def own_problems(self) -> Iterator[Problem]:
        yield from self._warnings
        yield from self._unmatched
        if self.caught_up and self._is_of_another_folder():
            cause = (
                f"it holds no readable shard, so token streams still read {self.context.shards_dir}"
            )
            yield warning(
                self.context.config.file, cause, "Correct it, or land the shards", "shards.dir"
            )

    def status_sections(self) -> dict[str, Any]:
        corpus = self._corpus.last_good(SOLE) or Corpus("", 0, 0)
        snapshot = version_of(corpus.key) or None
        if self._listed_for != (listed_for := (corpus.key, self.context.config.val.group_by)):
            self._listed_for = listed_for
            self._sources = by_source(self._last_shards() if corpus.key else [], listed_for[1])
        return {
            "corpus": {"snapshot": snapshot, "shards": corpus.shards, "tokens": corpus.tokens},
            "corpus_sources": self._sources,
        }

    def facts(self) -> CorpusFacts:
        if self._facts is None:
            self._facts = gather_facts(self.context, self._last_shards(), self._reserved())
        return self._facts

    def look_up(self, keys: Iterable[str]) -> dict[str, str]:
        return self.context.job(ShardsJob).prefixes.of(keys)

    def problems_for(self, name: str | None) -> Iterator[Problem]:
        """Those of the whole folder. A stream finds those of its own shards in `facts`."""
        config, surveys = self.context.config, self.context.job(ShardsJob)
        whole = {str(config.file), str(config.resolve(config.shards.dir))}
        yield from (problem for problem in self.problems() if problem not in self._warnings)
        yield from (problem for problem in surveys.problems() if problem.file in whole)
        if surveys.listing and surveys.listing.hung:
            yield hung_volume(surveys.listing.hung)

    def _is_of_another_folder(self) -> bool:
        config = self.context.config
        return self.current(None) is not None and self.context.shards_dir != config.resolve(
            config.shards.dir
        )

    def _serve_from_folder(self) -> None:
        config, corpus = self.context.config, self._corpus.last_good(SOLE)
        self.context.shards_dir = config.resolve((corpus and corpus.folder) or config.shards.dir)

    def _with_holdouts(self, surveys: ShardsJob) -> list[Shard]:
        config, surveyed = self.context.config, surveys.readable_shards()
        reserved = self._reserved()
        # While an earlier val.bin stays in service, so must the hold-outs that it was cut under.
        floor = self._last_shards() if self.context.job(ValJob).is_behind else []
        shards = holdouts.for_corpus(surveyed, reserved.shards, floor)
        self._facts = gather_facts(self.context, shards, reserved)
        self._warnings = list(holdout_warnings(config, surveyed, shards, self._facts))
        self._unmatched = [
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

    def _reserved(self) -> Selection:
        """Until the folder has been listed, it goes by the names in the last corpus."""
        entries, surveys = self.context.config.val.reserved, self.context.job(ShardsJob)
        if not entries:
            return select((), [], [], None)
        return select(
            surveys.names or {shard.name for shard in self._last_shards()}, entries, [], None
        )

    def _last_shards(self) -> list[Shard]:
        if self._shards is None and (key := self.current(None)):
            with suppress(DamagedObjectError):  # the audit reports that
                return unpack_corpus(self.context.inventory.store.read(key))
        return self._shards or []

    def _store(self, shards: list[Shard]) -> Outcome:
        """Not in a builder: sending the list there would cost more than writing it."""
        try:
            key = self.context.inventory.store.put("corpus", pack_corpus(shards))
        except OSError as failure:
            return Outcome(None, failure)
        tokens = sum([shard.tokens for shard in shards])
        return Outcome(Corpus(key, len(shards), tokens, self.context.config.shards.dir))

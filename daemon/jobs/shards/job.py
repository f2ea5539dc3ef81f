"""The shards job. It runs its three stages in turn, each on the results of those before it."""

from collections.abc import Iterable, Iterator
from typing import Any

from shardfeed.daemon.build.builds import Builds, Tasks
from shardfeed.daemon.build.job import Job, JobContext
from shardfeed.daemon.build.outputs import OutputJob
from shardfeed.daemon.build.product import Product, Version
from shardfeed.daemon.config.schema import Config
from shardfeed.daemon.corpus.index_file import INDEX_KIND
from shardfeed.daemon.corpus.snapshot import CORPUS_AS_LIST, indexes_of
from shardfeed.daemon.jobs.shards.corpus import CorpusStage
from shardfeed.daemon.jobs.shards.index.job import IndexJob
from shardfeed.daemon.jobs.shards.survey_stage import (
    SurveyStage,
    other_inputs_of,
    shards_spec,
    unset_keys,
)
from shardfeed.daemon.jobs.shards.val.assembly import VAL_AS_LIST, pieces_of
from shardfeed.daemon.jobs.shards.val.stage import ValStage, val_outputs
from shardfeed.daemon.jobs.text.job import TextJob
from shardfeed.daemon.jobs.tokenizer.job import TokenizerJob
from shardfeed.daemon.problems import Problem
from shardfeed.daemon.store.history import DELTA_KIND, references_of_delta
from shardfeed.daemon.store.objects import ObjectKind
from shardfeed.daemon.store.outputs import Output
from shardfeed.daemon.watching.listing import Listing, WatchSpec


class ShardsJob(OutputJob):
    name = "val"  # `status` and the metrics know this job by its output
    is_quick = True
    stores = (
        ObjectKind("piece", "head of a shard"),
        ObjectKind(
            "val", "val.bin", refers_to=("piece",), references=pieces_of, as_list=VAL_AS_LIST
        ),
        ObjectKind(
            "corpus",
            "shard that token streams can read",
            refers_to=(INDEX_KIND,),
            references=indexes_of,
            as_list=CORPUS_AS_LIST,
        ),
        ObjectKind(
            DELTA_KIND,
            "earlier version",
            refers_to=("piece", INDEX_KIND),
            references=references_of_delta,
        ),
    )

    def __init__(self, context: JobContext) -> None:
        super().__init__(context)
        self.text = context.job(TextJob)
        self.surveys = SurveyStage(self, self.add_builds(), self.text)
        self.val = ValStage(self, self.surveys)
        self.index = context.job(IndexJob)
        self.index.on_change = self.wake
        self.corpus = CorpusStage(context, self.add_builds(), self.surveys, self.val, self.index)

    @classmethod
    def inputs(cls, config: Config) -> WatchSpec:
        return shards_spec(config)

    @classmethod
    def outputs(cls, config: Config) -> list[Output]:
        return val_outputs(config)

    @classmethod
    def settings(cls, config: Config) -> object:
        # Some keys are checked more strictly while they have their defaults.
        val_keys_set = config.val.is_set("reserved"), config.val.is_set("docs_per_source")
        shards = config.shards, unset_keys(config), other_inputs_of(config)
        return shards, config.val.model_dump(), val_keys_set

    def reconcile(self) -> Tasks:
        if not self.is_paused(self.surveys.builds):
            yield from self.surveys.update()
        # Who may read val.bin is restricted before it is written, and relaxed only afterwards.
        may_write = not self.is_paused(self.val.builds) and (yield from self.narrow_audience())
        if may_write:
            yield from self.make_outputs()
        self._update_corpus()
        if (yield from self.index.index_if_quick()):
            self._update_corpus()
        if may_write:
            yield from self.widen_audience()

    def _update_corpus(self) -> None:
        self.corpus.update()
        for product in self.products().values():
            self.context.history.note_newest(product.current(None))

    def follows(self, other: Job) -> bool:
        """A daemon's watcher sees each shard that is made from text. `build` has no watcher."""
        return other is self.text and not self.context.serving

    def suppliers(self) -> list[Job]:
        return [self.context.job(TokenizerJob), self.text]

    def is_paused(self, builds: Builds) -> bool:
        """A volume that hangs pauses only the stage that uses it. The corpus needs neither volume."""
        listings = {self.surveys.builds: self.listing, self.val.builds: self.output_listing}
        listing = listings.get(builds)
        return listing is not None and listing.hung is not None

    def make_outputs(self) -> Tasks:
        return self.val.update()

    def products(self) -> dict[str, Product]:
        return {"val": self.val, "corpus": self.corpus}

    @property
    def is_behind(self) -> bool:
        return self.val.is_behind

    def observe(self, listing: Listing) -> None:
        super().observe(self.surveys.observe(listing))
        self.index.observe_shards(listing)
        self.text.observe_shards(listing)

    def reloaded(self) -> None:
        super().reloaded()
        self.corpus.reloaded()

    def versions(self) -> Iterable[Version]:
        return self.val.versions()

    def own_problems(self) -> Iterator[Problem]:
        for stage in (self.surveys, self.val, self.corpus):
            yield from stage.problems()

    def summary(self) -> dict[str, Any]:
        return self.val.summary() | super().summary()

    def status_sections(self) -> dict[str, Any]:
        sections = self.surveys.status_sections() | self.val.status_sections()
        return sections | self.corpus.status_sections()

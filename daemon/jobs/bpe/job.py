"""The BPE job: export the table when the tokenizer's content changes, and keep its file in place."""

from collections.abc import Callable, Iterator
from typing import Any

from shardfeed.daemon.build.builds import SOLE, Tasks, lost_build
from shardfeed.daemon.build.job import JobContext
from shardfeed.daemon.build.outputs import OutputJob, publish_object
from shardfeed.daemon.build.product import Product, Version
from shardfeed.daemon.build.target import Fingerprint, settings_text
from shardfeed.daemon.build.task import Task
from shardfeed.daemon.config.schema import Config
from shardfeed.daemon.jobs.bpe.export import (
    REVISION,
    ExportedTable,
    ExportSettings,
    concerns_shards,
    export_table,
)
from shardfeed.daemon.jobs.shards.job import ShardsJob
from shardfeed.daemon.jobs.tokenizer.job import source_location, tokenizer_spec
from shardfeed.daemon.problems import Problem, warning
from shardfeed.daemon.store.objects import ObjectKind
from shardfeed.daemon.store.outputs import Output, read_object_chunk
from shardfeed.daemon.watching.listing import Listing, WatchSpec
from shardfeed.protocol.errors import RejectedInputError, ShardfeedError
from shardfeed.protocol.objects import version_of

_OUTPUT = "tokenizer.bpe.bin"
_UNLESS_UNRELATED = "If the shards come from another tokenizer, set bpe.matches_shards = false"


class BpeJob(OutputJob, Product):
    name = "bpe"
    stores = (ObjectKind("bpe", "BPE table"), ObjectKind("pipeline", "loaded tokenizer"))

    def __init__(self, context: JobContext) -> None:
        super().__init__(context)
        self._table = self.builds.targets("bpe", ExportedTable, lambda exported: (exported.key,))
        self._reloaded_at = context.wall_clock()
        self.before_publishing: Callable[[ExportedTable], Callable[[], None] | None] = lambda _: (
            None
        )
        """A hook that the encoder job sets, to remove a stale encoder file.

        The builder calls the function that the hook returns just before it replaces the table.
        """
        # What is installed may have changed since a tokenizer was rejected.
        if (record := self._table.records.get(SOLE)) and record.rejection:
            self._table.invalidate(SOLE)
        self._renew_lost_pipeline()

    @classmethod
    def inputs(cls, config: Config) -> WatchSpec | None:
        return tokenizer_spec(config)

    @classmethod
    def outputs(cls, config: Config) -> list[Output]:
        path = config.resolve(config.bpe.path)
        return [Output(_OUTPUT, path, "bpe.path", config.root, config.state_dir, read_object_chunk)]

    @classmethod
    def settings(cls, config: Config) -> object:
        return _export_settings(config), config.bpe.path

    @property
    def is_off(self) -> bool:
        has_none_to_give = self._not_bpe_warning() and not (self.in_service or self.is_working)
        return self.context.config.bpe.is_off or bool(has_none_to_give)

    def reloaded(self) -> None:
        super().reloaded()
        self._reloaded_at = self.context.wall_clock()

    def notice_losses(self) -> None:
        super().notice_losses()
        self._renew_lost_pipeline()

    def objects(self) -> Iterator[str]:
        yield from super().objects()
        if (exported := self._table.last_good(SOLE)) and exported.pipeline:
            yield exported.pipeline

    def observe(self, listing: Listing) -> None:
        if listing.rewritten:
            self._table.invalidate(SOLE)
        super().observe(listing)

    def make_outputs(self) -> Tasks:
        if self.context.config.bpe.is_off:
            return
        listing = self.listing or Listing()  # a tokenizer on the hub has no files to watch
        if self._is_absent():
            self._table.withdraw_rejection(SOLE)
        elif not (listing.unsettled or listing.unreadable):
            yield from self._export(listing)
        if exported := self._table.last_good(SOLE):
            (output,) = self.outputs(self.context.config)
            store = self.context.inventory.store
            task = Task(
                publish_object, store, exported.key, output, self.before_publishing(exported)
            )
            yield from self.keep_outputs(exported.key, task)

    @property
    def in_service(self) -> ExportedTable | None:
        """The export whose table is in place, if there is one."""
        exported = self._table.last_good(SOLE)
        if exported is None or self.context.config.bpe.is_off:
            return None
        return exported if self.has_written(exported.key) else None

    def why_no_table(self) -> Problem | None:
        """Return why no table will come, if the job is turned off or has rejected its tokenizer."""
        config, record = self.context.config, self._table.records.get(SOLE)
        if config.bpe.is_off:
            remedy = "Set it to a BPE tokenizer"
            return warning(config.file, "it is false, so none is made", remedy, "bpe.source")
        return record.rejection if record and not self.is_working else None

    def current(self, name: str | None) -> str | None:
        return self.in_service.key if self.in_service else None

    def explain_absence(self, name: str | None) -> ShardfeedError | None:
        if why := self.why_no_table():
            return RejectedInputError(f"The daemon has no BPE table. {self.context.shortened(why)}")
        return None

    def versions(self) -> Iterator[Version]:
        if key := self.current(None):
            built = self._table.records[SOLE].built
            yield Version("bpe", _OUTPUT, version_of(key), built, title=_OUTPUT)

    def summary(self) -> dict[str, Any]:
        if (exported := self._table.last_good(SOLE)) is None:
            return super().summary()
        return {"tokens": exported.tokens, "merges": exported.merges} | super().summary()

    def own_problems(self) -> Iterator[Problem]:
        config, record = self.context.config, self._table.records.get(SOLE)
        if config.bpe.is_off:
            return
        exported, not_bpe = self._table.last_good(SOLE), self._not_bpe_warning()
        if not_bpe and exported:
            stays = "those of the earlier tokenizer stay as they were"
            yield not_bpe._replace(cause=f"{not_bpe.cause}, and {stays}")
        elif record and record.rejection:
            yield record.rejection
        if record and record.lost:
            yield lost_build(self.outputs(config)[0].path)
        is_unreadable = self.listing is not None and bool(self.listing.unreadable)
        is_named = config.bpe.is_set("source") and not is_unreadable
        if self._is_absent() and (exported or is_named):
            yield _missing_tokenizer_warning(config, has_table=exported is not None)
        if exported is None or not_bpe:
            return
        yield from (problem for problem in exported.warnings if not concerns_shards(problem))
        if config.bpe.matches_shards and self.context.job(ShardsJob).surveys.has_foreign_shards:
            for problem in _shard_warnings(config, exported):
                yield problem._replace(remedy=f"{problem.remedy}. {_UNLESS_UNRELATED}")

    def _not_bpe_warning(self) -> Problem | None:
        """Return the warning that the tokenizer is not BPE, if any. Every other rejection is an error."""
        record = self._table.records.get(SOLE)
        rejection = record.rejection if record else None
        return rejection if rejection and rejection.level == "warning" else None

    def _is_absent(self) -> bool:
        """Return whether a scan has shown that the source holds no tokenizer's files."""
        if self.listing is None or self.is_hung or self.inputs(self.context.config) is None:
            return False
        return not self.listing.files

    def _export(self, listing: Listing) -> Tasks:
        config = self.context.config
        settings, spec = _export_settings(config), self.inputs(config)
        how = f"{settings_text(settings)} {REVISION}"
        if spec and spec.folder:
            fingerprint = Fingerprint(tuple(sorted(listing.files.items())), how)
            stamps = {spec.folder / name: stamp for name, stamp in listing.files.items()}
        else:  # nothing tells of a change on the hub, so it is asked at each start and reload
            fingerprint = Fingerprint(settings=f"{how} at {self._reloaded_at}")
            stamps = {}
        store, before = self.context.inventory.store, self._table.last_good(SOLE)
        task = Task(export_table, store, settings, source_location(config), stamps, before)
        yield from self.builds.run(
            self._table, SOLE, fingerprint, task, settings.source, self._register
        )

    def _register(self, exported: ExportedTable) -> ExportedTable:
        self.context.inventory.register(exported.pipeline)
        return exported

    def _renew_lost_pipeline(self) -> None:
        """Have the export run again if its pipeline is gone from the store.

        The pipeline is not among the target's objects, because the table stays in service without it.
        """
        exported = self._table.last_good(SOLE)
        if exported and exported.pipeline not in self.context.inventory:
            self._table.invalidate(SOLE)


def _export_settings(config: Config) -> ExportSettings:
    return ExportSettings(config.bpe.source, tuple(config.bpe.special_tokens), config.bpe.entries)


def _missing_tokenizer_warning(config: Config, has_table: bool) -> Problem:
    location = source_location(config)
    if has_table:
        cause = "there is no tokenizer here now, so the table stays as it was"
        return warning(location, cause, "Put it back, or change bpe.source")
    cause = "bpe.source names it, but it does not exist or holds no tokenizer, so there is no table"
    return warning(location, cause, "Put the tokenizer there, or correct bpe.source")


def _shard_warnings(config: Config, exported: ExportedTable) -> Iterator[Problem]:
    """Yield the warnings that apply if the shards were made with this tokenizer."""
    yield from filter(concerns_shards, exported.warnings)
    separator, likely = config.shards.separator, exported.end_of_text
    if separator < exported.tokens and separator not in (*exported.added_ids, likely):
        hint = "" if likely is None else f", which is likely {likely}"
        yield warning(
            config.file,
            f"{separator} is an ordinary token of {config.bpe.source}, so text can hold it",
            f"Set shards.separator to the tokenizer's end-of-text id{hint}",
            "shards.separator",
        )

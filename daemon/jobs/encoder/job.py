"""The encoder job: keep the encoder file of the table's tokenizer in place, and that of no other.

The job has a builder of its own, so the table never waits for it. While no table is in service, the job
changes nothing.
"""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from shardfeed.daemon.build.builds import SOLE, Tasks, lost_build
from shardfeed.daemon.build.job import Job, JobContext
from shardfeed.daemon.build.outputs import OutputJob, publish_object
from shardfeed.daemon.build.product import Product, Version
from shardfeed.daemon.build.target import Fingerprint
from shardfeed.daemon.build.task import Task
from shardfeed.daemon.config.schema import ENCODER_NAME, Config
from shardfeed.daemon.jobs.bpe.export import ExportedTable
from shardfeed.daemon.jobs.bpe.job import BpeJob
from shardfeed.daemon.jobs.encoder.export import (
    REVISION,
    ExportedEncoder,
    export_encoder,
    remove_stale_files,
    withdraw_encoder,
)
from shardfeed.daemon.problems import Problem
from shardfeed.daemon.store.objects import ObjectKind
from shardfeed.daemon.store.outputs import Output, read_object_chunk
from shardfeed.protocol.errors import RejectedInputError, ShardfeedError
from shardfeed.protocol.objects import version_of


class EncoderJob(OutputJob, Product):
    name = "encoder"
    stores = (ObjectKind("encoder", "encoder file"),)

    def __init__(self, context: JobContext) -> None:
        super().__init__(context)
        self._encoder = self.builds.targets(
            "encoder", ExportedEncoder, lambda one: (one.key,) if one.key else ()
        )
        self._bpe.before_publishing = self._stale_file_remover
        # What is installed may have changed since a tokenizer was refused.
        if (encoder := self._encoder.last_good(SOLE)) and encoder.key is None:
            self._encoder.invalidate(SOLE)

    @classmethod
    def outputs(cls, config: Config) -> list[Output]:
        return [] if config.encoder_file is None else [_output_at(config.encoder_file, config)]

    @classmethod
    def settings(cls, config: Config) -> object:
        return config.encoder_file

    @property
    def is_off(self) -> bool:
        encoder = self._matching_export()
        is_refused = encoder is not None and encoder.key is None
        is_turned_off = self.context.config.encoder_file is None or self._bpe.is_off
        return is_turned_off or (is_refused and not self.is_working)

    def follows(self, other: Job) -> bool:
        return isinstance(other, BpeJob)

    def make_outputs(self) -> Tasks:
        config, store = self.context.config, self.context.inventory.store
        table = self._bpe.in_service
        if config.encoder_file is None or table is None or not table.pipeline:
            return
        (output,) = self.outputs(config)
        if self._key() is None:
            # Another tokenizer's file is removed before the build, which takes seconds.
            withdraw = Task(withdraw_encoder, output, table.pipeline)
            yield from self.keep_outputs(f"none but of {table.pipeline}", withdraw)
        if table.pipeline in self.context.inventory:  # else the BPE job is storing it again
            source = table.settings.source
            fingerprint = Fingerprint(settings=f"{table.pipeline} {source} {REVISION}")
            export = Task(export_encoder, store, source, table.pipeline)
            yield from self.builds.run(self._encoder, SOLE, fingerprint, export, source)
        if key := self._key():
            yield from self.keep_outputs(key, Task(publish_object, store, key, output))

    def current(self, name: str | None) -> str | None:
        key = self._key()
        return key if key and self.has_written(key) else None

    def may_build(self, name: str | None) -> bool:
        return self.is_working or self._bpe.is_working

    def explain_absence(self, name: str | None) -> ShardfeedError | None:
        if self.may_build(name):
            return None
        encoder = self._matching_export()
        refusals = encoder.warnings if encoder and encoder.key is None else ()
        for problem in filter(None, (*refusals, self._bpe.why_no_table())):
            why = self.context.shortened(problem)
            return RejectedInputError(f"The daemon has no encoder file. {why}")
        return None

    def versions(self) -> Iterator[Version]:
        if key := self.current(None):
            built = self._encoder.records[SOLE].built
            yield Version("encoder", ENCODER_NAME, version_of(key), built, title=ENCODER_NAME)

    def own_problems(self) -> Iterator[Problem]:
        path, record = self.context.config.encoder_file, self._encoder.records.get(SOLE)
        if path and record and record.lost and not self._bpe.is_off:
            yield lost_build(path)
        if encoder := self._matching_export():
            yield from encoder.warnings

    @property
    def _bpe(self) -> BpeJob:
        return self.context.job(BpeJob)

    def _stale_file_remover(self, table: ExportedTable) -> Callable[[], None] | None:
        """Return the function that removes encoder files which do not go with this table.

        It looks at the default path too, where a file may be left from before `bpe.encoder_path` was set.
        """
        config = self.context.config
        outputs = [*self.outputs(config), _output_at(config.default_encoder_file, config)]
        return partial(remove_stale_files, outputs, table.pipeline) if table.pipeline else None

    def _matching_export(self) -> ExportedEncoder | None:
        """Return the last export, unless it is turned off, outdated, or of another tokenizer's table."""
        encoder, table = self._encoder.last_good(SOLE), self._bpe.in_service
        config = self.context.config
        if config.encoder_file is None or config.bpe.is_off:
            return None
        if encoder is None or encoder.revision != REVISION:
            return None
        return encoder if table is None or table.pipeline == encoder.pipeline else None

    def _key(self) -> str | None:
        encoder = self._matching_export()
        return encoder.key if encoder else None


def _output_at(path: Path, config: Config) -> Output:
    root, state_dir = config.root, config.state_dir
    return Output(ENCODER_NAME, path, "bpe.encoder_path", root, state_dir, read_object_chunk)

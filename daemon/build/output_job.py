"""A job with outputs: files outside the store, which it keeps equal to one stored version."""

import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shardfeed.daemon.build.job import SOLE, Job, JobContext, Steps
from shardfeed.daemon.build.target import Fingerprint
from shardfeed.daemon.build.task import Outcome, Task
from shardfeed.daemon.config.schema import Config
from shardfeed.daemon.problems import ConfigError, warning
from shardfeed.daemon.store.objects import Store
from shardfeed.daemon.store.outputs import Output, Published
from shardfeed.daemon.watching.listing import Listing
from shardfeed.daemon.workers.heartbeat import Progress
from shardfeed.protocol.stamp import Stamp

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Written:
    key: str
    stamps: tuple[Stamp | None, ...]
    """Of the outputs, when they last held that version."""


class OutputJob(Job):
    """Writing the outputs is a target of its own, so putting them back clears no other problem."""

    def __init__(self, context: JobContext) -> None:
        super().__init__(context)
        self._written = self.targets(f"{self.name}_outputs", Written, lambda _: ())
        self._written_at = 0.0

    def observe(self, listing: Listing) -> None:
        super().observe(listing)
        record = self._written.records.get(SOLE)
        # A scan that overlapped the writing may have seen either file.
        is_telling = not self.is_running and listing.scanned_at > self._written_at
        if not (is_telling and record and record.result and record.fingerprint):
            return
        if listing.outputs != record.result.stamps:
            self._written.invalidate(SOLE)
            self.wake()

    def has_written(self, key: str) -> bool:
        written = self._written.last_good(SOLE)
        return written is not None and written.key == key

    def keep_outputs(self, key: str, task: Task) -> Steps:
        """Run `task`, which writes all the outputs, unless they hold the version `key` already."""
        file = self.outputs(self.context.config)[0].path
        yield from self.build(
            self._written,
            SOLE,
            Fingerprint(settings=key),
            task,
            file,
            lambda published: self._as_written(key, published),
        )

    def wrote_outputs(self, key: str, published: Sequence[Published]) -> None:
        """For a job whose build writes them itself."""
        outcome = Outcome(self._as_written(key, published))
        self.record(self._written, SOLE, Fingerprint(settings=key), outcome, published[0].path)

    def summary(self) -> dict[str, Any]:
        for version in self.versions():
            return {"version": version.version, "built": version.built}
        return {"version": None, "built": None}

    def _as_written(self, key: str, published: Sequence[Published]) -> Written:
        self._written_at = self.context.clock()
        for path, _, backup in published:
            if backup:
                cause = "shardfeed did not write the file that was here"
                log.warning("%s", warning(path, cause, f"It is kept as {backup.name}"))
        return Written(key, tuple(one.stamp for one in published))


def publish_object(
    progress: Progress,
    store: Store,
    key: str,
    output: Output,
    before_replacing: Callable[[], None] | None = None,
) -> list[Published]:
    """The task for an output that is a copy of one object."""
    progress.begin(output.name)
    return [output.publish([store.read(key)], before_replacing)]


def check_outputs(config: Config, jobs: Iterable[type[Job]]) -> None:
    """No output may land on another, on the configuration, or on an input."""
    taken: dict[Path, str] = {config.file: "the configuration", config.socket: "the socket"}
    outputs = []
    for job in jobs:
        outputs += job.outputs(config)
        if (spec := job.inputs(config)) and spec.folder:
            place = spec.folder / spec.names if isinstance(spec.names, str) else spec.folder
            taken[place] = f"the input of the {job.name} job"
    for output in outputs:
        if clash := "a folder" if output.path.is_dir() else taken.get(output.path):
            cause = f"{output.name} would be written to {output.path}, which is {clash}"
            raise ConfigError(
                config.file, cause, "Give it a file name of its own", output.config_key
            )
        taken[output.path] = output.name

"""A job with outputs: files outside the store, which it keeps equal to one stored version.

It also keeps them from users who cannot read its inputs, which are the files of its own listing and
those of the jobs that it follows. The outputs' **audience** shrinks as soon as the inputs' does,
before anything is written. It grows only once the version in service is made from the files that are
there now, since a last good build may hold what a private file gave before it was removed.
"""

import logging
from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shardfeed.daemon.build.inputs import (
    audience_of_inputs,
    is_listed,
    is_of_listed_files,
    sources_of,
)
from shardfeed.daemon.build.job import SOLE, Job, JobContext, Steps
from shardfeed.daemon.build.target import Fingerprint
from shardfeed.daemon.build.task import Outcome, Task
from shardfeed.daemon.config.schema import Config
from shardfeed.daemon.problems import ConfigError, warning
from shardfeed.daemon.store.objects import Store
from shardfeed.daemon.store.outputs import Output, Published
from shardfeed.daemon.watching.listing import Listing
from shardfeed.daemon.workers.heartbeat import Progress
from shardfeed.protocol.files import OWNER, Audience, Stamp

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

    @property
    def is_behind(self) -> bool:
        """Whether the version in service lags the results of the jobs that this one follows."""
        return False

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

    def _reconcile_once(self) -> Steps:
        sources = sources_of(self)
        if not all(map(is_listed, sources)):
            return  # the job whose listing is awaited wakes this one
        if not (yield from self._set_audience(sources, may_grow=False)):
            return
        yield from super()._reconcile_once()
        yield from self._set_audience(sources, may_grow=True)

    def _set_audience(
        self, sources: list[Job], *, may_grow: bool
    ) -> Generator[Task, Outcome, bool]:
        """False if the audience could not be recorded. That is tried again."""
        outputs = self.outputs(self.context.config)
        if not (outputs and self.listing):
            return True
        before, allowed = _recorded_audience(outputs), audience_of_inputs(sources, self.listing)
        audience = allowed & (before or OWNER)
        if may_grow and audience != allowed and not self.is_behind:
            audience = allowed if all(map(is_of_listed_files, sources)) else audience
        if audience == before:
            return True
        task = Task(set_audience, outputs, audience)
        if not (yield from self.run_once("audience", task, outputs[0].path)):
            return False
        self._written.invalidate(SOLE)
        if may_grow:
            self.wake()
        return True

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


def set_audience(progress: Progress, outputs: list[Output], audience: Audience) -> bool:
    """The task that sets who may read a job's outputs."""
    for output in outputs:
        progress.begin(output.name)
        output.set_audience(audience)
    return True


def _recorded_audience(outputs: list[Output]) -> Audience | None:
    """None if the records cannot be read, or differ because a builder died between them."""
    try:
        audiences = {output.audience() for output in outputs}
    except OSError:
        return None
    return audiences.pop() if len(audiences) == 1 else None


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

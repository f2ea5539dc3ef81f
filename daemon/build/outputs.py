"""Outputs: files outside the store, such as val.bin, that a job keeps equal to one stored version.

A job also keeps its outputs from users who cannot read its inputs, or those of a job that it follows.
The outputs' **audience** shrinks as soon as the inputs' does, before anything is written. It grows only
once the version in service is made from the files that are there now, since a last good build may
hold what a private file gave before it was removed.
"""

import logging
from abc import abstractmethod
from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shardfeed.daemon.build.audience import (
    audience_of_inputs,
    is_listed,
    is_of_listed_files,
    jobs_behind,
)
from shardfeed.daemon.build.builds import SOLE, Tasks
from shardfeed.daemon.build.job import Job, JobContext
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
    """The outputs' stamps when they were last known to hold that version."""


class OutputJob(Job):
    """A job with outputs. A subclass writes them in `make_outputs`, by calling `keep_outputs`.

    Writing the outputs is a target of its own, so putting them back clears no other problem.
    """

    def __init__(self, context: JobContext) -> None:
        super().__init__(context)
        self._written = self.builds.targets(f"{self.name}_outputs", Written, lambda _: ())
        self._written_at = 0.0

    @abstractmethod
    def make_outputs(self) -> Tasks:
        """Build the newest version, and have the outputs hold it."""

    @property
    def is_behind(self) -> bool:
        """Whether the version in service is older than the results that it is made from."""
        return False

    def reconcile(self) -> Tasks:
        if (yield from self.narrow_audience()):
            yield from self.make_outputs()
            yield from self.widen_audience()

    def observe_outputs(self, listing: Listing) -> None:
        super().observe_outputs(listing)
        record = self._written.records.get(SOLE)
        # A scan that overlapped the writing may have seen either the old file or the new one.
        is_telling = not self.is_running and listing.scanned_at > self._written_at
        if not (is_telling and record and record.result and record.fingerprint):
            return
        if listing.outputs != record.result.stamps:
            self._written.invalidate(SOLE)
            self.wake()

    def has_written(self, key: str) -> bool:
        written = self._written.last_good(SOLE)
        return written is not None and written.key == key

    def keep_outputs(self, key: str, task: Task) -> Tasks:
        """Run `task`, which writes all the outputs, unless they already hold the version `key`."""
        file = self.outputs(self.context.config)[0].path
        yield from self.builds.run(
            self._written,
            SOLE,
            Fingerprint(settings=key),
            task,
            file,
            lambda published: self._as_written(key, published),
        )

    def wrote_outputs(self, key: str, published: Sequence[Published]) -> None:
        """Record that a build has written the outputs itself."""
        outcome = Outcome(self._as_written(key, published))
        fingerprint = Fingerprint(settings=key)
        self.builds.record(self._written, SOLE, fingerprint, outcome, published[0].path)

    def removed_outputs(self) -> None:
        self._written.forget(SOLE)

    def summary(self) -> dict[str, Any]:
        for version in self.versions():
            return {"version": version.version, "built": version.built}
        return {"version": None, "built": None}

    def narrow_audience(self) -> Generator[Task, Outcome, bool]:
        """Close the outputs to users who cannot read the inputs. Return whether they may be written.

        They may not while an input has yet to be listed, or if the audience could not be recorded.
        The job reconciles again in either case.
        """
        if not all(map(is_listed, jobs_behind(self))):
            return False
        return (yield from self._set_audience(may_grow=False))

    def widen_audience(self) -> Tasks:
        """Open the outputs to all who can read the inputs, if they are made from those alone."""
        yield from self._set_audience(may_grow=True)

    def _set_audience(self, *, may_grow: bool) -> Generator[Task, Outcome, bool]:
        outputs, jobs = self.outputs(self.context.config), jobs_behind(self)
        if not (outputs and self.output_listing):
            return True
        before, allowed = _recorded_audience(outputs), audience_of_inputs(jobs, self.output_listing)
        audience = allowed & (before or OWNER)
        if may_grow and audience != allowed and not self.is_behind:
            audience = allowed if all(map(is_of_listed_files, jobs)) else audience
        if audience == before:
            return True
        task = Task(set_audience, outputs, audience)
        if not (yield from self.builds.run_once("audience", task, outputs[0].path)):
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
    """Write an output that is a copy of one stored object. This is a task."""
    progress.begin(output.name)
    return [output.publish([store.read(key)], before_replacing)]


def set_audience(progress: Progress, outputs: list[Output], audience: Audience) -> bool:
    """Set who may read a job's outputs. This is a task."""
    for output in outputs:
        progress.begin(output.name)
        output.set_audience(audience)
    return True


def _recorded_audience(outputs: list[Output]) -> Audience | None:
    """Return the outputs' audience, or None if its records are unreadable or a crash left them unequal."""
    try:
        audiences = {output.audience() for output in outputs}
    except OSError:
        return None
    return audiences.pop() if len(audiences) == 1 else None


def check_outputs(config: Config, jobs: Iterable[type[Job]]) -> None:
    """Raise if an output would overwrite another, the configuration, or an input."""
    taken: dict[Path, str] = {config.file: "the configuration", config.socket: "the socket"}
    outputs = []
    for job in jobs:
        outputs += job.outputs(config)
        if (spec := job.inputs(config)) and spec.folder:
            path = spec.folder / spec.names if isinstance(spec.names, str) else spec.folder
            taken[path] = f"the input of the {job.name} job"
    for output in outputs:
        if clash := "a folder" if output.path.is_dir() else taken.get(output.path):
            cause = f"{output.name} would be written to {output.path}, which is {clash}"
            raise ConfigError(
                config.file, cause, "Give it a file name of its own", output.config_key
            )
        taken[output.path] = output.name

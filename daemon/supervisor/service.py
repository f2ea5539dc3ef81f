"""The supervisor's answers to the feeders' calls. `SupervisorService` says what each method does.

One loop runs all of these, one call at a time. That is why the first rank to make a pin decides.
"""

import time
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

from shardfeed.daemon.build.job import Job, JobContext
from shardfeed.daemon.feeder.control import (
    Call,
    FoundPin,
    JournalKey,
    LocatedOutput,
    Objects,
    PinsInUse,
    SupervisorService,
)
from shardfeed.daemon.store.outputs import Output
from shardfeed.daemon.store.pins import Pin, Pins, SegmentId
from shardfeed.daemon.supervisor.configuration import ConfigWatch
from shardfeed.protocol.errors import (
    NotReadyError,
    RejectedInputError,
    ShardfeedError,
    SnapshotGoneError,
    UnknownNameError,
    UsageError,
)
from shardfeed.protocol.objects import StoredObject, keys_in, snapshot_name, version_of
from shardfeed.protocol.streams.kinds import KINDS
from shardfeed.protocol.streams.validation.settings import RUNS_PIN_KEY
from shardfeed.protocol.text import listed

Wait = Iterator[NotReadyError | None]
"""A wait, which yields for as long as it lasts. An error that it yields says how far the work is."""


class Service(SupervisorService):
    """The methods that feeders call. `rescan` asks the watcher to scan the named jobs' inputs now."""

    def __init__(
        self,
        context: JobContext,
        rescan: Callable[[list[str]], None],
        get_status: Callable[[], dict[str, Any]],
        config_watch: ConfigWatch | None = None,
    ) -> None:
        self._context, self._inventory, self._history = context, context.inventory, context.history
        self._rescan, self._get_status, self._config_watch = rescan, get_status, config_watch
        self._pins = Pins(context.config.state_dir)
        self._jobs = {kind: job for job in context.jobs for kind in job.products()}
        self._products = {kind: job.products()[kind] for kind, job in self._jobs.items()}

    def newest(self, objects: Objects) -> str:
        keys, errors = [], []
        for name in objects.names:
            try:
                keys.append(self._newest_key(objects.kind, name))
            except ShardfeedError as error:
                errors.append(error)
        _raise_worst(errors)
        return snapshot_name(map(version_of, keys))

    def locate(self, objects: Objects, snapshot: str) -> list[StoredObject]:
        keys = keys_in(snapshot, objects.kind)
        if len(keys) != len(objects.names):
            raise UsageError(
                f"The snapshot {snapshot:.300} has {len(keys)} parts, and this stream reads "
                f"{len(objects.names)}. Pass a batch.info.snapshot from a stream over the same data."
            )
        for key in keys:
            self._history.note_use(key)
        if not all(key in self._inventory for key in keys):
            job = self._jobs[objects.kind]
            raise self._products[objects.kind].explain_wait() or self._missing_snapshot_error(
                snapshot, may_come=any(map(job.may_build, objects.names))
            )
        self._inventory.touch(keys)
        return [StoredObject(key, self._inventory.entries[key].stamp) for key in keys]

    def require_up_to_date(self, objects: Objects) -> None:
        _raise_worst(filter(None, map(self._products[objects.kind].explain_lag, objects.names)))

    def problems(self, objects: Objects) -> list[str]:
        product, watch = self._products[objects.kind], self._config_watch
        problems = (one for name in objects.names for one in product.problems_for(name))
        texts = list({str(self._context.shortened(one)): None for one in problems})
        return [str(watch.problem), *texts] if watch and watch.problem else texts

    def facts(self, objects: Objects) -> Any:
        return self._products[objects.kind].facts()

    def look_up(self, objects: Objects, keys: list[str]) -> dict[str, str]:
        return self._products[objects.kind].look_up(keys)

    def register(self, key: str) -> None:
        self._inventory.register(key)
        self._history.note_use(key)

    def locate_output(self, name: str, version: str | None) -> LocatedOutput:
        if name not in (outputs := self._outputs()):
            raise UnknownNameError(
                f"There is no output {name!r}. The names are {listed(outputs, 30)}."
            )
        job, output = outputs[name]
        kind = next(iter(job.products()))
        key = f"{kind}/{version}" if version else self._newest_key(kind, None)
        self._history.note_use(key)
        if key not in self._inventory:
            raise self._missing_snapshot_error(version_of(key), job.may_build(None))
        self._inventory.touch([key])
        return LocatedOutput(key, output.read_chunk)

    # The loop must not block, so the two methods that wait are generators. `Calls` drives them.

    def catch_up(self, objects: Objects, stream: Hashable, refuses_bad_config: bool) -> Wait:
        asked_at, job = time.monotonic(), self._jobs[objects.kind]
        yield from self.follow_config()
        if refuses_bad_config and self._config_watch and (problem := self._config_watch.problem):
            raise RejectedInputError(f"No new stream starts under this configuration. {problem}")
        config, suppliers = self._context.config, job.suppliers()
        self._rescan([one.name for one in (*suppliers, job) if one.inputs(config)])
        yield from until_scanned(job, asked_at)
        for supplier in suppliers:
            yield from _catch_up_with_supplier(supplier, objects.names, asked_at)
        if any(one.in_status and not one.is_off for one in suppliers):  # they may have made inputs
            asked_at = time.monotonic()
            self._rescan([job.name])
        yield from _catch_up_with_files(job, objects.names, asked_at)
        yield from self._products[objects.kind].until_complete()

    def follow_config(self) -> Iterator[None]:
        if watch := self._config_watch:
            asked_at = time.monotonic()
            self._rescan([watch.name])
            yield from _catch_up_with_config(watch, asked_at)

    def find_pin(
        self, journal: JournalKey, segment: SegmentId, receipt: str | None = None
    ) -> FoundPin:
        pins = self._pins.of(*journal)
        snapshot = pins.get(segment)
        pins_lost = receipt is not None and not pins.holds(receipt)
        if snapshot is None:
            return FoundPin(None, None, pins_lost)
        return FoundPin(Pin(snapshot), pins.receipt(), pins_lost)

    def read_pin(self, journal: JournalKey, segment: SegmentId) -> Pin | None:
        pins = self._pins.of(*journal)
        snapshot = pins.get(segment)
        return None if snapshot is None else Pin(snapshot, pins.attachment(segment))

    def make_pin(self, journal: JournalKey, segment: SegmentId, pin: Pin) -> FoundPin:
        pins = self._pins.of(*journal)
        if pins.get(segment) is None:
            pins.pin(segment, pin.snapshot, pin.attachment)
        return self.find_pin(journal, segment)

    def receipt(self, journal: JournalKey) -> str:
        return self._pins.of(*journal).receipt()

    def pinned_snapshots(self, journal: JournalKey) -> list[str]:
        return self._pins.of(*journal).snapshots()

    def status(self) -> dict[str, Any]:
        return self._get_status()

    # Feeders do not call the methods below.

    def job_behind(self, call: Call) -> Job | None:
        """Return the job whose inputs decide the answer to a call, if there is one."""
        if call.method == "locate_output":
            job, _ = self._outputs().get(call.arguments[0], (None, None))
            return job
        match call.arguments:
            case [Objects(kind), *_]:
                return self._jobs[kind]
        return None

    def pinned_objects(
        self, token_runs: Iterable[str], in_use: Iterable[PinsInUse]
    ) -> Iterator[str]:
        """Yield the keys of the objects that open streams will need because a pin names them.

        These are the validation versions of runs that read tokens, and the snapshots of later segments,
        which a job that has gone back to a checkpoint reads again. Damaged pins are left to the streams.
        """
        for run in token_runs:
            with suppress(OSError, SnapshotGoneError):
                if version := self._pins.of(run, RUNS_PIN_KEY).get((0, 0)):
                    yield f"val/{version}"
        for run, settings, segment in in_use:
            with suppress(OSError):
                for snapshot in self._pins.of(run, settings.pin_key()).snapshots(since=segment):
                    yield from KINDS[settings.kind].keys_needed(snapshot)

    def _outputs(self) -> dict[str, tuple[Job, Output]]:
        config, jobs = self._context.config, self._context.jobs
        return {output.name: (job, output) for job in jobs for output in job.outputs(config)}

    def _newest_key(self, kind: str, name: str | None) -> str:
        product = self._products[kind]
        if not (self._jobs[kind].caught_up or product.serves_while_starting):
            raise NotReadyError("The daemon is still looking at its files.")
        if key := product.current(name):
            self._history.note_use(key)
            return key
        raise product.explain_absence(name) or self._no_object_error(kind)

    def _no_object_error(self, kind: str) -> ShardfeedError:
        """Return the error that says why there is no object of this kind, and whether to wait for one."""
        job = self._jobs[kind]
        (noun,) = [stored.description for stored in job.stores if stored.name == kind]
        lacks = f"The daemon has no {noun}"
        found = (problem for one in (*job.suppliers(), job) for problem in one.problems())
        problems = sorted(map(self._context.shortened, found))
        if job.is_hung or job.builders_fail:
            return NotReadyError(f"{lacks} yet. {problems[0]}")
        if any(one.may_build(None) for one in (*job.suppliers(), job)):
            return NotReadyError(f"{lacks} yet, and is reading its inputs.")
        if not problems:
            return NotReadyError(f"{lacks} yet. It is waiting for inputs to land.")
        if problems[0].level == "error":
            return RejectedInputError(f"{lacks}. {problems[0]}")
        return NotReadyError(f"{lacks} yet. {problems[0]}")

    def _missing_snapshot_error(self, snapshot: str, may_come: bool) -> ShardfeedError:
        lacks = f"The daemon does not hold the snapshot {snapshot:.300}"
        if may_come or self._inventory.damage_reported or not self._inventory.is_audited:
            return NotReadyError(f"{lacks}, but is still building, and may get it.")
        return SnapshotGoneError(
            f"{lacks}: it is gone, or was never here. An unused one is removed after "
            f"server.retention_days ({self._context.config.server.retention_days:g}). It comes "
            "back with the files and settings that it was built from."
        )


def _raise_worst(errors: Iterable[ShardfeedError]) -> None:
    """Raise the first error that waiting cannot cure, or else the first of any kind."""
    for error in sorted(errors, key=lambda error: isinstance(error, NotReadyError)):
        raise error


# The waits that give a new stream the files and the configuration as they are when it asks. Each is a
# generator that yields for as long as the stream must wait. A file that keeps changing is still being
# written, and is not waited for. Nor is a volume that hangs.


def _catch_up_with_config(watch: ConfigWatch, asked_at: float) -> Iterator[None]:
    """Wait until the daemon has taken or refused the configuration file as it was at `asked_at`."""
    yield from _until_settled(watch, asked_at)
    if watch.problem and not watch.is_reloading:
        watch.reload()  # the cause may lie outside the file, as a port that is in use does
    while watch.is_reloading:
        yield


def _catch_up_with_files(job: Job, names: Sequence[str | None], asked_at: float) -> Wait:
    """Wait until the job has built its objects of these names from a scan made after `asked_at`."""
    if job.inputs(job.context.config):
        yield from _until_settled(job, asked_at)
    clock = job.context.clock
    since = clock()
    while (job.is_running or job.due <= clock()) and job.reconciled_since < since:
        if job.is_hung or not any(map(job.may_build, names)):
            return
        yield job.explain_progress()


def _catch_up_with_supplier(job: Job, names: Sequence[str | None], asked_at: float) -> Wait:
    """Also wait for the builds that are retried, since the stream would else begin without their inputs."""
    yield from _catch_up_with_files(job, names, asked_at)
    while job.will_retry and any(map(job.may_build, names)):
        yield job.explain_progress()
        yield from _catch_up_with_files(job, names, asked_at)


def until_scanned(watched: Job | ConfigWatch, since: float) -> Iterator[None]:
    """Wait for a listing from a whole scan that began at `since` or later."""
    while not ((listing := watched.listing) and (listing.hung or listing.scanned_at >= since)):
        yield


def _until_settled(watched: Job | ConfigWatch, since: float) -> Iterator[None]:
    """Wait until each file that a new scan finds unsettled has either settled or changed again."""
    yield from until_scanned(watched, since)
    assert watched.listing is not None
    landed = {name: watched.listing.files.get(name) for name in watched.listing.unsettled}
    while (listing := watched.listing) is None or (
        not listing.hung
        and any(
            name in listing.unsettled and listing.files.get(name) == landed[name] for name in landed
        )
    ):
        yield

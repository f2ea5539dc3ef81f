"""Which snapshot is the newest, and where one is. It asks whichever job stores that kind of object."""

from collections.abc import Iterable

from shardfeed.daemon.build.job import Job, JobContext
from shardfeed.daemon.feeder.control import (
    CatchUp,
    DataQuestion,
    FindNewest,
    GetFacts,
    GetProblems,
    Locate,
    LocatedOutput,
    LocateOutput,
    LookUp,
    Objects,
    Register,
    RequireUpToDate,
)
from shardfeed.daemon.store.objects import ObjectKind
from shardfeed.daemon.store.outputs import Output
from shardfeed.protocol.errors import (
    NotReadyError,
    RejectedInputError,
    ShardfeedError,
    SnapshotGoneError,
    UnknownNameError,
    UsageError,
)
from shardfeed.protocol.objects import StoredObject, keys_in, snapshot_name, version_of
from shardfeed.protocol.text import listed


class Resolver:
    def __init__(self, context: JobContext) -> None:
        self._context, self._inventory = context, context.inventory
        self._job_storing = {kind.name: job for job in context.jobs for kind in job.stores}

    def answer(self, question: DataQuestion) -> object:
        match question:
            case FindNewest(objects):
                return self._newest_snapshot(objects)
            case Locate(objects, snapshot):
                return self._locate(objects, snapshot)
            case RequireUpToDate(objects):
                job = self._job_storing[objects.kind]
                _raise_worst(filter(None, map(job.explain_lag, objects.names)))
                return None
            case GetFacts(objects):
                return self._job_storing[objects.kind].facts()
            case GetProblems(objects):
                job = self._job_storing[objects.kind]
                problems = (one for name in objects.names for one in job.problems_for(name))
                return list({str(self._context.shortened(one)): None for one in problems})
            case LookUp(objects, keys):
                return self._job_storing[objects.kind].look_up(keys)
            case Register(key):
                return self._inventory.register(key)
            case LocateOutput():
                return self._locate_output(question)

    def jobs_behind(self, question: DataQuestion | CatchUp) -> list[Job]:
        """Those whose files decide the answer."""
        if isinstance(question, Register):
            return []
        if isinstance(question, LocateOutput):
            job, _ = self._outputs().get(question.name, (None, None))
        else:
            job = self._job_storing[question.objects.kind]
        return self._context.group_of(job) if job else []

    def _locate(self, objects: Objects, snapshot: str) -> list[StoredObject]:
        keys = keys_in(snapshot, objects.kind)
        if len(keys) != len(objects.names):
            raise UsageError(
                f"The snapshot {snapshot:.300} has {len(keys)} parts, and this stream reads "
                f"{len(objects.names)}. Pass a batch.info.snapshot from a stream over the same data."
            )
        if not all(key in self._inventory for key in keys):
            job = self._job_storing[objects.kind]
            raise self._gone(snapshot, may_come=any(map(job.may_build, objects.names)))
        self._inventory.touch(keys)
        return [StoredObject(key, self._inventory.entries[key].stamp) for key in keys]

    def _locate_output(self, question: LocateOutput) -> LocatedOutput:
        (name, version), outputs = question, self._outputs()
        if name not in outputs:
            raise UnknownNameError(
                f"There is no output {name!r}. The names are {listed(outputs, 30)}."
            )
        job, output = outputs[name]
        key = f"{_main_kind(job).name}/{version}" if version else self._newest(job, None)
        if key not in self._inventory:
            raise self._gone(version_of(key), job.may_build(None))
        self._inventory.touch([key])
        return LocatedOutput(key, output.read_chunk)

    def _outputs(self) -> dict[str, tuple[Job, Output]]:
        config, jobs = self._context.config, self._context.jobs
        return {output.name: (job, output) for job in jobs for output in job.outputs(config)}

    def _newest_snapshot(self, objects: Objects) -> str:
        job, keys, errors = self._job_storing[objects.kind], [], []
        for name in objects.names:
            try:
                keys.append(self._newest(job, name))
            except ShardfeedError as error:
                errors.append(error)
        _raise_worst(errors)
        return snapshot_name(map(version_of, keys))

    def _newest(self, job: Job, name: str | None) -> str:
        caught_up = all(member.caught_up for member in self._context.group_of(job))
        if not (caught_up or job.serves_while_starting):
            raise NotReadyError("The daemon is still looking at its files.")
        if key := job.current(name):
            return key
        raise job.explain_absence(name) or self._nothing_yet(job)

    def _nothing_yet(self, job: Job) -> ShardfeedError:
        lacks = f"The daemon has no {_main_kind(job).description}"
        group = self._context.group_of(job)
        problems = sorted(self._context.shortened(p) for member in group for p in member.problems())
        if any(member.is_hung or member.builders_fail for member in group):
            return NotReadyError(f"{lacks} yet. {problems[0]}")
        if job.may_build(None):
            return NotReadyError(f"{lacks} yet, and is reading its inputs.")
        if not problems:
            return NotReadyError(f"{lacks} yet. It is waiting for inputs to land.")
        if problems[0].level == "error":
            return RejectedInputError(f"{lacks}. {problems[0]}")
        return NotReadyError(f"{lacks} yet. {problems[0]}")

    def _gone(self, snapshot: str, may_come: bool) -> ShardfeedError:
        lacks = f"The daemon does not hold the snapshot {snapshot:.300}"
        if may_come or self._inventory.damage_reported or not self._inventory.is_audited:
            return NotReadyError(f"{lacks}, but is still building, and may get it.")
        return SnapshotGoneError(
            f"{lacks}: it is gone, or was never here. An unused one is removed after "
            f"server.retention_days ({self._context.config.server.retention_days:g}). It comes "
            "back with the files and settings that it was built from."
        )


def _raise_worst(errors: Iterable[ShardfeedError]) -> None:
    """An input that will never come fails the request at once, even while another is on its way."""
    for error in sorted(errors, key=lambda error: isinstance(error, NotReadyError)):
        raise error


def _main_kind(job: Job) -> ObjectKind:
    return job.stores[0]

"""The expiry job: remove the stored objects that nothing has used for `server.retention_days`."""

from contextlib import suppress

from shardfeed.daemon.build.job import Job, JobContext, Steps
from shardfeed.daemon.build.task import Task
from shardfeed.daemon.jobs.retention.audit import AuditJob
from shardfeed.daemon.store.objects import ObjectKind, Store
from shardfeed.daemon.workers.heartbeat import Progress
from shardfeed.protocol.objects import DamagedObjectError, kind_of

# Long enough for a trainer to come back after a restart, and to say what it is reading.
_GRACE_SECONDS = 8


class ExpiryJob(Job):
    name = "expiry"
    group = "store"
    in_status = False

    def __init__(self, context: JobContext) -> None:
        super().__init__(context)
        self._started = context.clock()

    def follows(self, other: Job) -> bool:
        """A daemon has its next audit to wait for. `build` has not, so there it follows every job."""
        return isinstance(other, AuditJob) if self.context.serving else other is not self

    def reconcile(self) -> Steps:
        context, inventory = self.context, self.context.inventory
        grace = _GRACE_SECONDS if context.serving else 0
        all_know_their_needs = all(job.caught_up for job in context.jobs if job.group != self.group)
        if context.clock() - self._started < grace or not all_know_their_needs:
            return
        horizon = context.wall_clock() - max(grace, context.config.server.retention_days * 86_400)
        referring = [kind for job in context.jobs for kind in job.stores if kind.refers_to]
        for key in self._expired(horizon):
            if all(kind.refers_to != kind_of(key) for kind in referring):
                inventory.remove(key)
        if not self._expired(horizon):
            return
        kinds = {kind.name: kind for kind in referring}
        holders = {key: kinds[kind_of(key)] for key in inventory.entries if kind_of(key) in kinds}
        task = Task(find_references, inventory.store, holders)
        referred = yield from self.run_once("references", task, context.config.state_dir)
        if referred is None:
            return
        for key in self._expired(horizon):
            if key in referred:
                inventory.touch([key])
            else:
                inventory.remove(key)

    def _expired(self, horizon: float) -> list[str]:
        entries = self.context.inventory.entries
        needed = {key for job in self.context.jobs for key in job.objects()}
        unneeded = entries.keys() - needed - set(self.context.streamed())
        return [key for key in unneeded if entries[key].used < horizon]


def find_references(progress: Progress, store: Store, holders: dict[str, ObjectKind]) -> set[str]:
    progress.begin("earlier versions", len(holders))
    referred: set[str] = set()
    for key, kind in holders.items():
        assert kind.references is not None
        with suppress(DamagedObjectError):  # nothing can be read through it, and the audit drops it
            referred.update(kind.references(store.read(key)))
        progress.advance(1)
    return referred

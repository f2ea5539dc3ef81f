"""The job that looks after the store. It drops damaged objects, removes expired ones, and folds idle ones.

An object has expired if no job and no trainer has needed it for `server.retention_days`. So has a
file in the store's cache, which feeders mark as used once a day.
"""

import logging
import time
from collections.abc import Generator, Iterator, Mapping
from contextlib import suppress
from typing import Any

from shardfeed.daemon.build.builds import Tasks
from shardfeed.daemon.build.job import Job, JobContext
from shardfeed.daemon.build.task import Outcome, Task
from shardfeed.daemon.problems import Problem, warning
from shardfeed.daemon.store.history import IDLE_SECONDS, store_delta
from shardfeed.daemon.store.objects import ListForm, ObjectKind, Store
from shardfeed.daemon.workers.heartbeat import Progress
from shardfeed.protocol.files import Stamp, stamp_at
from shardfeed.protocol.objects import CACHE_FOLDER, DamagedObjectError, kind_of

log = logging.getLogger(__name__)
_AUDIT_CORE_FRACTION = 0.003
"""The audits of a large store are spaced out so that they take at most this fraction of a core."""
_GRACE_SECONDS = 8
"""Nothing expires this soon after a start, so that trainers can come back and say what they read."""
_SWEEP_SECONDS, _LEAST_CACHE_SECONDS = 3600, 2 * 86_400


class RetentionJob(Job):
    name = "store"
    in_status = False

    def __init__(self, context: JobContext) -> None:
        super().__init__(context)
        self._started = self._sweep_due = self._fold_due = context.clock()
        self._must_audit = True
        """Whether there has been no audit yet, or an object changed during the last."""
        self._distrust = False
        """Whether a reader has met damage, and no audit has finished since."""

    @property
    def due(self) -> float:
        return 0.0 if self.context.inventory.damage_reported else super().due

    def follows(self, other: Job) -> bool:
        """A daemon runs this job on a timer. `build` has none, so there it runs after every other job."""
        return not self.context.serving and other is not self

    def reconcile(self) -> Tasks:
        inventory = self.context.inventory
        # Under `build` this job runs several times, and one audit is enough.
        if (
            self.context.serving
            or self._must_audit
            or inventory.damage_reported
            or not inventory.is_audited
        ):
            yield from self._audit()
        yield from self._expire()
        yield from self._fold()

    def own_problems(self) -> Iterator[Problem]:
        if self.context.catalog.problem:
            yield self.context.catalog.problem

    def status_sections(self) -> dict[str, Any]:
        inventory = self.context.inventory
        return {"store": {"bytes": inventory.size, "objects": len(inventory.entries)}}

    def _audit(self) -> Tasks:
        """Verify the objects whose stamps have changed, or all small ones if a reader has met damage."""
        context, inventory, started = self.context, self.context.inventory, time.process_time()
        kinds = {kind.name: kind for job in context.jobs for kind in job.stores}
        self._distrust = self._distrust or inventory.damage_reported
        inventory.damage_reported = inventory.is_audited = self._must_audit = False
        found = inventory.store.scan(kinds)
        self._lose(list(inventory.entries.keys() - found.keys()), "it is missing")
        doubtful = {
            key: stamp
            for key, stamp in found.items()
            if not inventory.is_verified(key, stamp)
            or (self._distrust and not kinds[kind_of(key)].is_mapped)
        }
        cost = time.process_time() - started
        verified = (yield from self._verify(doubtful)) if doubtful else True
        if verified:
            self._distrust, inventory.is_audited = False, True
        if context.serving:
            self.wake(
                context.clock()
                + max(context.config.watch.rescan_seconds, cost / _AUDIT_CORE_FRACTION)
            )

    def _verify(self, stamps: dict[str, Stamp]) -> Generator[Task, Outcome, bool]:
        """Check these objects against their digests. Return False if that failed, and will be retried."""
        inventory = self.context.inventory
        task = Task(find_damaged, inventory.store, stamps)
        damaged = yield from self.builds.run_once("verify", task, self.context.config.state_dir)
        if damaged is None:
            return False
        unchanged = {key for key in stamps if stamps[key] == stamp_at(inventory.store.path(key))}
        self._lose(sorted(unchanged & damaged), "it does not match its digest")
        for key in unchanged - damaged:
            if not inventory.is_verified(key, stamps[key]):
                inventory.register(key)
        if len(unchanged) < len(stamps):
            self.wake()
            self._must_audit = True
        return True

    def _lose(self, keys: list[str], cause: str) -> None:
        inventory = self.context.inventory
        remedy = "If it is current, it is being rebuilt from the inputs"
        try:
            for key in keys:
                log.warning("%s", warning(inventory.store.path(key), cause, remedy))
                inventory.remove(key)
        finally:
            for job in self.context.jobs:
                if keys and job is not self:
                    job.notice_losses()

    def _expire(self) -> Tasks:
        context, inventory = self.context, self.context.inventory
        grace = _GRACE_SECONDS if context.serving else 0
        all_know_their_needs = all(job.caught_up for job in context.jobs if job is not self)
        if context.clock() - self._started < grace or not all_know_their_needs:
            return
        horizon = context.wall_clock() - max(grace, context.config.server.retention_days * 86_400)
        self._sweep_cache(min(horizon, context.wall_clock() - _LEAST_CACHE_SECONDS))
        for key in context.streamed():  # a delta would not be kept for its version's sake
            with suppress(OSError):  # on a full disk, the removals below are needed most
                context.history.note_use(key)
        referring = [kind for job in context.jobs for kind in job.stores if kind.refers_to]
        for key in self._expired(horizon):
            if all(kind_of(key) not in kind.refers_to for kind in referring):
                inventory.remove(key)
        if not self._expired(horizon):
            return
        kinds = {kind.name: kind for kind in referring}
        holders = {key: kinds[kind_of(key)] for key in inventory.entries if kind_of(key) in kinds}
        task = Task(find_references, inventory.store, holders)
        referred = yield from self.builds.run_once("references", task, context.config.state_dir)
        if referred is None:
            return
        for key in self._expired(horizon):
            if key in referred:
                inventory.touch([key])
            else:
                inventory.remove(key)

    def _fold(self) -> Tasks:
        """Fold the versions that trainers may have read, once those have long been unused."""
        context, history = self.context, self.context.history
        if context.clock() < self._fold_due:
            return
        self._fold_due = context.clock() + IDLE_SECONDS
        if not (idle := history.idle_versions(context.wall_clock(), self._needed())):
            return
        bases = {key: history.newest[kind_of(key)] for key in idle}
        for base in set(bases.values()):
            history.note_use(base)
        task = Task(store_deltas, context.inventory.store, history.forms, bases)
        deltas = (yield from self.builds.run_once("fold", task, context.config.state_dir)) or {}
        for key in history.idle_versions(context.wall_clock(), self._needed()):
            history.replace(key, deltas.get(key))

    def _sweep_cache(self, horizon: float) -> None:
        if (now := self.context.clock()) < self._sweep_due:
            return
        self._sweep_due, store = now + _SWEEP_SECONDS, self.context.inventory.store
        for key, stamp in store.scan([CACHE_FOLDER]).items():
            if stamp.mtime_ns < horizon * 1e9:
                store.remove(key)

    def _needed(self) -> set[str]:
        return {
            *(key for job in self.context.jobs for key in job.objects()),
            *self.context.streamed(),
        }

    def _expired(self, horizon: float) -> list[str]:
        entries = self.context.inventory.entries
        unneeded = entries.keys() - self._needed()
        return [key for key in unneeded if entries[key].used < horizon]


def find_damaged(progress: Progress, store: Store, stamps: dict[str, Stamp]) -> set[str]:
    """Return the keys of the objects that do not match their digests. This is a task."""
    progress.begin("the store", sum(stamp.size for stamp in stamps.values()))
    return {key for key in stamps if not store.is_sound(key, progress.advance)}


def find_references(progress: Progress, store: Store, holders: dict[str, ObjectKind]) -> set[str]:
    """Return the keys of the objects that these ones keep alive. This is a task."""
    progress.begin("earlier versions", len(holders))
    referred: set[str] = set()
    for key, kind in holders.items():
        assert kind.references is not None
        with suppress(DamagedObjectError):  # nothing can be read through it, and the audit drops it
            referred.update(kind.references(store, key))
        progress.advance(1)
    return referred


def store_deltas(
    progress: Progress, store: Store, forms: Mapping[str, ListForm], bases: dict[str, str]
) -> dict[str, str | None]:
    """Store a delta for each of these versions against its base, and return their keys. This is a task."""
    progress.begin("earlier versions", len(bases))
    deltas = {}
    for key, base in bases.items():
        with suppress(DamagedObjectError):  # the audit drops it
            deltas[key] = store_delta(store, forms[kind_of(key)], key, base, durable=True)
        progress.advance(1)
    return deltas

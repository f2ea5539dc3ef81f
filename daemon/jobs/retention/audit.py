"""The audit job: verify the stored objects that changed, and drop those that are damaged."""

import logging
import time
from collections.abc import Generator, Iterator
from typing import Any

from shardfeed.daemon.build.job import Job, JobContext, Steps
from shardfeed.daemon.build.task import Outcome, Task
from shardfeed.daemon.problems import Problem, warning
from shardfeed.daemon.store.objects import Store
from shardfeed.daemon.workers.heartbeat import Progress
from shardfeed.protocol.files import Stamp, stamp_at
from shardfeed.protocol.objects import kind_of

log = logging.getLogger(__name__)
# The audit of a large store is spaced out so that it takes at most this share of a core.
_DUTY = 0.003


class AuditJob(Job):
    name = "audit"
    group = "store"
    in_status = False

    def __init__(self, context: JobContext) -> None:
        super().__init__(context)
        self._distrust = False
        """Whether a reader has met damage that no audit has yet looked for to the end."""

    @property
    def due(self) -> float:
        return 0.0 if self.context.inventory.damage_reported else super().due

    def reconcile(self) -> Steps:
        """An unchanged stamp is trusted, unless a reader has met damage."""
        context, inventory, started = self.context, self.context.inventory, time.process_time()
        kinds = {kind.name: kind for job in context.jobs for kind in job.stores}
        self._distrust = self._distrust or inventory.damage_reported
        inventory.damage_reported = inventory.is_audited = False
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
            self.wake(context.clock() + max(context.config.watch.rescan_seconds, cost / _DUTY))

    def own_problems(self) -> Iterator[Problem]:
        if self.context.catalog.problem:
            yield self.context.catalog.problem

    def status_sections(self) -> dict[str, Any]:
        inventory = self.context.inventory
        return {"store": {"bytes": inventory.size, "objects": len(inventory.entries)}}

    def _verify(self, stamps: dict[str, Stamp]) -> Generator[Task, Outcome, bool]:
        """False if it failed, and will be tried again."""
        inventory = self.context.inventory
        task = Task(find_damaged, inventory.store, stamps)
        damaged = yield from self.run_once("verify", task, self.context.config.state_dir)
        if damaged is None:
            return False
        unchanged = {key for key in stamps if stamps[key] == stamp_at(inventory.store.path(key))}
        if len(unchanged) < len(stamps):
            self.wake()
        self._lose(sorted(unchanged & damaged), "it does not match its digest")
        for key in unchanged - damaged:
            if not inventory.is_verified(key, stamps[key]):
                inventory.register(key)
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


def find_damaged(progress: Progress, store: Store, stamps: dict[str, Stamp]) -> set[str]:
    progress.begin("the store", sum(stamp.size for stamp in stamps.values()))
    return {key for key in stamps if not store.is_sound(key, progress.advance)}

"""Looking after the store: verify what changed, drop what is damaged, remove what has expired."""

import logging
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress

from shardfeed.daemon.building.builder import Progress, Task
from shardfeed.daemon.building.job import Job, Steps, Workshop
from shardfeed.daemon.problems import warning
from shardfeed.daemon.store.objects import Store
from shardfeed.protocol.objects import DamagedObjectError
from shardfeed.protocol.stamp import stamp_at
from shardfeed.protocol.streams.validation.manifest import Manifest

log = logging.getLogger(__name__)
# Long enough for a trainer to come back after a restart, and to say what it is reading.
_GRACE_SECONDS = 8
# The audit of a large store is spaced out so that it takes at most this share of a core.
_DUTY = 0.003


class StoreJob(Job):
    name = "store"

    def __init__(self, shop: Workshop, others: Sequence[Job]) -> None:
        super().__init__(shop)
        self.streamed: Callable[[], Iterable[str]] = tuple
        self._others = others
        self._started = time.monotonic()
        self.wake()

    def area(self) -> None:
        return None

    def reconcile(self) -> Steps:
        """An audit trusts an unchanged stamp, unless a reader has met damage."""
        inventory, started = self.shop.inventory, time.process_time()
        suspicious, self.shop.audit_wanted = self.shop.audit_wanted, False
        try:
            found = inventory.store.scan()
            for key in inventory.entries.rows.keys() - found.keys():
                self._lose(key, "it is missing")
            known = inventory.entries.rows
            doubtful = [
                key
                for key, stamp in found.items()
                if key not in known
                or known[key].stamp != stamp
                or (suspicious and not key.startswith("calibration/"))
            ]
            cost = time.process_time() - started
            if doubtful:
                yield from self._verify(doubtful)
            yield from self._expire()
        except OSError as failure:
            self.judge("store", None, self.shop.config.state_dir, failure)
        else:
            self.wake(time.monotonic() + max(self.shop.config.watch.rescan_seconds, cost / _DUTY))

    def _verify(self, keys: list[str]) -> Steps:
        inventory = self.shop.inventory
        before = {key: stamp_at(inventory.store.path(key)) for key in keys}
        damaged, failure = yield Task(find_damaged, inventory.store, keys)
        self.judge("store", None, self.shop.config.state_dir, failure)
        if failure:
            return
        for key, stamp in before.items():
            if stamp != stamp_at(inventory.store.path(key)):
                self.wake()
            elif key in damaged:
                self._lose(key, "it does not match its digest")
            elif key not in inventory or inventory.entries[key].stamp != stamp:
                inventory.register(key)

    def _lose(self, key: str, cause: str) -> None:
        remedy = "If it is current, it is being rebuilt from the inputs"
        log.warning("%s", warning(self.shop.inventory.store.path(key), cause, remedy))
        self.shop.inventory.remove(key)
        for job in self._others:
            job.wake()

    def _needed(self) -> set[str]:
        return {key for job in self._others for key in job.objects()} | set(self.streamed())

    def _expire(self) -> Steps:
        inventory, needed = self.shop.inventory, self._needed()
        grace = _GRACE_SECONDS * self.shop.serving
        if time.monotonic() - self._started < grace:
            return
        horizon = time.time() - max(grace, self.shop.config.server.retention_days * 86_400)

        def expired() -> list[str]:
            rows = inventory.entries.rows
            return [key for key in rows.keys() - needed if rows[key].used < horizon]

        for key in expired():
            if not key.startswith("piece/"):
                inventory.remove(key)
        if not expired():
            return
        versions = [key for key in inventory.entries if key.startswith("val/")]
        in_versions, failure = yield Task(pieces_of, inventory.store, versions)
        if failure:
            return
        needed = self._needed()
        for key in expired():
            if key in in_versions:
                inventory.touch([key])
            else:
                inventory.remove(key)


def find_damaged(progress: Progress, store: Store, keys: list[str]) -> set[str]:
    stamps = (stamp_at(store.path(key)) for key in keys)
    progress.begin("the store", sum(stamp[0] for stamp in stamps if stamp))
    return {key for key in keys if not store.is_sound(key, progress.advance)}


def pieces_of(progress: Progress, store: Store, versions: list[str]) -> set[str]:
    progress.begin("earlier versions of val.bin", len(versions))
    pieces: set[str] = set()
    for key in versions:
        with suppress(DamagedObjectError):
            pieces.update(source.piece for source in Manifest.parse(store.read(key)).sources)
        progress.advance(1)
    return pieces

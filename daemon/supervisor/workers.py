"""The long-lived workers: the watcher, and the feeders with the sockets that they listen on."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from shardfeed.daemon.config.schema import Config
from shardfeed.daemon.feeder.control import CurrentEvents, FeederConfig, Keys, NewData
from shardfeed.daemon.supervisor.listeners import Listeners
from shardfeed.daemon.watching.listing import Rescan, WatcherConfig, WatchSpec
from shardfeed.daemon.workers.pool import Pool
from shardfeed.daemon.workers.process import Role
from shardfeed.daemon.workers.slot import WorkerSlot

OnMessage = Callable[[WorkerSlot, Any], None]
_FAILURES_TO_REPORT = 3


class Workers:
    def __init__(self, pool: Pool, from_watcher: OnMessage, from_feeder: OnMessage) -> None:
        self._pool, self._from_feeder = pool, from_feeder
        self.listeners = Listeners()
        self.feeders: list[WorkerSlot] = []
        self._feeders_made_for: object = None
        self._events = CurrentEvents([])
        self._watcher_config: WatcherConfig | None = None
        role = Role("watcher", "shardfeed.daemon.watching.watcher")
        self._watcher = pool.add(WorkerSlot(role, lambda: [self._watcher_config], from_watcher))

    @property
    def trouble(self) -> str | None:
        """A description of a worker that keeps ending, or None if there is none."""
        for slot in (*self.feeders, self._watcher):
            if not slot.process and slot.last_exit and slot.failures >= _FAILURES_TO_REPORT:
                return f"a {slot.role.name} keeps ending; the last one {slot.last_exit.reason}"
        return None

    def listen(self, config: Config, keys: Keys | None, shards_dir: Path) -> None:
        """Take on these sockets and keys. If that fails, nothing has changed."""
        self.listeners.apply(config)
        self.configure_feeders(config, keys, shards_dir)

    def configure_feeders(self, config: Config, keys: Keys | None, shards_dir: Path) -> None:
        """Replace the feeders if their configuration has changed. That also cuts off a withdrawn key."""
        feeder_config = FeederConfig(
            self.listeners.open, keys, config.state_dir, shards_dir, tuple(config.shards.include)
        )
        wanted = feeder_config, config.server.feeders, self.listeners.generation
        if wanted == self._feeders_made_for:
            return
        self._feeders_made_for = wanted
        for slot in self.feeders:
            self._pool.remove(slot)
        descriptors = tuple(listener.descriptor for listener in self.listeners.open)
        role = Role("feeder", "shardfeed.daemon.feeder.loop", descriptors=descriptors)
        self.feeders = [
            WorkerSlot(role, lambda: [feeder_config, self._events], self._from_feeder)
            for _ in range(config.server.feeders)
        ]
        for slot in self.feeders:
            self._pool.add(slot).start()

    def watch(self, config: Config, specs: dict[str, WatchSpec]) -> None:
        """Have these files scanned now, and watched from then on."""
        watch, hung_seconds = config.watch, config.server.hung_volume_seconds
        wanted = WatcherConfig(specs, watch.settle_seconds, watch.rescan_seconds, hung_seconds)
        if wanted == self._watcher_config:
            self.rescan(list(specs))
        else:
            self._watcher_config = wanted
            self._watcher.stop()
            self._watcher.start()

    def rescan(self, jobs: list[str]) -> None:
        self._watcher.send(Rescan(jobs))

    def announce(self, events: CurrentEvents) -> None:
        """Send the current events to all feeders, and to each that starts later."""
        self._events = events
        self.tell_feeders(events)

    def tell_feeders(self, message: CurrentEvents | NewData) -> None:
        for slot in self.feeders:
            slot.send(message)

    def close(self) -> None:
        self.listeners.close()

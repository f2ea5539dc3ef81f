"""The long-lived workers: the watcher, and the feeders with the sockets that they listen on."""

from collections.abc import Callable
from typing import Any

from shardfeed.daemon.config.schema import Config
from shardfeed.daemon.feeder.control import Events, FeederConfig, Keys
from shardfeed.daemon.processes.pool import Pool
from shardfeed.daemon.supervisor.listeners import Listeners, load_keys
from shardfeed.daemon.supervisor.post import Post
from shardfeed.daemon.watching.scan import Area, WatchOrder

OnMessage = Callable[[Post, Any], None]
_FAILURES_TO_REPORT = 3


class Crew:
    def __init__(self, pool: Pool, from_watcher: OnMessage, from_feeder: OnMessage) -> None:
        self._pool, self._from_watcher, self._from_feeder = pool, from_watcher, from_feeder
        self._listeners = Listeners()
        self._watchers: list[Post] = []
        self._feeders: list[Post] = []
        self._feeding: object = None
        self._keys: Keys | None = None
        self._events = Events([])

    @property
    def posts(self) -> list[Post]:
        return [*self._feeders, *self._watchers]

    @property
    def trouble(self) -> str | None:
        for post in self.posts:
            if not post.worker and post.failures >= _FAILURES_TO_REPORT:
                return f"a {post.role} keeps ending; the last one {post.last_end}"
        return None

    def listen(self, config: Config) -> None:
        """Take on the sockets and keys of `config`. If that fails, nothing has changed."""
        self._listen(config, load_keys(config))

    def restore_socket(self, config: Config) -> None:
        if not self._listeners.are_in_place(config):
            self._listen(config, self._keys)

    def watch(self, config: Config, areas: list[Area]) -> None:
        for post in self._watchers:
            post.abolish()
        order = WatchOrder(areas, config.watch.settle_seconds, config.watch.rescan_seconds)
        self._watchers = [Post(self._pool, "watcher", lambda: [order], self._from_watcher)]

    def announce(self, events: Events) -> None:
        self._events = events
        for post in self._feeders:
            post.send(events)

    def close(self) -> None:
        self._listeners.close()

    def _listen(self, config: Config, keys: Keys | None) -> None:
        """Replace the feeders if their orders changed. That also cuts off a key that was withdrawn."""
        self._listeners.apply(config)
        doors = self._listeners.doors
        order = FeederConfig(doors, keys, config.state_dir, config.resolve(config.shards.dir))
        feeding = order, config.server.feeders, self._listeners.generation
        if feeding == self._feeding:
            return
        for post in self._feeders:
            post.abolish()
        self._feeding, self._keys = feeding, keys
        descriptors = [door.descriptor for door in doors]
        self._feeders = [
            Post(
                self._pool, "feeder", lambda: [order, self._events], self._from_feeder, descriptors
            )
            for _ in range(config.server.feeders)
        ]

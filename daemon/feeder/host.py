"""The `Host` that a feeder gives to each stream's `Segments`. Each call may wait for the supervisor."""

import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from shardfeed.daemon.feeder.cache import RecentAnswers, Result, WeakCache
from shardfeed.daemon.feeder.control import (
    FeederConfig,
    JournalKey,
    Objects,
    SupervisorService,
)
from shardfeed.daemon.feeder.resumable import SLICE_SECONDS, Resumable, Work
from shardfeed.daemon.store.objects import Store
from shardfeed.daemon.store.pins import Pin
from shardfeed.protocol.objects import StoredObject, snapshot_name, version_of
from shardfeed.protocol.streams.interface import Plain
from shardfeed.protocol.streams.kinds import KINDS
from shardfeed.protocol.streams.settings import Settings

T = TypeVar("T")
_PAUSE_SECONDS = 10
"""How long unfinished work is kept. A trainer that has not asked again by then has left."""


@dataclass(frozen=True)
class DaemonHost:
    config: FeederConfig
    supervisor: SupervisorService
    work: WeakCache
    answers: RecentAnswers
    settings: Settings
    run: str | None
    makes_pins: bool = True
    """Whether pins may be made. A query must leave the run's pins as they are."""
    _held: list[Result[Any]] = field(default_factory=list)
    """The results of `cached`. They stay in the weak cache for as long as this host is in use."""
    _asked_at: float = field(default_factory=time.monotonic)

    @property
    def state_dir(self) -> Path:
        return self.config.state_dir

    @property
    def store_dir(self) -> str:
        return Store(self.config.state_dir).folder

    @property
    def shards_dir(self) -> str:
        return str(self.config.shards_dir)

    @property
    def shards_include(self) -> tuple[str, ...]:
        return self.config.shards_include

    def cached(self, key: Hashable, make: Callable[[], T]) -> T:
        result = self._result(key, make)
        self._held.append(result)
        return result.value

    def resumable(self, key: Hashable, begin: Callable[[], Work[T]]) -> T:
        result = self._result(key, lambda: Resumable(begin))
        try:
            # The time counts from the request, so that a rank that has had to queue is answered at once.
            return result.value.run(until=self._asked_at + SLICE_SECONDS)
        finally:
            if result.value.is_paused:
                self.work.keep(result, _PAUSE_SECONDS)
            else:
                self.work.withdraw(result)

    def newest(self, kind: str | None = None) -> str:
        return self.supervisor.newest(self._objects(kind))

    def locate(self, snapshot: str, kind: str | None = None) -> list[StoredObject]:
        return self.supervisor.locate(self._objects(kind), snapshot)

    def locate_all(self, versions: list[str], kind: str) -> list[StoredObject]:
        return self.supervisor.locate(
            Objects(kind, (None,) * len(versions)), snapshot_name(versions)
        )

    def require_up_to_date(self) -> None:
        self.supervisor.require_up_to_date(self._objects())

    def follow_config(self) -> None:
        self.supervisor.follow_config()

    def facts(self, kind: str | None = None) -> Any:
        return self.supervisor.facts(self._objects(kind))

    def look_up(self, keys: list[str]) -> dict[str, str]:
        return self.supervisor.look_up(self._objects(), keys)

    def store(self, data: bytes) -> str:
        key = Store(self.config.state_dir).put(self._objects().kind, data)
        self.supervisor.register(key)
        return version_of(key)

    def pinned(self, pin_key: Plain, epoch: int = 0) -> Pin | None:
        if self.run is None:
            return None
        return self.supervisor.read_pin(JournalKey(self.run, pin_key), (epoch, 0))

    def pinned_snapshots(self) -> list[str]:
        return self.supervisor.pinned_snapshots(self.journal) if self.run else []

    def pin_for_run(self, pin_key: Plain, choose: Callable[[], Pin]) -> bool:
        if self.run is None or not self.makes_pins:
            return False
        journal = JournalKey(self.run, pin_key)
        had_none = self.supervisor.find_pin(journal, (0, 0)).pin is None
        if had_none:
            self.supervisor.make_pin(journal, (0, 0), choose())
        return had_none

    def decide_once(self, question: Plain, propose: Callable[[], str]) -> str:
        if self.run is None:
            return propose()
        journal = JournalKey(self.run, self.settings.pin_key() | question)

        def decide() -> str:
            found = self.supervisor.find_pin(journal, (0, 0))
            if found.pin is None and self.makes_pins:
                found = self.supervisor.make_pin(journal, (0, 0), Pin(propose()))
            return found.pin.snapshot if found.pin else propose()

        return self.single_flight(("decide", repr(question)), decide)

    # The methods above are those of `Host`. Only the feeder itself uses the rest.

    @property
    def journal(self) -> JournalKey:
        """The key of this stream's pins. The stream must have a run."""
        assert self.run is not None
        return JournalKey(self.run, self.settings.pin_key())

    def catch_up(self) -> None:
        """Wait until the newest snapshot is made from the files and the configuration as they are now."""
        # A job that is under way opens a new stream for each validation pass, and must not be stopped.
        refuses_bad_config = self.makes_pins and not self.settings.is_validation
        self.supervisor.catch_up(self._objects(), (self.settings, self.run), refuses_bad_config)

    def problems(self) -> list[str]:
        return self.supervisor.problems(self._objects())

    def single_flight(self, key: Hashable, make: Callable[[], T]) -> T:
        """Do as `cached` does, but share the result only among callers who ask at the same time."""
        self.work.withdraw(result := self._result(key, make))
        return result.value

    def recent_answer(self, key: Hashable, world_size: int, ask: Callable[[], T]) -> T:
        """Return what `ask` gives, or what it gave to another of this job's ranks in the same second."""
        return self.answers((self.settings, self.run, key), ask) if world_size > 1 else ask()

    def _result(self, key: Hashable, make: Callable[[], T]) -> Result[T]:
        # Queries make no pins, so their results are cached apart from those of real streams.
        return self.work.result((self.settings, self.run, self.makes_pins, key), make)

    def _objects(self, kind: str | None = None) -> Objects:
        if kind is None:
            return Objects(KINDS[self.settings.kind].reads, self.settings.inputs)
        return Objects(kind)

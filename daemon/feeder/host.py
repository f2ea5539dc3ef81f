"""The daemon as a kind of stream sees it. Each call may wait for the supervisor."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from shardfeed.daemon.feeder.control import (
    CatchUp,
    FeederConfig,
    FindNewest,
    FindPin,
    FollowConfig,
    FoundPin,
    GetFacts,
    GetProblems,
    GetReceipt,
    JournalKey,
    ListPins,
    Locate,
    LookUp,
    MakePin,
    Objects,
    Question,
    Register,
    RequireUpToDate,
)
from shardfeed.daemon.feeder.sharing import RecentAnswers, Result, SharedWork
from shardfeed.daemon.store.objects import Store
from shardfeed.daemon.store.pins import Pin, SegmentId
from shardfeed.protocol.objects import StoredObject, version_of
from shardfeed.protocol.streams.interface import Plain
from shardfeed.protocol.streams.kinds import KINDS
from shardfeed.protocol.streams.settings import Settings

T = TypeVar("T")


@dataclass(frozen=True)
class DaemonHost:
    config: FeederConfig
    ask: Callable[[Question], Any]
    work: SharedWork
    answers: RecentAnswers
    settings: Settings
    run: str | None
    makes_pins: bool = True
    _held: list[Result[Any]] = field(default_factory=list)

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

    def newest(self, kind: str | None = None) -> str:
        return str(self.ask(FindNewest(self._objects(kind))))

    def locate(self, snapshot: str, kind: str | None = None) -> list[StoredObject]:
        return list(self.ask(Locate(self._objects(kind), snapshot)))

    def require_up_to_date(self) -> None:
        self.ask(RequireUpToDate(self._objects(None)))

    def follow_config(self) -> None:
        self.ask(FollowConfig())

    def facts(self) -> Any:
        return self.ask(GetFacts(self._objects(None)))

    def look_up(self, keys: list[str]) -> dict[str, str]:
        return dict(self.ask(LookUp(self._objects(None), keys)))

    def store(self, data: bytes) -> str:
        key = Store(self.config.state_dir).put(self._objects(None).kind, data)
        self.ask(Register(key))
        return version_of(key)

    def pinned(self, pin_key: Plain, epoch: int = 0) -> Pin | None:
        if self.run is None:
            return None
        question = FindPin(JournalKey(self.run, pin_key), (epoch, 0), with_attachment=True)
        found: FoundPin = self.ask(question)
        return found.pin

    def pinned_snapshots(self) -> list[str]:
        return list(self.ask(ListPins(self._journal))) if self.run else []

    def pin_for_run(self, pin_key: Plain, choose: Callable[[], Pin]) -> bool:
        if self.run is None or not self.makes_pins:
            return False
        journal = JournalKey(self.run, pin_key)
        found: FoundPin = self.ask(FindPin(journal, (0, 0)))
        if found.pin is None:
            self.ask(MakePin(journal, (0, 0), choose()))
        return found.pin is None

    def decide_once(self, question: Plain, propose: Callable[[], str]) -> str:
        if self.run is None:
            return propose()
        journal = JournalKey(self.run, self.settings.pin_key() | question)

        def decide() -> str:
            found: FoundPin = self.ask(FindPin(journal, (0, 0)))
            if found.pin is None and self.makes_pins:
                found = self.ask(MakePin(journal, (0, 0), Pin(propose())))
            return found.pin.snapshot if found.pin else propose()

        return self.together(("agree", repr(question)), decide)

    # For the feeder itself. What concerns pins needs a run.

    def catch_up(self) -> None:
        """Wait until the newest snapshot is of the files and the configuration as they are now."""
        # A job that is under way opens a new stream for each validation pass, and must not be stopped.
        refuses = self.makes_pins and not self.settings.is_validation
        self.ask(CatchUp(self._objects(None), (self.settings, self.run), refuses))

    def problems(self) -> list[str]:
        return list(self.ask(GetProblems(self._objects(None))))

    def together(self, key: Hashable, make: Callable[[], T]) -> T:
        """As `cached`, but only among those who ask at the same time."""
        return self._result(key, make).value

    def recently(self, key: Hashable, world_size: int, ask: Callable[[], T]) -> T:
        """What `ask` gives, or gave another of this job's ranks within the second."""
        return self.answers((self.settings, self.run, key), ask) if world_size > 1 else ask()

    def find_pin(self, segment: SegmentId, receipt: str | None) -> FoundPin:
        found: FoundPin = self.ask(FindPin(self._journal, segment, receipt))
        return found

    def make_pin(self, segment: SegmentId, pin: Pin) -> FoundPin:
        found: FoundPin = self.ask(MakePin(self._journal, segment, pin))
        return found

    def receipt(self) -> str:
        return str(self.ask(GetReceipt(self._journal)))

    def _result(self, key: Hashable, make: Callable[[], T]) -> Result[T]:
        # What was worked out with no pin has not been agreed on, so no rank may read by it.
        return self.work.result((self.settings, self.run, self.makes_pins, key), make)

    @property
    def _journal(self) -> JournalKey:
        assert self.run is not None
        return JournalKey(self.run, self.settings.pin_key())

    def _objects(self, kind: str | None) -> Objects:
        if kind is None:
            return Objects(KINDS[self.settings.kind].reads, self.settings.inputs)
        return Objects(kind)

"""Opening one segment of a stream: an epoch, a round, or a pass over val.bin."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from shardfeed.daemon.feeding.orders import Locate, Located, Question, Resolve
from shardfeed.daemon.shards.corpus import unpack_corpus
from shardfeed.daemon.shards.names import is_shard_name
from shardfeed.daemon.store.objects import Store
from shardfeed.daemon.val.validation import ValidationReader
from shardfeed.protocol.batches.calibration import CalibrationReader
from shardfeed.protocol.batches.calibration_file import StaleSnapshotError, open_calibration_file
from shardfeed.protocol.batches.ledger import Ledger
from shardfeed.protocol.batches.shard import Shard, ShardFolder
from shardfeed.protocol.batches.token_plan import RoundPlan
from shardfeed.protocol.batches.tokens import TokenReader, next_round
from shardfeed.protocol.cursor import Cursor, Step
from shardfeed.protocol.errors import NotReadyError, ProtocolError
from shardfeed.protocol.settings import (
    CalibrationSettings,
    Settings,
    Share,
    TokenSettings,
    ValidationSettings,
)
from shardfeed.protocol.text import listed


@dataclass(frozen=True)
class Wish:
    settings: Settings
    share: Share
    cursor: Cursor
    snapshot: str
    """What to read, if the cursor stands at a segment's start."""
    recover: bool


@dataclass(frozen=True)
class Segment:
    cursor: Cursor
    steps: Iterator[Step]
    shortcut: dict[str, Any] | None = None
    """What a trainer on this host needs in order to read the segment itself."""
    warnings: list[str] = field(default_factory=list)
    sources: list[str] = field(default_factory=list)
    reader: object = None
    """Kept past the last step, so that the next epoch finds the same maps open."""


class Segments:
    def __init__(self, store: Store, shards: ShardFolder, ask: Callable[[Question], Any]) -> None:
        self._store, self._shards, self._ask = store, shards, ask

    def open(self, wish: Wish) -> Segment:
        settings = wish.settings
        cursor = wish.cursor._replace(snapshot=wish.cursor.snapshot or wish.snapshot)
        if isinstance(settings, TokenSettings):
            return self._tokens(settings, wish, cursor)
        located: Located = self._ask(Locate(settings, str(cursor.snapshot)))
        if isinstance(settings, ValidationSettings):
            validation = ValidationReader(settings, self._store, located[0][0])
            return Segment(cursor, validation.steps(cursor, wish.share), sources=validation.sources)
        assert isinstance(settings, CalibrationSettings)
        files = [(self._store.path(key), stamp) for key, stamp in located]
        try:
            reader = CalibrationReader(settings, [open_calibration_file(*file) for file in files])
        except FileNotFoundError:
            raise StaleSnapshotError from None
        return Segment(cursor, reader.steps(cursor, wish.share), {"files": files}, reader=reader)

    def _tokens(self, settings: TokenSettings, wish: Wish, cursor: Cursor) -> Segment:
        ledger = Ledger.from_plain(cursor.ledger, settings.seq_len) if cursor.ledger else Ledger()
        if not all(
            len(shard.name) <= 4096 and is_shard_name(shard.name) for shard in ledger.shards
        ):
            raise ProtocolError("The ledger names a file that cannot be a shard.")
        warnings: list[str] = []
        if wish.cursor.snapshot is None:
            ledger, warnings = ledger.join(self._corpus(settings, wish.snapshot), self._has_grown)
            cursor = cursor._replace(ledger=ledger.to_plain())
        elif wish.recover and (ending := self._without_lost_shards(settings, cursor, ledger)):
            return ending
        steps = TokenReader(settings, self._shards, ledger).steps(cursor, wish.share)
        return Segment(cursor, steps, {"folder": self._shards.path}, warnings)

    def _corpus(self, settings: TokenSettings, snapshot: str) -> list[Shard]:
        located: Located = self._ask(Locate(settings, snapshot))
        return unpack_corpus(self._store.read(located[0][0]))

    def _has_grown(self, before: Shard, now: Shard) -> bool:
        if now.tokens <= before.tokens or (now.dtype, now.start) != (before.dtype, before.start):
            return False
        # Only the file that the snapshot describes may answer, or ranks could get different answers.
        with self._shards.open(now):
            return self._shards.holds(before)

    def _without_lost_shards(
        self, settings: TokenSettings, cursor: Cursor, ledger: Ledger
    ) -> Segment | None:
        """A segment that ends the round at once, if the round has lost a shard that it needs."""
        plan = RoundPlan(settings, cursor.epoch, cursor.round, ledger)
        wanted = (ledger.shards[place] for place in plan.wanted(min(cursor.offset, plan.slots)))
        if not (lost := {shard.name: shard for shard in wanted if not self._shards.holds(shard)}):
            return None
        for shard in self._corpus(settings, self._ask(Resolve(settings))):
            if shard.name in lost and shard.same_content(lost[shard.name]):
                raise NotReadyError(f"The daemon has yet to notice the change to {listed(lost)}.")
        following = next_round(cursor, cursor.step, plan.cut_short(cursor.offset))
        warning = (
            f"The state's round has lost {listed(lost)}. That round ends here, "
            "and the stream goes on from the newest snapshot."
        )
        return Segment(
            cursor, iter([Step({}, 0.0, 0, cursor.offset, following)]), warnings=[warning]
        )

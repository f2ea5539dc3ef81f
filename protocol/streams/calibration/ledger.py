"""What a calibration cursor remembers besides its position. The ledger has three fields:

    last        the snapshot of the last epoch that was begun, and its sets' shapes
    stretches   the parts of epochs that have ended, each with the position where it stopped
    dealt       how many samples of each set the earlier epochs served

An epoch has several parts if its settings change. `handover` has what each leaves to the next.
"""

from collections import Counter
from dataclasses import replace
from typing import Any, NamedTuple, Self

from shardfeed.protocol.errors import ProtocolError
from shardfeed.protocol.objects import snapshot_name, versions_in
from shardfeed.protocol.records import count, optional, required
from shardfeed.protocol.streams.calibration.order import EpochOrder
from shardfeed.protocol.streams.calibration.samples import Samples
from shardfeed.protocol.streams.calibration.settings import CalibrationSettings
from shardfeed.protocol.streams.calibration.shapes import Shape
from shardfeed.protocol.streams.cursor import Cursor
from shardfeed.protocol.streams.interface import Plain


class LastEpoch(NamedTuple):
    """The ledger's field `last`."""

    snapshot: str
    """After a change of sets, this has an empty version for each set that is new."""
    shapes: list[Shape] | None
    """The sets' shapes, or None if the state has format 1, which does not record them."""
    goes_on: bool = False
    """Whether the epoch is still under way, so that its sets must keep their versions."""

    @classmethod
    def from_plain(cls, plain: Plain, sets: int) -> Self:
        last = cls(
            required(plain, "snapshot", str), optional(plain, "shapes", list), "goes_on" in plain
        )
        kinds = [dict] * sets if last.shapes is None else list(map(type, last.shapes))
        if kinds != [dict] * sets or len(versions_in(last.snapshot)) != sets:
            raise ProtocolError("The ledger does not hold one shape for each set.")
        return last

    def to_plain(self) -> Plain:
        return {name: value for name, value in self._asdict().items() if value is not False}

    def filled_from(self, snapshot: str) -> str:
        """Return this epoch's snapshot, with the versions that it lacks taken from `snapshot`."""
        pairs = zip(versions_in(self.snapshot), versions_in(snapshot), strict=True)
        return snapshot_name(own or other for own, other in pairs)


class EpochPart(NamedTuple):
    """A part of an epoch that was read under one set of settings, and where it stopped."""

    settings: CalibrationSettings
    epoch: int
    snapshot: str
    block: int
    offset: int

    def to_plain(self) -> dict[str, Any]:
        names = [name for names in self.settings.changeable.values() for name in names]
        changeable = {name: self.settings.to_plain().get(name) for name in names}
        return {**self._asdict(), "settings": changeable}

    @classmethod
    def from_plain(cls, plain: object, now: CalibrationSettings) -> Self:
        saved = required(plain, "settings", dict)
        then = {name: saved.get(name) for names in now.changeable.values() for name in names}
        stop = required(plain, "snapshot", str), count(plain, "block"), count(plain, "offset")
        return cls(replace(now, **then), count(plain, "epoch"), *stop)  # type: ignore[arg-type]


def last_epoch_of(settings: CalibrationSettings, cursor: Cursor) -> LastEpoch | None:
    if cursor.ledger and "last" in cursor.ledger:
        return LastEpoch.from_plain(cursor.ledger["last"], len(settings.sets))
    return LastEpoch(cursor.snapshot, None) if cursor.snapshot else None


def ended_parts(settings: CalibrationSettings, cursor: Cursor) -> list[EpochPart]:
    """Return the parts that have ended. Those of earlier epochs are there only after a skip."""
    listed = optional(cursor.ledger, "stretches", list) if cursor.ledger else None
    return [EpochPart.from_plain(plain, settings) for plain in listed or ()]


def ended_in_epoch(settings: CalibrationSettings, cursor: Cursor) -> list[EpochPart]:
    return [part for part in ended_parts(settings, cursor) if part.epoch == cursor.epoch]


def dealt_before(cursor: Cursor, epoch: int, samples: Samples) -> Counter[str]:
    """Return how many samples of each set the epochs before this one served.

    If the cursor has no count, those epochs are taken to be as long as this one.
    """
    if cursor.ledger and (counts := optional(cursor.ledger, "dealt", dict)) is not None:
        return Counter({name: count(counts, name) for name in counts})
    whole = EpochOrder(samples.settings, epoch, samples.sizes).dealt_in_all()
    return Counter({name: epoch * count for name, count in whole.items()})

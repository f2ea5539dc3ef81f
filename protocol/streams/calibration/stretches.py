"""An epoch whose settings change is a series of **stretches**, each under one set of settings.

The ledger lists those that have ended, each with the place where it stopped. The current one is
found by planning each earlier one's last window again, and handing on what was not dealt.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Self

from shardfeed.protocol.cursor import Cursor
from shardfeed.protocol.messages import count, field, optional
from shardfeed.protocol.streams.calibration.order import EpochOrder
from shardfeed.protocol.streams.calibration.plan import EpochPlan
from shardfeed.protocol.streams.calibration.samples import Samples
from shardfeed.protocol.streams.calibration.settings import CalibrationSettings
from shardfeed.protocol.streams.shuffle import Ints


class Stretch(NamedTuple):
    """One that has ended."""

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
        saved = field(plain, "settings", dict)
        then = {name: saved.get(name) for names in now.changeable.values() for name in names}
        place = field(plain, "snapshot", str), count(plain, "block"), count(plain, "offset")
        return cls(replace(now, **then), count(plain, "epoch"), *place)  # type: ignore[arg-type]


def stretches_of(settings: CalibrationSettings, cursor: Cursor) -> list[Stretch]:
    listed = optional(cursor.ledger, "stretches", list) if cursor.ledger else None
    return [Stretch.from_plain(plain, settings) for plain in listed or ()]


class Replay:
    """The ended stretches of one epoch, each with its samples."""

    def __init__(self, epoch: int, ended: Sequence[tuple[Stretch, Samples]]) -> None:
        self._epoch = epoch
        self._stops: list[tuple[EpochOrder, int, Ints]] = []
        for stretch, samples in ended:
            plan = EpochPlan(stretch.settings, self.next_order(samples), samples.measure)
            self._stops.append(
                (plan.order, stretch.block, plan.undealt(stretch.block, stretch.offset))
            )

    def next_order(self, samples: Samples) -> EpochOrder:
        order = EpochOrder(samples.settings, self._epoch, samples.sizes)
        if self._stops:
            order.follow(*self._stops[-1])
        return order

    def dealt(self) -> Counter[str]:
        counts = (order.dealt(block, undealt) for order, block, undealt in self._stops)
        return sum(counts, Counter())


def dealt_before(cursor: Cursor, epoch: int, samples: Samples) -> Counter[str]:
    """By set, in the epochs before. Where no count was kept, they count at this one's size."""
    if cursor.ledger and (counts := optional(cursor.ledger, "dealt", dict)) is not None:
        return Counter({name: count(counts, name) for name in counts})
    whole = EpochOrder(samples.settings, epoch, samples.sizes).dealt_in_all()
    return Counter({name: epoch * count for name, count in whole.items()})

"""The feeders' questions about pins. One loop answers them all, so the first rank to pin decides."""

from collections.abc import Iterable, Iterator
from contextlib import suppress

from shardfeed.daemon.feeder.control import (
    FindPin,
    FoundPin,
    GetMark,
    ListPins,
    MakePin,
    PinQuestion,
)
from shardfeed.daemon.store.pins import Journal, Pins
from shardfeed.protocol.errors import SnapshotGoneError
from shardfeed.protocol.streams.interface import Pin
from shardfeed.protocol.streams.validation.settings import RUNS_PIN_KEY


def answer_about_pins(pins: Pins, question: PinQuestion) -> FoundPin | str | list[str]:
    journal = pins.of(*question.journal)
    match question:
        case GetMark():
            return journal.mark()
        case ListPins():
            return journal.snapshots()
        case MakePin(_, place, pin):
            if journal.get(place) is None:
                journal.pin(place, pin.snapshot, pin.attachment)
            return _find(journal, FindPin(question.journal, place))
        case FindPin():
            return _find(journal, question)


def validation_versions(pins: Pins, runs: Iterable[str]) -> Iterator[str]:
    """The keys of the versions of val.bin that these runs have pinned."""
    for run in runs:
        with suppress(OSError, SnapshotGoneError):  # the run's own streams report damaged pins
            if version := pins.of(run, RUNS_PIN_KEY).get((0, 0)):
                yield f"val/{version}"


def _find(journal: Journal, question: FindPin) -> FoundPin:
    snapshot = journal.get(question.place)
    pins_lost = question.mark is not None and not journal.holds(question.mark)
    if snapshot is None:
        return FoundPin(None, None, pins_lost)
    attachment = journal.attachment(question.place) if question.with_attachment else b""
    return FoundPin(Pin(snapshot, attachment), journal.mark(), pins_lost)

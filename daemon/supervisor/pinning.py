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
    PinsInUse,
)
from shardfeed.daemon.store.pins import Journal, Pins
from shardfeed.protocol.errors import SnapshotGoneError
from shardfeed.protocol.objects import keys_in
from shardfeed.protocol.streams.interface import Pin
from shardfeed.protocol.streams.kinds import KINDS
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


def pinned_objects(
    pins: Pins, token_runs: Iterable[str], in_use: Iterable[PinsInUse]
) -> Iterator[str]:
    """The keys of the objects that open streams will need because a pin names them.

    These are the validation versions of runs that read tokens, and the snapshots of later segments,
    which a job that has gone back to a checkpoint reads again. The streams report damaged pins.
    """
    for run in token_runs:
        with suppress(OSError, SnapshotGoneError):
            if version := pins.of(run, RUNS_PIN_KEY).get((0, 0)):
                yield f"val/{version}"
    for run, settings, place in in_use:
        with suppress(OSError):
            for snapshot in pins.of(run, settings.pin_key()).snapshots(since=place):
                yield from keys_in(snapshot, KINDS[settings.kind].reads)


def _find(journal: Journal, question: FindPin) -> FoundPin:
    snapshot = journal.get(question.place)
    pins_lost = question.mark is not None and not journal.holds(question.mark)
    if snapshot is None:
        return FoundPin(None, None, pins_lost)
    attachment = journal.attachment(question.place) if question.with_attachment else b""
    return FoundPin(Pin(snapshot, attachment), journal.mark(), pins_lost)

"""The feeders' questions about pins. One loop answers them all, so the first rank to pin decides."""

from collections.abc import Iterable, Iterator
from contextlib import suppress

from shardfeed.daemon.feeder.control import (
    FindPin,
    FoundPin,
    GetReceipt,
    ListPins,
    MakePin,
    PinQuestion,
    PinsInUse,
)
from shardfeed.daemon.store.pins import Journal, Pin, Pins
from shardfeed.protocol.errors import SnapshotGoneError
from shardfeed.protocol.objects import keys_in
from shardfeed.protocol.streams.kinds import KINDS
from shardfeed.protocol.streams.validation.settings import RUNS_PIN_KEY


def answer_about_pins(pins: Pins, question: PinQuestion) -> FoundPin | str | list[str]:
    journal = pins.of(*question.journal)
    match question:
        case GetReceipt():
            return journal.receipt()
        case ListPins():
            return journal.snapshots()
        case MakePin(_, segment, pin):
            if journal.get(segment) is None:
                journal.pin(segment, pin.snapshot, pin.attachment)
            return _find(journal, FindPin(question.journal, segment))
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
    for run, settings, segment in in_use:
        with suppress(OSError):
            for snapshot in pins.of(run, settings.pin_key()).snapshots(since=segment):
                yield from keys_in(snapshot, KINDS[settings.kind].reads)


def _find(journal: Journal, question: FindPin) -> FoundPin:
    snapshot = journal.get(question.segment)
    pins_lost = question.receipt is not None and not journal.holds(question.receipt)
    if snapshot is None:
        return FoundPin(None, None, pins_lost)
    attachment = journal.attachment(question.segment) if question.with_attachment else b""
    return FoundPin(Pin(snapshot, attachment), journal.receipt(), pins_lost)

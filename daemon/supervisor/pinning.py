"""The feeders' questions about pins. One loop answers them all, so the first rank to pin decides."""

from shardfeed.daemon.feeder.control import FindPin, FoundPin, GetMark, MakePin, PinQuestion
from shardfeed.daemon.store.pins import Journal, Pins
from shardfeed.protocol.streams.interface import Pin


def answer_about_pins(pins: Pins, question: PinQuestion) -> FoundPin | str:
    journal = pins.of(*question.journal)
    match question:
        case GetMark():
            return journal.mark()
        case MakePin(_, place, pin):
            if journal.get(place) is None:
                journal.pin(place, pin.snapshot, pin.attachment)
            return _find(journal, FindPin(question.journal, place))
        case FindPin():
            return _find(journal, question)


def _find(journal: Journal, question: FindPin) -> FoundPin:
    snapshot = journal.get(question.place)
    pins_lost = question.mark is not None and not journal.holds(question.mark)
    if snapshot is None:
        return FoundPin(None, None, pins_lost)
    attachment = journal.attachment(question.place) if question.with_attachment else b""
    return FoundPin(Pin(snapshot, attachment), journal.mark(), pins_lost)

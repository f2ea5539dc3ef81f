"""The two ways in which a segment's steps reach a trainer: over the socket, or from the files."""

from collections.abc import Iterator
from typing import NamedTuple

from shardfeed.clients.transport.channel import Channel
from shardfeed.protocol.cursor import Cursor, Step
from shardfeed.protocol.errors import ProtocolError
from shardfeed.protocol.requests import Opened
from shardfeed.protocol.settings import Settings, Share
from shardfeed.protocol.streams.interface import Location, Reader, unshared
from shardfeed.protocol.streams.kinds import KINDS

FIRST_CREDIT = 1
"""More is granted once the size of a batch is known."""
_PREFETCH_BYTES = 32 << 20


class Feed(NamedTuple):
    """The rest of one segment."""

    steps: Iterator[Step]
    opened: Cursor
    sources: tuple[str, ...]
    reader: Reader | None
    """None if the steps come over the socket."""


def socket_feed(channel: Channel, opened: Opened, prefetch: int) -> Feed:
    """The batches that the daemon publishes. libzmq's own thread receives them ahead of time."""
    return Feed(
        _published_steps(channel, opened.cursor, prefetch),
        opened.cursor,
        tuple(opened.sources),
        None,
    )


def local_feed(settings: Settings, share: Share, cursor: Cursor, location: Location) -> Feed:
    """The shortcut: this process reads the daemon's files, with the code that a feeder would run."""
    reader = KINDS[settings.kind].open_reader(settings, cursor, location, unshared)
    return Feed(reader.steps(cursor, share), cursor, reader.sources, reader)


def _published_steps(channel: Channel, opened: Cursor, prefetch: int) -> Iterator[Step]:
    pages = opened.pages
    taken, granted, largest = 0, FIRST_CREDIT, 1
    while True:
        header, arrays = channel.receive("batch")
        if header.get("seq") != taken:
            raise ProtocolError(f"Batch {header.get('seq')} arrived in the place of batch {taken}.")
        taken += 1
        step = Step.from_message(header, arrays, pages)
        largest = max(largest, step.nbytes)
        ahead = min(prefetch, max(2, _PREFETCH_BYTES // largest))
        if granted - taken <= 0.75 * ahead:
            granted = taken + ahead
            channel.tell("credit", {"upto": granted})
        yield step

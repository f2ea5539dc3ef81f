"""The two ways in which a segment's steps reach a trainer: over the socket, or from the files."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from shardfeed.clients.transport.channel import Channel
from shardfeed.protocol.errors import ProtocolError
from shardfeed.protocol.records import required
from shardfeed.protocol.streams.cursor import Cursor, Step
from shardfeed.protocol.streams.interface import Location, SegmentReader, uncached
from shardfeed.protocol.streams.kinds import KINDS
from shardfeed.protocol.streams.outlook import Outlook
from shardfeed.protocol.streams.settings import Settings
from shardfeed.protocol.streams.world import World
from shardfeed.protocol.wire.batches import read_steps
from shardfeed.protocol.wire.pages import pages_of
from shardfeed.protocol.wire.requests import Opened

FIRST_CREDIT = 1
"""A subscription begins with credit for one batch. More is granted once a batch's size is known."""
_PREFETCH_BYTES = 24 << 20


class Feed(NamedTuple):
    """The remaining steps of one segment, and how they are read."""

    steps: Iterator[Step]
    opened: Cursor
    sources: tuple[str, ...]
    reader: SegmentReader | None
    """The shortcut's reader, or None if the steps come over the socket."""
    outlook: Outlook | None


def socket_feed(
    channel: Channel, opened: Opened, prefetch: int, on_wait: Callable[[], None]
) -> Feed:
    """Return a feed of the batches that the daemon sends. libzmq's thread receives them ahead of time."""
    return Feed(
        _published_steps(channel, opened.cursor, prefetch, on_wait),
        opened.cursor,
        tuple(opened.sources),
        None,
        opened.outlook,
    )


def local_feed(settings: Settings, world: World, cursor: Cursor, location: Location) -> Feed:
    """Return the shortcut: this process reads the daemon's files, with the code that a feeder runs."""
    reader = KINDS[settings.kind].open_reader(settings, cursor, location, uncached)
    return Feed(reader.steps(cursor, world), cursor, reader.sources, reader, reader.outlook(cursor))


def _published_steps(
    channel: Channel, opened: Cursor, prefetch: int, on_wait: Callable[[], None]
) -> Iterator[Step]:
    pages = pages_of(opened)
    taken, granted, largest = 0, FIRST_CREDIT, 1
    while True:
        header, frames = channel.receive("batches", on_wait=on_wait)
        if header.get("seq") != taken:
            raise ProtocolError(f"Batch {header.get('seq')} arrived in the place of batch {taken}.")
        steps = len(required(header, "steps", list))
        largest = max(largest, sum([frame.nbytes for frame in frames.values()]) // (steps or 1))
        ahead = min(prefetch, max(2, _PREFETCH_BYTES // largest))
        for step in read_steps(header, frames, pages):
            taken += 1
            if granted - taken <= ahead // 2:  # the daemon sends what one grant allows together
                granted = taken + ahead
                channel.tell("credit", {"upto": granted})
            yield step

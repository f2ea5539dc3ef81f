"""Following what the daemon has in service."""

from collections.abc import Iterator
from contextlib import closing
from typing import NamedTuple

from shardfeed.clients.transport.channel import Channel
from shardfeed.clients.transport.connection import ConnectionLostError
from shardfeed.clients.transport.endpoints import Route
from shardfeed.protocol.messages import Header, field, optional


class Event(NamedTuple):
    type: str
    """The kind of thing that is in service, such as "val" or "calibration"; or "problem"."""
    name: str
    """The output or the set; for a problem, the file."""
    version: str
    level: str | None = None
    """For a problem: "error" or "warning"."""
    message: str | None = None


def follow_events(route: Route) -> Iterator[Event]:
    """The daemon always sends everything that is current, and this yields what is new in it."""
    with closing(Channel(route)) as channel:
        while True:
            header, _ = channel.retry(lambda: channel.request("events", {}, "events"))
            known: list[Event] = []
            while True:
                current = [_event(plain) for plain in field(header, "events", list)]
                before, known = set(known), current
                yield from (event for event in current if event not in before)
                try:
                    if channel.forked:
                        break
                    header, _ = channel.receive("events", patient=True)
                except ConnectionLostError:
                    channel.close()
                    break


def _event(plain: Header) -> Event:
    required = field(plain, "type", str), field(plain, "name", str), field(plain, "version", str)
    return Event(*required, optional(plain, "level", str), optional(plain, "message", str))

"""The events of `Client.events`: each change in what the daemon serves, and each new problem."""

from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

from shardfeed.clients.transport.channel import Channel
from shardfeed.clients.transport.connection import ConnectionLostError
from shardfeed.clients.transport.endpoints import Route
from shardfeed.protocol.records import optional, required
from shardfeed.protocol.wire.messages import Header


class Event(NamedTuple):
    type: str
    """The kind of thing that is in service, such as "val" or "calibration"; or "problem"."""
    name: str
    """The name of the output or of the set. For a problem, it is the file's name."""
    version: str
    level: str | None = None
    """A problem's level, "error" or "warning". Other events have None."""
    message: str | None = None


class Events(Iterator[Event]):
    """An iterator of new events. The daemon always sends all that is current, so repeats are dropped."""

    def __init__(self, route: Route) -> None:
        self._channel = Channel(route)
        self._is_following = self._has_ended = False
        self._known: set[Event] = set()
        self._new: deque[Event] = deque()

    def __next__(self) -> Event:
        return self._channel.guard.run(self._next_event, self._release)

    def close(self) -> None:
        """End the iteration for good, as for a generator. Any thread or signal handler may call this."""
        self._has_ended = True
        self.disconnect()

    def disconnect(self) -> None:
        """Release the connection. Iterating opens another, and gives what has changed meanwhile."""
        self._channel.guard.close(self._release)

    def _release(self) -> None:
        self._is_following = False
        self._channel.close()

    def _next_event(self) -> Event:
        if self._has_ended:
            raise StopIteration
        while not self._new:
            current = [
                _parse_event(plain) for plain in required(self._next_message(), "events", list)
            ]
            self._new.extend(event for event in current if event not in self._known)
            self._known = set(current)
        return self._new.popleft()

    def _next_message(self) -> Header:
        """Return the daemon's next list of events, subscribing first if there is no live subscription."""
        channel = self._channel
        if self._is_following:
            try:
                if not channel.forked:
                    return channel.receive("events", patient=True)[0]
            except ConnectionLostError:
                pass
            except BaseException:
                self._release()
                raise
            self._release()
            self._known = set()
        header, _ = channel.retry(lambda: channel.request("events", {}, "events"))
        self._is_following = True
        return header


def _parse_event(plain: Header) -> Event:
    return Event(
        type=required(plain, "type", str),
        name=required(plain, "name", str),
        version=required(plain, "version", str),
        level=optional(plain, "level", str),
        message=optional(plain, "message", str),
    )

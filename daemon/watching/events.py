"""File events for one job's folder, from watchdog. They only say when to scan."""

import os
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from watchdog import events
from watchdog.observers import Observer
from watchdog.observers.api import BaseObserver

from shardfeed.daemon.watching.listing import WatchSpec
from shardfeed.daemon.watching.scan import identity_of

# Opening and reading are left out, so that builders and feeders wake nothing.
_EVENTS: list[type[events.FileSystemEvent]] = [
    events.FileCreatedEvent,
    events.FileModifiedEvent,
    events.FileClosedEvent,
    events.FileMovedEvent,
    events.FileDeletedEvent,
    events.DirCreatedEvent,
    events.DirMovedEvent,
    events.DirDeletedEvent,
    events.EventsLostEvent,
]


class _Watch(NamedTuple):
    folder: str
    recursive: bool
    identity: tuple[int, int] | None


class FolderEvents(events.FileSystemEventHandler):
    """Keeps its watches on whatever folder is at the spec's path now."""

    def __init__(self, spec: WatchSpec, put: Callable[[events.FileSystemEvent], None]) -> None:
        self._spec, self._put = spec, put
        self._observer: BaseObserver | None = None
        self._watches: list[_Watch] = []
        self._threads = 0
        self._real = self._entry = ""

    def dispatch(self, event: events.FileSystemEvent) -> None:
        """This alone runs in the observer's thread, which an exception would end."""
        self._put(event)

    def arm(self) -> bool:
        """Start over if a folder was replaced or a thread died. True if events may have been missed."""
        if (folder := self._spec.folder) is None:
            return False
        # The observer does not follow links. The parent reports that the folder came or was swapped.
        parent = os.path.realpath(folder.parent)
        self._real, self._entry = os.path.realpath(folder), os.path.join(parent, folder.name)
        watches = [
            _Watch(self._real, self._spec.recursive, identity_of(self._real)),
            _Watch(parent, False, identity_of(parent)),
        ]
        if watches == self._watches and self._live_threads() == self._threads:
            return False
        if self._observer:
            with suppress(OSError):
                self._observer.stop()
        self._observer, self._watches = Observer(), watches
        self._observer.start()
        for watch in watches:
            # Past the system's limit on watches, or without permission, the rescans remain.
            with suppress(OSError):
                if watch.identity:
                    self._observer.schedule(
                        self, watch.folder, recursive=watch.recursive, event_filter=_EVENTS
                    )
        self._threads = 1 + len(self._observer.emitters)
        return True

    def names_in(self, event: events.FileSystemEvent) -> list[str]:
        """The event's paths from the spec's folder, which is itself "". None that lie outside it."""
        names = []
        for path in map(os.fsdecode, filter(None, (event.src_path, event.dest_path))):
            if path in (self._real, self._entry):
                names.append("")
            elif path.startswith(f"{self._real}/"):
                names.append(path.removeprefix(f"{self._real}/"))
        return names

    def _live_threads(self) -> int:
        threads = [self._observer, *self._observer.emitters] if self._observer else []
        return sum(thread.is_alive() for thread in threads)

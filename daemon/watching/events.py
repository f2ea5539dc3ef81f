"""File events for one job's folder, from watchdog. An event only says when to scan.

macOS's FSEvents differs from Linux's inotify:
- Every watch covers a whole tree. watchdog makes a flat one by dropping events, those of new and
  deleted subfolders among them. So all watches are recursive there, and depth is judged here.
- A watch reports that its own folder was moved or deleted.
- There is no event for a close. "Modified" comes when a writer closes or unmaps the file.
- Paths are spelled as on disk, which may differ from ours in case and in how accents are composed.
- watchdog does not report lost events. The periodic scan finds what they would have named.
"""

import os
import sys
import unicodedata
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
    """Passes on the events of whatever folder is at the spec's path now."""

    def __init__(
        self,
        spec: WatchSpec,
        put: Callable[[events.FileSystemEvent], None],
        is_macos: bool = sys.platform == "darwin",
    ) -> None:
        self._spec, self._put, self._is_macos = spec, put, is_macos
        self._observer: BaseObserver | None = None
        self._watches: list[_Watch] = []
        self._threads = 0
        self._real = self._entry = ""

    def dispatch(self, event: events.FileSystemEvent) -> None:
        """Pass an event on.

        This runs in watchdog's thread, which an exception would end, so it does little.
        """
        if self._is_macos and isinstance(event, events.FileModifiedEvent):
            event = events.FileClosedEvent(event.src_path)
        self._put(event)

    def arm(self) -> bool:
        """Set up the watches, or renew them if a folder was replaced or a thread has died.

        Return whether events may have been missed.
        """
        if (folder := self._spec.folder) is None:
            return False
        # The observer does not follow links. The parent reports that the folder came or was swapped.
        parent = os.path.realpath(folder.parent)
        self._real, self._entry = os.path.realpath(folder), os.path.join(parent, folder.name)
        own = _Watch(self._real, self._spec.recursive or self._is_macos, identity_of(self._real))
        watches = [own]
        # On macOS a watch on the parent costs an event for each write below it, which may be all of
        # $HOME. So the parent is watched there only if the folder is missing or is a link.
        if not self._is_macos or own.identity is None or self._real != self._entry:
            watches.append(_Watch(parent, self._is_macos, identity_of(parent)))
        if watches == self._watches and self._live_threads() == self._threads:
            return False
        if self._observer:
            with suppress(OSError):
                self._observer.stop()
        self._observer, self._watches = Observer(), watches
        self._observer.start()
        for watch in watches:
            # A watch fails past the system's limit, or without permission. The periodic scan remains.
            # The last two errors are how watchdog says that FSEvents refused.
            with suppress(OSError, RuntimeError, SystemError):
                if watch.identity:
                    self._observer.schedule(
                        self, watch.folder, recursive=watch.recursive, event_filter=_EVENTS
                    )
        self._threads = 1 + len(self._observer.emitters)
        return True

    def names_in(self, event: events.FileSystemEvent) -> list[str]:
        """Return the event's paths that the spec covers, from its folder. The folder itself is ""."""
        names = []
        folder = self._comparable(self._real)
        depth = folder.count("/") + 1
        for path in map(os.fsdecode, filter(None, (event.src_path, event.dest_path))):
            comparable = self._comparable(path)
            if comparable in (folder, self._comparable(self._entry)):
                names.append("")
            elif comparable.startswith(f"{folder}/"):
                name = path.split("/", depth)[depth]
                if self._spec.recursive or "/" not in name:
                    names.append(name)
        return names

    def _comparable(self, path: str) -> str:
        return unicodedata.normalize("NFD", path).casefold() if self._is_macos else path

    def _live_threads(self) -> int:
        threads = [self._observer, *self._observer.emitters] if self._observer else []
        return sum(thread.is_alive() for thread in threads)

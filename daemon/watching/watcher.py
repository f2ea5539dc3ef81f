"""The watcher process. It scans on events and on a timer, and sends the listings that changed."""

import math
import os
import queue
import time
from contextlib import suppress

from watchdog import events
from watchdog.observers import Observer
from watchdog.observers.api import BaseObserver

from shardfeed.daemon.processes.link import Link
from shardfeed.daemon.watching.scan import Area, Listing, WatchOrder, look_again, scan
from shardfeed.daemon.watching.settling import Settling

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
_BEAT_SECONDS = 0.5


class _Watched(events.FileSystemEventHandler):
    """One area. Only `dispatch` runs in the observer's thread, and it only enqueues."""

    def __init__(self, area: Area, order: WatchOrder, inbox: "_Inbox") -> None:
        self.area = area
        self._rescan_seconds = order.rescan_seconds
        self._settling = Settling(order.settle_seconds)
        self._inbox = inbox
        self._named: set[str] = set()
        self._closed: set[str] = set()
        self._last: Listing | None = None
        self._rested_at = self._scan_at = 0.0
        self._real = self._entry = ""
        self.due = 0.0

    def scan_now(self) -> None:
        self.due = self._scan_at = 0.0

    def dispatch(self, event: events.FileSystemEvent) -> None:
        self._inbox.put((self, event))

    def note(self, event: events.FileSystemEvent) -> None:
        paths = (self._name_of(path) for path in (event.src_path, event.dest_path) if path)
        names = [name for name in paths if name is not None and self._matters(name, event)]
        lost = isinstance(event, events.EventsLostEvent)
        if not (names or lost):
            return
        self.due = min(self.due, self._rested_at)
        if lost or event.is_directory or not all(map(self.area.wanted, names)):
            self._scan_at = 0.0
        self._named.update(names)
        if isinstance(event, events.FileClosedEvent):
            self._closed.update(names)

    def look(self, heart: "_Heart") -> Listing | None:
        """Examine the files that events named, or all. Return the listing if it tells anything new."""
        started, found = time.monotonic(), None
        if self._last and started < self._scan_at:
            found = look_again(self.area, self._last, self._named | self._settling.names)
        if found is None:
            found = scan(self.area, heart.beat)
            self._scan_at = time.monotonic() + self._rescan_seconds
        now = time.monotonic()
        listing = self._settling.judge(found, self._closed, now)
        self._named, self._closed = set(), set()
        # Resting after each look keeps a storm of events from taking a whole core.
        self._rested_at = now + (now - started)
        self.due = max(self._rested_at, min(self._scan_at, self._settling.next_look))
        if listing == self._last and not listing.rewritten:
            return None
        self._last = listing
        return listing

    def _name_of(self, path: str | bytes) -> str | None:
        """The path from the area's folder: "" for the folder itself, None for one outside it."""
        name = os.fsdecode(path)
        if name in (self._real, self._entry):
            return ""
        return name[len(self._real) + 1 :] if name.startswith(f"{self._real}/") else None

    def places(self) -> list[tuple[str, bool]]:
        """The folders to watch, and whether recursively. The observer does not follow links."""
        if (folder := self.area.folder) is None:
            return []
        parent = os.path.realpath(folder.parent)
        self._real, self._entry = os.path.realpath(folder), os.path.join(parent, folder.name)
        # The parent reports that the folder itself was created or swapped.
        return [(self._real, self.area.recursive), (parent, False)]

    def _matters(self, name: str, event: events.FileSystemEvent) -> bool:
        if isinstance(event, events.FileModifiedEvent) and name in self._settling:
            return False  # it will be looked at when its time is up
        if not name or name.startswith(".."):  # Kubernetes swaps a `..data` link
            return True
        if event.is_directory:
            return self.area.recursive and "/." not in f"/{name}"
        return self.area.wanted(name)


_Inbox = queue.SimpleQueue[tuple[_Watched, events.FileSystemEvent]]


class _Heart:
    def __init__(self, link: Link) -> None:
        self._link = link
        self._due = 0.0

    def beat(self) -> None:
        if (now := time.monotonic()) >= self._due:
            self._link.send_now(None)
            self._due = now + _BEAT_SECONDS


class _Watches:
    """Keeps the observer's watches on the folders that are at the areas' paths now."""

    def __init__(self, watched: list[_Watched]) -> None:
        self._watched = watched
        self._observer: BaseObserver | None = None
        self._armed_for: object = None
        self._threads = 0

    def arm(self) -> bool:
        """Start over if a folder was replaced or a thread died. True if events may have been missed."""
        wanted = [
            (one, *place, _inode(place[0])) for one in self._watched for place in one.places()
        ]
        observer = self._observer
        threads = [observer, *observer.emitters] if observer else []
        if wanted == self._armed_for and sum(one.is_alive() for one in threads) == self._threads:
            return False
        if observer:
            with suppress(OSError):
                observer.stop()
        self._observer, self._armed_for = Observer(), wanted
        self._observer.start()
        for handler, folder, recursive, inode in wanted:
            # Past the system's limit on watches, or without permission, the rescans remain.
            with suppress(OSError):
                if inode:
                    self._observer.schedule(
                        handler, folder, recursive=recursive, event_filter=_EVENTS
                    )
        self._threads = 1 + len(self._observer.emitters)
        return True


def _inode(folder: str) -> int | None:
    try:
        status = os.stat(folder)
    except OSError:
        return None
    return status.st_dev << 64 | status.st_ino


def run(link: Link) -> None:
    order: WatchOrder = link.wait()[0]
    inbox: _Inbox = queue.SimpleQueue()
    watched = [_Watched(area, order, inbox) for area in order.areas]
    heart, watches = _Heart(link), _Watches(watched)
    while True:
        heart.beat()
        now = time.monotonic()
        if any(one.due <= now for one in watched) and watches.arm():
            for one in watched:
                one.scan_now()
        for one in watched:
            if one.due <= now and (listing := one.look(heart)):
                link.send_now((one.area.job, listing))
        wait = min((one.due for one in watched), default=math.inf) - time.monotonic()
        with suppress(queue.Empty):
            one, event = inbox.get(timeout=min(max(wait, 0), _BEAT_SECONDS))
            one.note(event)
            for _ in range(inbox.qsize()):
                one, event = inbox.get()
                one.note(event)

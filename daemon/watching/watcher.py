"""The watcher process. It scans on events and on a timer, and sends the listings that changed."""

import math
import os
import queue
import time
from contextlib import suppress
from pathlib import Path

from watchdog import events
from watchdog.observers import Observer
from watchdog.observers.api import BaseObserver, ObservedWatch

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
        self.due = 0.0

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
        name, folder = os.fsdecode(path), str(self.area.folder)
        if name == folder:
            return ""
        return name[len(folder) + 1 :] if name.startswith(f"{folder}/") else None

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
        self._wanted: dict[tuple[Path, bool], list[_Watched]] = {}
        for one in watched:
            if folder := one.area.folder:
                self._wanted.setdefault((folder, one.area.recursive), []).append(one)
                # The parent reports that the folder itself was created or swapped.
                self._wanted.setdefault((folder.parent, False), []).append(one)
        self._observer: BaseObserver | None = None
        self._armed: dict[tuple[Path, bool], tuple[int | None, ObservedWatch | None]] = {}

    def arm(self) -> None:
        if self._observer is None or not self._observer.is_alive():
            self._observer, self._armed = Observer(), {}
            self._observer.start()
        running = {emitter.watch for emitter in self._observer.emitters if emitter.is_alive()}
        for place, handlers in self._wanted.items():
            inode, (armed_on, watch) = _inode(place[0]), self._armed.get(place, (None, None))
            if inode == armed_on and (watch in running or watch is None):
                continue
            if watch is not None:
                with suppress(KeyError, OSError):
                    self._observer.unschedule(watch)
            watch = None
            # Past the system's limit on watches, or without permission, the rescans remain.
            with suppress(OSError):
                for handler in handlers if inode else ():
                    watch = self._observer.schedule(
                        handler, str(place[0]), recursive=place[1], event_filter=_EVENTS
                    )
            self._armed[place] = inode, watch


def _inode(folder: Path) -> int | None:
    try:
        status = folder.stat()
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
        for one in watched:
            if one.due <= time.monotonic():
                watches.arm()
                if listing := one.look(heart):
                    link.send_now((one.area.job, listing))
        wait = min((one.due for one in watched), default=math.inf) - time.monotonic()
        with suppress(queue.Empty):
            one, event = inbox.get(timeout=min(max(wait, 0), _BEAT_SECONDS))
            one.note(event)
            for _ in range(inbox.qsize()):
                one, event = inbox.get()
                one.note(event)

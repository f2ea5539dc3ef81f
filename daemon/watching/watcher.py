"""The watcher process. It scans on events and on a timer, and tells the supervisor what it found.

A job's inputs have a thread of their own, and so do its outputs. So a volume that hangs stops only the
work that uses it.
The main thread touches no file. It notices a thread that is stuck, and names the path.
"""

import queue
import threading
import time
from collections import deque
from contextlib import suppress
from dataclasses import replace

from watchdog import events

from shardfeed.daemon.watching.events import FolderEvents
from shardfeed.daemon.watching.listing import Listing, ListingUpdate, Rescan, WatcherConfig
from shardfeed.daemon.watching.scan import scan, scan_again
from shardfeed.daemon.watching.settle_timer import SettleTimer
from shardfeed.daemon.workers.heartbeat import Progress
from shardfeed.daemon.workers.link import Link

_CHECK_SECONDS = 0.5


class _JobWatcher(threading.Thread):
    """The thread that keeps the listing of one `WatchSpec` current."""

    def __init__(self, job: str, config: WatcherConfig, link: Link) -> None:
        super().__init__(daemon=True)
        self._job, self._spec, self._config, self._link = job, config.specs[job], config, link
        self.inbox: queue.SimpleQueue[events.FileSystemEvent | Rescan] = queue.SimpleQueue()
        self._events = FolderEvents(self._spec, self.inbox.put)
        self._settle_timer = SettleTimer(config.settle_seconds)
        self._named: set[str] = set()
        """The files that events have named since the last scan."""
        self._closed: set[str] = set()
        """Those among `_named` that a writer has closed."""
        self._found: Listing | None = None
        self._due = self._scan_due = self._rested_at = 0.0
        self._visiting: deque[str] = deque(maxlen=1)
        """The path that is being examined. A scan sets it for every file, so that must be cheap."""
        self._visit = self._visiting.append
        self._last_checked: tuple[str | None, float] = None, 0.0
        """The path that the main thread last found in `_visiting`, and when it first found it."""
        self._sent: Listing | None = None
        self._sending = threading.Lock()

    def run(self) -> None:
        while True:
            if self._due <= time.monotonic():
                self._examine()
            with suppress(queue.Empty):
                self._take_event(self.inbox.get(timeout=max(0, self._due - time.monotonic())))
                for _ in range(self.inbox.qsize()):
                    self._take_event(self.inbox.get())

    def report_if_hung(self) -> None:
        """Tell the supervisor if this thread is stuck on one path. The main thread calls this."""
        with self._sending:
            path, now = next(iter(self._visiting.copy()), None), time.monotonic()
            checked, since = self._last_checked
            sent = self._sent or Listing()
            if path != checked:
                self._last_checked = path, now
            elif path and not sent.hung and now - since > self._config.hung_seconds:
                self._send(replace(sent, hung=path, rewritten=frozenset()))

    def _take_event(self, event: events.FileSystemEvent | Rescan) -> None:
        if isinstance(event, Rescan | events.EventsLostEvent):
            self._scan_due = 0.0
        elif names := [name for name in self._events.names_in(event) if self._matters(name, event)]:
            if event.is_directory or not all(map(self._spec.wants, names)):
                self._scan_due = 0.0
            self._named.update(names)
            if isinstance(event, events.FileClosedEvent):
                self._closed.update(names)
        else:
            return
        self._due = min(self._due, self._rested_at)

    def _matters(self, name: str, event: events.FileSystemEvent) -> bool:
        if isinstance(event, events.FileModifiedEvent) and name in self._settle_timer:
            return False  # the file is examined again when it is due to settle
        if not name or name.startswith(".."):  # Kubernetes updates a volume by swapping `..data`
            return True
        if event.is_directory:
            return self._spec.recursive and "/." not in f"/{name}"
        return self._spec.wants(name)

    def _examine(self) -> None:
        """Examine the files that events have named, or all if a whole scan is due. Send the result."""
        self._visit(str(self._spec.folder))
        missed_events = self._events.arm()
        started, found = time.monotonic(), None
        if self._found and started < self._scan_due and not missed_events:
            names = self._named | self._settle_timer.names
            found = scan_again(self._spec, self._found, names, self._visit)
        if found is None:
            found = scan(self._spec, self._visit)
            self._scan_due = time.monotonic() + self._config.rescan_seconds
        now = time.monotonic()
        self._found = self._settle_timer.mark(found, self._closed, now)
        self._named, self._closed = set(), set()
        # Rest for as long as the scan took, so that a storm of events cannot take a whole core.
        self._rested_at = now + (now - started)
        self._due = max(self._rested_at, min(self._scan_due, self._settle_timer.next_settled))
        with self._sending:
            self._visiting.clear()
            self._last_checked = None, now
            self._send(self._found)

    def _send(self, listing: Listing) -> None:
        self._link.send_now(ListingUpdate.between(self._job, self._sent, listing))
        self._sent = listing


def run(link: Link, progress: Progress) -> None:
    config: WatcherConfig
    config, *rescans = link.wait()
    watchers = {job: _JobWatcher(job, config, link) for job in config.specs}
    for watcher in watchers.values():
        watcher.start()
    while all(watcher.is_alive() for watcher in watchers.values()):
        for rescan in rescans:
            for job in rescan.jobs:
                watchers[job].inbox.put(rescan)
        for watcher in watchers.values():
            watcher.report_if_hung()
        progress.tick()
        rescans = link.wait(_CHECK_SECONDS)

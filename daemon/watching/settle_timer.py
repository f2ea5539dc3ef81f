"""Deciding when a changed file has been still for long enough. No I/O.

Invariants:
- A file is unsettled until `seconds` have passed since it was last seen to come, change, go, or be
  closed by a writer. In the first listing its ctime stands in for that moment.
- A file that was closed with no new stamp is named as rewritten exactly once, when it has settled.
"""

import math
import time
from dataclasses import replace

from shardfeed.daemon.clock import Clock
from shardfeed.daemon.watching.listing import Listing
from shardfeed.protocol.files import Stamp


class SettleTimer:
    def __init__(self, seconds: float, wall_clock: Clock = time.time) -> None:
        self._seconds, self._wall_clock = seconds, wall_clock
        self._files: dict[str, Stamp] | None = None
        self._until: dict[str, float] = {}
        """For each unsettled file, the time at which it will have settled."""
        self._closed: set[str] = set()
        """The unsettled files that a writer has closed with no new stamp."""

    def __contains__(self, name: str) -> bool:
        return name in self._until

    @property
    def names(self) -> set[str]:
        """The names of the unsettled files."""
        return set(self._until)

    @property
    def next_settled(self) -> float:
        """The time at which the next file will have settled."""
        return min(self._until.values(), default=math.inf)

    def mark(self, listing: Listing, closed: set[str], now: float) -> Listing:
        """Return `listing` with its unsettled files marked. `closed` names those that writers closed."""
        files, before = listing.files, self._files
        closed = closed & files.keys()
        if before is None:
            # Nothing was seen yet, so go by the clock: most files have been still for days.
            wall = self._wall_clock()
            ages = {name: max(0.0, wall - stamp.ctime_ns / 1e9) for name, stamp in files.items()}
            self._until = {name: now + self._seconds - age for name, age in ages.items()}
            self._closed |= closed
        elif files == before and not closed:
            files = before  # the same object, which makes later comparisons free
        else:
            changed = {name for name, stamp in files.items() if before.get(name) != stamp}
            # A file with a new stamp is read again anyway, so it need not be named as rewritten.
            self._closed = (self._closed | closed) - changed
            gone = before.keys() - files.keys()
            for name in changed | gone | closed:
                self._until[name] = now + self._seconds
        self._files = files
        self._until = {name: until for name, until in self._until.items() if until > now}
        rewritten = self._closed - self._until.keys()
        self._closed -= rewritten
        return replace(
            listing, files=files, unsettled=frozenset(self._until), rewritten=frozenset(rewritten)
        )

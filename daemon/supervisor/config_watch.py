"""Following shardfeed.toml, for a daemon that a client started.

Whoever edits the file may not know that such a daemon runs, and so sends it no SIGHUP. The watcher
lists the file as it lists a job's inputs, so a file that is half written is left to settle.
"""

from collections.abc import Callable
from pathlib import Path

from shardfeed.daemon.config.schema import CONFIG_NAME
from shardfeed.daemon.problems import Problem
from shardfeed.daemon.watching.listing import Listing, ListingUpdate, WatchSpec
from shardfeed.protocol.files import Stamp


class ConfigWatch:
    name = "configuration"
    """Its name among the jobs that the watcher knows."""

    def __init__(self, root: Path, loaded: Stamp | None, reload: Callable[[], None]) -> None:
        self.spec = WatchSpec(root, CONFIG_NAME)
        self.listing: Listing | None = None
        self.is_reloading = False
        self.problem: Problem | None = None
        """Why the last reload was refused, if it was."""
        self._loaded, self._reload = loaded, reload

    def observe(self, update: ListingUpdate) -> None:
        self.listing = listing = update.applied_to(self.listing)
        stamp = listing.files.get(CONFIG_NAME)
        if not (listing.hung or listing.unsettled or stamp == self._loaded):
            self._loaded = stamp
            self.reload()

    def reload(self) -> None:
        self.is_reloading = True
        self._reload()

"""Reading the configuration and the keys, at the start and at each reload.

SIGHUP causes a reload. In a daemon that a client started, so does a change to shardfeed.toml.
"""

import functools
import logging
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from shardfeed.daemon.build.health import OwnProblems
from shardfeed.daemon.build.outputs import check_outputs
from shardfeed.daemon.config.load import load_config
from shardfeed.daemon.config.schema import CONFIG_NAME, Config
from shardfeed.daemon.feeder.control import Keys
from shardfeed.daemon.jobs.registry import JOBS
from shardfeed.daemon.problems import ConfigError, Problem, ProblemError, problem_of
from shardfeed.daemon.supervisor.systemd import Notifier
from shardfeed.daemon.supervisor.wakeups import BackgroundCall, Signals
from shardfeed.daemon.watching.listing import Listing, ListingUpdate, WatchSpec
from shardfeed.protocol.endpoint import read_key_pair, read_public_key
from shardfeed.protocol.errors import UsageError
from shardfeed.protocol.files import Stamp, stamp_at

log = logging.getLogger(__name__)


class ConfigAndKeys(NamedTuple):
    config: Config
    keys: Keys | None
    stamp: Stamp | None
    """The stamp that shardfeed.toml had just before it was read."""


def read_config(root: Path) -> Config:
    """Load the configuration, and check the paths that it gives to the jobs' outputs."""
    config = load_config(root)
    check_outputs(config, JOBS)
    return config


def read_config_and_keys(root: Path) -> ConfigAndKeys:
    stamp = stamp_at(root.expanduser() / CONFIG_NAME)
    config = read_config(root)
    return ConfigAndKeys(config, _read_keys(config), stamp)


def _read_keys(config: Config) -> Keys | None:
    """Return the CURVE keys, or None if none are configured."""
    server = config.server
    if server.secret_key is None or server.allowed_keys is None:
        return None
    folder = config.resolve(server.allowed_keys)
    if not folder.is_dir():
        remedy = "Create it, and copy each client's .key file into it"
        raise ConfigError(config.file, f"{folder} is not a folder", remedy, "server.allowed_keys")
    try:
        allowed = frozenset(read_public_key(file) for file in folder.glob("[!.]*.key"))
        return Keys(*read_key_pair(config.resolve(server.secret_key)), allowed)
    except UsageError as failure:
        cause, _, remedy = str(failure).rstrip(".").rpartition(". ")
        raise ConfigError(config.file, cause, remedy, "server") from None


class ConfigWatch:
    """Follows shardfeed.toml, for a daemon that a client started.

    Whoever edits the file may not know that such a daemon runs, and so sends it no SIGHUP. The watcher
    lists the file as it lists a job's inputs, so a file that is half written is left to settle.
    """

    name = "configuration"
    """The name under which the watcher reports the file, as it reports each job's inputs."""

    def __init__(self, root: Path, loaded: Stamp | None, reload: Callable[[], None]) -> None:
        self.spec = WatchSpec(root, CONFIG_NAME)
        self.listing: Listing | None = None
        self.is_reloading = False
        self.problem: Problem | None = None
        """Why the last reload was refused, if it was."""
        self._loaded, self._reload = loaded, reload

    def observe(self, update: ListingUpdate) -> None:
        """Take a listing from the watcher, and ask for a reload if the file has changed and settled."""
        self.listing = listing = update.applied_to(self.listing)
        stamp = listing.files.get(CONFIG_NAME)
        if not (listing.hung or listing.unsettled or stamp == self._loaded):
            self._loaded = stamp
            self.reload()

    def reload(self) -> None:
        self.is_reloading = True
        self._reload()


class Reloader:
    """Reads the configuration in the background, since the root's volume may hang.

    `apply` puts a new configuration into effect. If it raises, the old one stays.
    """

    def __init__(
        self,
        configured: ConfigAndKeys,
        apply: Callable[[ConfigAndKeys], None],
        signals: Signals,
        notifier: Notifier,
        problems: OwnProblems,
        *,
        follows_file: bool,
    ) -> None:
        self._config, self._apply = configured.config, apply
        self._signals, self._notifier, self._problems = signals, notifier, problems
        self.watch: ConfigWatch | None = None
        if follows_file:
            self.watch = ConfigWatch(self._config.root, configured.stamp, signals.ask_to_reload)
        self._reading: BackgroundCall[ConfigAndKeys] | None = None

    def advance(self, *, is_ready: bool) -> None:
        """Finish a reload whose file has been read, and begin one if it has been asked for."""
        if self._reading and self._reading.future.done():
            self._finish(self._reading)
            self._reading = None
            if is_ready:
                self._notifier.send("READY=1")
            if self.watch and not self._signals.reload:
                self.watch.is_reloading = False
                self.watch.problem = self._problems.by_subject.get("config")
        if self._signals.reload and not self._reading:
            self._signals.reload = False
            self._notifier.send("RELOADING=1", f"MONOTONIC_USEC={time.monotonic_ns() // 1000}")
            read = functools.partial(read_config_and_keys, self._config.root)
            self._reading = BackgroundCall(read, self._signals.wake)

    def _finish(self, reading: BackgroundCall[ConfigAndKeys]) -> None:
        file = self._config.file
        try:
            configured = reading.future.result()
            if configured.config.state_dir != self._config.state_dir:
                raise ProblemError(
                    file, "it cannot change in a reload", "Restart the daemon", "server.state_dir"
                )
            self._apply(configured)
        except (ProblemError, OSError) as failure:
            found = problem_of(failure, file)
            remedy = f"{found.remedy}. The old configuration stays"
            self._problems.report("config", found._replace(remedy=remedy))
        else:
            self._problems.report("config", None)
            log.info("Reloaded %s.", file)

"""The supervisor's loop: take signals, keep the workers running, run the jobs, answer the feeders."""

import logging
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import TYPE_CHECKING, Any

from shardfeed.daemon.build.health import Health, OwnProblems
from shardfeed.daemon.build.scheduler import Scheduler, ShowProgress
from shardfeed.daemon.config.schema import Config
from shardfeed.daemon.feeder.control import (
    Activity,
    Call,
    CurrentEvents,
    DamageFound,
    NewData,
)
from shardfeed.daemon.jobs.registry import JOBS
from shardfeed.daemon.problems import ProblemError, error, problem_of
from shardfeed.daemon.store.folder import StateFolder
from shardfeed.daemon.supervisor.calls import Calls
from shardfeed.daemon.supervisor.configuration import (
    ConfigAndKeys,
    ConfigWatch,
    Reloader,
    read_config_and_keys,
)
from shardfeed.daemon.supervisor.lifetime import Lifetime
from shardfeed.daemon.supervisor.root_check import RootCheck, RootChecker
from shardfeed.daemon.supervisor.runs import RunLog, runs_of
from shardfeed.daemon.supervisor.service import Service
from shardfeed.daemon.supervisor.status import Traffic, events_of, status_line, status_of
from shardfeed.daemon.supervisor.systemd import Notifier
from shardfeed.daemon.supervisor.wakeups import Signals
from shardfeed.daemon.supervisor.workers import Workers
from shardfeed.daemon.watching.listing import ListingUpdate
from shardfeed.daemon.workers.pool import Pool
from shardfeed.daemon.workers.process import collect_seldom
from shardfeed.daemon.workers.slot import WorkerSlot

if TYPE_CHECKING:
    from shardfeed.daemon.supervisor.metrics import Metrics

log = logging.getLogger(__name__)


def serve(root: Path, show: ShowProgress, lifetime: Lifetime) -> None:
    """Run until SIGTERM, or the end of `lifetime`.

    If the state folder is taken away, start over on whatever is there now. A daemon with `--idle-exit`
    ends instead, since whoever deleted its root may not know that it runs.
    """
    signals, notifier = Signals(), Notifier()
    configured = read_config_and_keys(root)
    collect_seldom()
    folder: StateFolder | None = StateFolder(configured.config.state_dir, lifetime.command)
    lifetime.on_locked(configured.config.state_dir)
    while folder:
        with closing(folder), ExitStack() as cleanup:
            supervisor = Supervisor(configured, folder, show, signals, notifier, lifetime, cleanup)
            supervisor.run()
            configured = supervisor.configured
        folder = _open_again(configured.config, signals, notifier)
    log.info("Stopped.")


def _open_again(config: Config, signals: Signals, notifier: Notifier) -> StateFolder | None:
    """Open the state folder as soon as its volume allows. Return None if the daemon is stopped first."""
    logged = None
    while not signals.stop:
        try:
            return StateFolder(config.state_dir, "serve")
        except OSError as failure:
            if (problem := problem_of(failure, config.state_dir)) != logged:
                log.error("%s The daemon tries again each second.", logged := problem)
        notifier.feed_watchdog()
        time.sleep(1)
    return None


class Supervisor:
    """The daemon's life on one state folder. What must be closed at its end is added to `cleanup`."""

    def __init__(
        self,
        configured: ConfigAndKeys,
        folder: StateFolder,
        show: ShowProgress,
        signals: Signals,
        notifier: Notifier,
        lifetime: Lifetime,
        cleanup: ExitStack,
    ) -> None:
        self.configured, config = configured, configured.config
        self._folder, self._signals, self._notifier = folder, signals, notifier
        self._lifetime = lifetime
        self._pool = cleanup.enter_context(closing(Pool(config.server.hang_seconds)))
        self._scheduler = Scheduler(JOBS, config, folder, self._pool, show, serving=True)
        cleanup.callback(self._scheduler.close)
        self._workers = Workers(self._pool, self._from_watcher, self._from_feeder)
        cleanup.callback(self._workers.close)
        self._metrics: Metrics | None = None
        cleanup.callback(self._close_metrics)
        context = self._scheduler.context
        self._problems = OwnProblems(context)
        self._reloader = Reloader(
            configured,
            self._reload,
            signals,
            notifier,
            self._problems,
            follows_file=lifetime.gives_way,
        )
        self._root_checker = RootChecker(folder, self._problems, signals.wake)
        self._service = Service(context, self._workers.rescan, self._status, self._reloader.watch)
        self._calls = Calls(self._service, context, self._workers.rescan)
        self._traffic, self._run_log = Traffic(), RunLog()
        context.streamed = self._objects_in_use
        self._health = Health()
        """The versions and problems that the feeders were last told of."""
        self._newest: Sequence[object] = ()
        """The health and the newest objects, as of the last `NewData` that the feeders were sent."""
        self._is_ready = self._must_start_over = False
        self._apply(configured)
        self._workers.listeners.local.write_pointer(config.root)

    @property
    def _config(self) -> Config:
        return self.configured.config

    def run(self) -> None:
        """Loop until the daemon must stop, or must start over because its state folder has gone."""
        second_due = 0.0
        while not self._signals.stop:
            self._reloader.advance(is_ready=self._is_ready)
            if check := self._root_checker.finished():
                self._act_on_root_check(check)
            if self._must_start_over:
                return
            self._advance_jobs()
            shards_dir = self._scheduler.context.shards_dir
            self._workers.configure_feeders(self._config, self.configured.keys, shards_dir)
            self._calls.answer_held()
            self._notifier.feed_watchdog()
            if time.monotonic() >= second_due:
                second_due = time.monotonic() + 1
                self._every_second()
            timeout = min(second_due, self._scheduler.due) - time.monotonic()
            timeout = min(timeout, self._notifier.watchdog_seconds or timeout)
            self._pool.poll(timeout, wake_on=self._signals.descriptor)
            self._signals.drain()
        self._notifier.send("STOPPING=1")

    def _apply(self, configured: ConfigAndKeys) -> None:
        """Take on a configuration. Whatever can fail comes first, so that a bad one changes nothing."""
        config = configured.config
        with ExitStack() as undo:
            metrics = self._metrics
            if config.server.metrics != (metrics and metrics.address):
                metrics = _start_metrics(config) if config.server.metrics else None
                if metrics:
                    undo.callback(metrics.close)
            self._workers.listen(config, configured.keys, self._scheduler.context.shards_dir)
            undo.pop_all()
        if metrics is not self._metrics:
            self._close_metrics()
            self._metrics = metrics
        self._pool.hang_seconds = config.server.hang_seconds
        if configured is not self.configured:  # else this is the start, and no reload
            self._scheduler.reconfigure(config)
        self.configured = configured
        specs, watch = self._scheduler.specs, self._reloader.watch
        self._workers.watch(config, specs | {watch.name: watch.spec} if watch else specs)

    def _reload(self, configured: ConfigAndKeys) -> None:
        self._apply(configured)
        self._check_root()  # the socket may have moved

    def _check_root(self) -> None:
        self._root_checker.start(self._config, self._workers.listeners.local)

    def _act_on_root_check(self, check: RootCheck) -> None:
        if self._lifetime.gives_way and (check.root_is_gone or check.state_is_gone):
            self._signals.stop = True
            return
        self._problems.report("root", check.problem)
        if check.state_is_gone and not self._folder.is_in_place():
            log.warning("The state folder %s is gone. Starting over.", self._folder.path)
            self._must_start_over = True
        try:
            if check.socket_is_gone and self._folder.is_in_place():
                shards_dir = self._scheduler.context.shards_dir
                self._workers.listen(self._config, self.configured.keys, shards_dir)
                self._check_root()
        except (ProblemError, OSError) as failure:
            self._problems.report("socket", problem_of(failure, self._config.socket))
        else:
            self._problems.report("socket", None)

    def _every_second(self) -> None:
        self._check_root()
        self._check_workers()
        self._log_runs()
        self._scheduler.context.inventory.touch(self._objects_in_use())
        self._notifier.status(status_line(self._health, self._traffic))
        if self._metrics:
            self._metrics.update(self._scheduler, self._health, self._traffic)
        if self._lifetime.gives_way and self._lifetime.should_end(
            is_in_use=self._is_in_use(), is_wanted=self._folder.lock.is_wanted()
        ):
            self._signals.stop = True

    def _log_runs(self) -> None:
        self._run_log.update(runs_of(self._traffic.trainers()), time.monotonic())

    def _objects_in_use(self) -> list[str]:
        """Return the keys of the objects that open streams need."""
        runs = {one.run for one in self._traffic.trainers() if one.run and one.kind == "tokens"}
        pinned = self._service.pinned_objects(runs, self._traffic.pins_in_use())
        return [*self._traffic.streamed(), *pinned]

    def _is_in_use(self) -> bool:
        # A job that has yet to see its files may have a build to do.
        is_building = any(
            job.in_status and (job.is_running or not (job.caught_up or job.is_hung))
            for job in self._scheduler.context.jobs
        )
        return is_building or self._traffic.has_clients or not self._is_ready

    def _check_workers(self) -> None:
        self._traffic.keep_only(slot.process for slot in self._workers.feeders)
        root, trouble, remedy = self._config.root, self._workers.trouble, "See the daemon's log"
        if trouble and not self._is_ready:
            raise ProblemError(root, trouble, remedy)  # a daemon that has never served gives up
        self._problems.report("workers", error(root, trouble, remedy) if trouble else None)

    def _advance_jobs(self) -> None:
        """Run what is due, and tell the feeders if that changed what is in service or what is wrong."""
        self._scheduler.advance()
        health = self._problems.added_to(self._scheduler.health)
        if health is not self._health and health != self._health:
            self._workers.announce(CurrentEvents(events_of(health)))
        self._health = health
        # The corpus is not an output, so `health` does not show when it changes.
        products = (one for job in self._scheduler.context.jobs for one in job.products().values())
        newest = [health, *(product.current(None) for product in products)]
        if newest != self._newest:
            self._newest = newest
            self._workers.tell_feeders(NewData())

    def _status(self) -> dict[str, Any]:
        self._advance_jobs()
        return status_of(self._scheduler, self._health, self._traffic, self._pool)

    def _from_watcher(self, _: WorkerSlot, update: ListingUpdate) -> None:
        if update.watch != ConfigWatch.name:
            self._scheduler.observe(update)
        elif self._reloader.watch:
            self._reloader.watch.observe(update)

    def _from_feeder(self, slot: WorkerSlot, message: Call | Activity | DamageFound) -> None:
        assert slot.process is not None
        match message:
            case Activity():
                self._traffic.add(slot.process, message)
                self._log_runs()
                self._become_ready()
            case DamageFound():
                self._scheduler.context.inventory.damage_reported = True
            case Call():
                if message.method != "status":
                    self._lifetime.used()
                # The answer goes to this very process. Its successor would mistake the ticket.
                self._calls.take(message, slot.process.link.send)

    def _become_ready(self) -> None:
        if not self._is_ready:
            self._is_ready = True
            self._notifier.send("READY=1")
            addresses = " and ".join([str(self._config.socket), *self._config.server.bind])
            log.info("Serving %s at %s.", self._config.root, addresses)
            self._lifetime.on_ready()

    def _close_metrics(self) -> None:
        if self._metrics:
            self._metrics.close()


def _start_metrics(config: Config) -> "Metrics":
    # prometheus_client would slow every start, and most daemons have no metrics.
    from shardfeed.daemon.supervisor.metrics import Metrics

    return Metrics(config)

"""The supervisor's loop: take signals, keep the workers running, run the jobs, answer the feeders.

It touches only the state folder. Whatever touches the root runs in the background, so that with
the root on a hung volume the daemon still answers, and says so.
"""

import functools
import logging
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import TYPE_CHECKING

from shardfeed.daemon.build.health import Health, JobProblem
from shardfeed.daemon.build.scheduler import Scheduler, ShowProgress
from shardfeed.daemon.config.schema import Config
from shardfeed.daemon.feeder.control import (
    Activity,
    Answer,
    Ask,
    DamageFound,
    Events,
    GetStatus,
    NewData,
)
from shardfeed.daemon.jobs.registry import JOBS
from shardfeed.daemon.problems import Problem, ProblemError, error, hung_volume, problem_of
from shardfeed.daemon.store.folder import StateFolder
from shardfeed.daemon.store.pins import Pins
from shardfeed.daemon.supervisor.background import BackgroundCall
from shardfeed.daemon.supervisor.config_watch import ConfigWatch
from shardfeed.daemon.supervisor.configuration import ConfigAndKeys, read_config_and_keys
from shardfeed.daemon.supervisor.lifetime import Lifetime
from shardfeed.daemon.supervisor.pinning import pinned_objects
from shardfeed.daemon.supervisor.questions import Questions
from shardfeed.daemon.supervisor.root_check import RootCheck, check_root
from shardfeed.daemon.supervisor.signals import Signals
from shardfeed.daemon.supervisor.status import Traffic, events_of, status_line, status_of
from shardfeed.daemon.supervisor.systemd import Notifier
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

    If the state folder is taken away, start over on whatever is there now; but a daemon that gives
    way ends, since its root may have been deleted with no thought of it.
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
    """The state folder, as soon as its volume allows. None if the daemon is stopped first."""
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
        self._config_watch = (
            ConfigWatch(config.root, configured.stamp, signals.ask_to_reload)
            if lifetime.gives_way
            else None
        )
        self._pins = Pins(config.state_dir)
        self._questions = Questions(
            self._scheduler.context, self._pins, self._workers.rescan, self._config_watch
        )
        self._traffic = Traffic()
        self._scheduler.context.streamed = self._in_use
        self._own_problems: dict[str, Problem] = {}
        self._health = Health()
        """As the feeders were last told."""
        self._newest: Sequence[object] = ()
        self._reloading: BackgroundCall[ConfigAndKeys] | None = None
        self._checking: BackgroundCall[RootCheck] | None = None
        self._is_ready = self._must_start_over = False
        self._apply(configured)
        self._workers.listeners.local.write_pointer(config.root)

    @property
    def _config(self) -> Config:
        return self.configured.config

    def run(self) -> None:
        second_due = 0.0
        while not self._signals.stop:
            self._advance_reload()
            self._finish_root_check()
            if self._must_start_over:
                return
            self._advance_jobs()
            shards_dir = self._scheduler.context.shards_dir
            self._workers.configure_feeders(self._config, self.configured.keys, shards_dir)
            self._questions.answer_held()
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
        specs, watch = self._scheduler.specs, self._config_watch
        self._workers.watch(config, specs | {watch.name: watch.spec} if watch else specs)

    def _advance_reload(self) -> None:
        if self._reloading and self._reloading.future.done():
            self._finish_reload(self._reloading)
            self._reloading = None
            if self._config_watch and not self._signals.reload:
                self._config_watch.is_reloading = False
                self._config_watch.problem = self._own_problems.get("config")
        if self._signals.reload and not self._reloading:
            self._signals.reload = False
            self._notifier.send("RELOADING=1", f"MONOTONIC_USEC={time.monotonic_ns() // 1000}")
            read = functools.partial(read_config_and_keys, self._config.root)
            self._reloading = BackgroundCall(read, self._signals.wake)

    def _finish_reload(self, reading: BackgroundCall[ConfigAndKeys]) -> None:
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
            self._report("config", found._replace(remedy=remedy))
        else:
            self._report("config", None)
            self._start_root_check()  # the socket may have moved
            log.info("Reloaded %s.", file)
        if self._is_ready:
            self._notifier.send("READY=1")

    def _start_root_check(self) -> None:
        if self._checking is None:
            socket = self._workers.listeners.local
            check = functools.partial(check_root, self._config.root, self._folder, socket)
            self._checking = BackgroundCall(check, self._signals.wake)
        elif time.monotonic() - self._checking.started > self._config.server.hung_volume_seconds:
            self._report("root", hung_volume(self._config.root))

    def _finish_root_check(self) -> None:
        if not (self._checking and self._checking.future.done()):
            return
        check, self._checking = self._checking.future.result(), None
        if self._lifetime.gives_way and (check.root_is_gone or check.state_is_gone):
            self._signals.stop = True
            return
        self._report("root", check.problem)
        if check.state_is_gone and not self._folder.is_in_place():
            log.warning("The state folder %s is gone. Starting over.", self._folder.path)
            self._must_start_over = True
        try:
            if check.socket_is_gone and self._folder.is_in_place():
                shards_dir = self._scheduler.context.shards_dir
                self._workers.listen(self._config, self.configured.keys, shards_dir)
                self._start_root_check()
        except (ProblemError, OSError) as failure:
            self._report("socket", problem_of(failure, self._config.socket))
        else:
            self._report("socket", None)

    def _every_second(self) -> None:
        self._start_root_check()
        self._check_workers()
        self._scheduler.context.inventory.touch(self._in_use())
        self._notifier.status(status_line(self._health, self._traffic))
        if self._metrics:
            self._metrics.update(self._scheduler, self._health, self._traffic)
        if self._lifetime.gives_way:
            self._stop_if_not_needed()

    def _in_use(self) -> list[str]:
        """The keys of the objects that open streams need."""
        runs = {one.run for one in self._traffic.trainers() if one.run and one.kind == "tokens"}
        pinned = pinned_objects(self._pins, runs, self._traffic.pins_in_use())
        return [*self._traffic.streamed(), *pinned]

    def _stop_if_not_needed(self) -> None:
        # A job that has yet to see its files may have a build to do.
        is_building = any(
            job.in_status and (runner.busy or not (job.caught_up or job.is_hung))
            for runner in self._scheduler.runners.values()
            for job in runner.jobs
        )
        if is_building or self._traffic.has_clients or not self._is_ready:
            self._lifetime.used()
        else:
            self._lifetime.unused()
        if self._lifetime.is_over:
            log.info("No client and no build for %g s.", self._lifetime.idle_seconds)
            self._signals.stop = True
        if self._folder.lock.is_wanted():
            log.info("Giving way to a `shardfeed serve`.")
            self._signals.stop = True

    def _check_workers(self) -> None:
        self._traffic.keep_only(slot.process for slot in self._workers.feeders)
        root, trouble, remedy = self._config.root, self._workers.trouble, "See the daemon's log"
        if trouble and not self._is_ready:
            raise ProblemError(root, trouble, remedy)  # one that cannot start is not worth a loop
        self._report("workers", error(root, trouble, remedy) if trouble else None)

    def _report(self, subject: str, problem: Problem | None) -> None:
        if problem is None:
            self._own_problems.pop(subject, None)
            return
        problem = self._scheduler.context.shortened(problem)
        if self._own_problems.get(subject) != problem:
            self._own_problems[subject] = problem
            log.error("%s", problem)

    def _advance_jobs(self) -> None:
        """Run what is due, and tell the feeders if that changed what is in service or wrong."""
        self._scheduler.advance()
        health = self._scheduler.health
        if own := [JobProblem("server", problem) for problem in self._own_problems.values()]:
            health = Health(health.versions, (*own, *health.problems))
        if health is not self._health and health != self._health:
            self._workers.announce(Events(events_of(health)))
        self._health = health
        # The corpus is not an output, so `versions` leaves it out.
        newest = [health, *(job.current(None) for job in self._scheduler.context.jobs)]
        if newest != self._newest:
            self._newest = newest
            self._workers.tell_feeders(NewData())

    def _from_watcher(self, _: WorkerSlot, update: ListingUpdate) -> None:
        if update.job != ConfigWatch.name:
            self._scheduler.observe(update)
        elif self._config_watch:
            self._config_watch.observe(update)

    def _from_feeder(self, slot: WorkerSlot, message: Ask | Activity | DamageFound) -> None:
        assert slot.process is not None
        match message:
            case Activity():
                self._traffic.add(slot.process, message)
                self._become_ready()
            case DamageFound():
                self._scheduler.context.inventory.damage_reported = True
            case Ask(ticket, question):
                if isinstance(question, GetStatus):
                    self._advance_jobs()
                    status = status_of(self._scheduler, self._health, self._traffic, self._pool)
                    slot.send(Answer(ticket, status, None))
                else:
                    self._lifetime.used()
                    # To this very process: its successor would take the ticket for one of its own.
                    self._questions.ask(ticket, question, slot.process.link.send)

    def _become_ready(self) -> None:
        if not self._is_ready:
            self._is_ready = True
            self._notifier.send("READY=1")
            places = " and ".join([str(self._config.socket), *self._config.server.bind])
            log.info("Serving %s at %s.", self._config.root, places)
            self._lifetime.on_ready()

    def _close_metrics(self) -> None:
        if self._metrics:
            self._metrics.close()


def _start_metrics(config: Config) -> "Metrics":
    # Imported here: prometheus_client would add to every start, and is mostly not wanted.
    from shardfeed.daemon.supervisor.metrics import Metrics

    return Metrics(config)

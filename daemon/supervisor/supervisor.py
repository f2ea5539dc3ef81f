"""The supervisor's loop: take signals, keep the posts filled, run the jobs, answer the feeders."""

import logging
import time
from contextlib import ExitStack, closing
from pathlib import Path
from typing import TYPE_CHECKING, Any

from shardfeed.daemon.building.reconciler import Reconciler, ShowProgress, Standing
from shardfeed.daemon.config.load import load_config
from shardfeed.daemon.config.schema import Config
from shardfeed.daemon.feeder import control
from shardfeed.daemon.problems import Problem, ProblemError, error, problem_of
from shardfeed.daemon.processes.pool import Pool, collect_seldom
from shardfeed.daemon.store.folder import StateFolder
from shardfeed.daemon.supervisor.crew import Crew
from shardfeed.daemon.supervisor.desk import Desk
from shardfeed.daemon.supervisor.post import Post
from shardfeed.daemon.supervisor.signals import Signals
from shardfeed.daemon.supervisor.status import Traffic, events_of, status_line, status_of
from shardfeed.daemon.supervisor.systemd import Notifier
from shardfeed.daemon.watching.scan import Listing
from shardfeed.protocol.errors import NotReadyError, ShardfeedError
from shardfeed.protocol.objects import keys_in
from shardfeed.protocol.requests import ResolveRequest
from shardfeed.protocol.streams.kinds import KINDS
from shardfeed.protocol.text import printable

if TYPE_CHECKING:
    from shardfeed.daemon.supervisor.metrics import Metrics

log = logging.getLogger(__name__)
_CHORES_SECONDS = 1.0


def serve(root: Path, show: ShowProgress) -> None:
    """Run until SIGTERM. If the state folder is taken away, start over on whatever is there now."""
    signals, notifier = Signals(), Notifier()
    config = load_config(root)
    collect_seldom()
    while not signals.stop:
        with ExitStack() as cleanup:
            supervisor = Supervisor(config, show, signals, notifier, cleanup)
            supervisor.run()
            config = supervisor.config
    log.info("Stopped.")


class Supervisor:
    def __init__(
        self,
        config: Config,
        show: ShowProgress,
        signals: Signals,
        notifier: Notifier,
        cleanup: ExitStack,
    ) -> None:
        self.config, self._signals, self._notifier = config, signals, notifier
        self._folder = cleanup.enter_context(closing(StateFolder(config.state_dir, "serve")))
        self._pool = cleanup.enter_context(closing(Pool(config.server.hang_seconds)))
        self._jobs = cleanup.enter_context(
            closing(Reconciler(config, self._folder, self._pool, show, serving=True))
        )
        self._crew = Crew(self._pool, self._from_watcher, self._from_feeder)
        cleanup.callback(self._crew.close)
        cleanup.callback(self._close_metrics)
        self._desk, self._traffic = Desk(self._jobs), Traffic()
        self._jobs.store.streamed = self._streamed
        self._metrics: Metrics | None = None
        self._own_problems: dict[str, Problem] = {}
        self._announced = Standing()
        self._ready = False
        self._apply(config)

    def run(self) -> None:
        chores_due = 0.0
        while not self._signals.stop:
            if self._signals.reload:
                self._reload()
            for post in self._crew.posts:
                post.fill()
            self._jobs.advance()
            self._announce()
            self._notifier.feed_watchdog()
            if time.monotonic() >= chores_due:
                chores_due = time.monotonic() + _CHORES_SECONDS
                if not self._chores():
                    return
            due = min(
                chores_due, self._jobs.due, *(p.due for p in self._crew.posts if not p.worker)
            )
            patience = min(
                due - time.monotonic(), self._notifier.watchdog_seconds or _CHORES_SECONDS
            )
            self._pool.attend(patience, wake_on=self._signals.descriptor)
            self._signals.drain()
        self._notifier.send("STOPPING=1")

    def _apply(self, config: Config) -> None:
        """Take on a configuration. Whatever can fail comes first, so that a bad one changes nothing."""
        with ExitStack() as undo:
            metrics = self._metrics
            if config.server.metrics != (metrics and metrics.address):
                metrics = _start_metrics(config) if config.server.metrics else None
                if metrics:
                    undo.callback(metrics.close)
            self._crew.listen(config)
            undo.pop_all()
        if metrics is not self._metrics:
            self._close_metrics()
            self._metrics = metrics
        self._pool.hang_seconds = config.server.hang_seconds
        self._jobs.reconfigure(config)
        self.config = config
        self._crew.watch(config, self._jobs.areas())

    def _reload(self) -> None:
        self._signals.reload = False
        self._notifier.send("RELOADING=1", f"MONOTONIC_USEC={time.monotonic_ns() // 1000}")
        try:
            config = load_config(self.config.root)
            if config.state_dir != self.config.state_dir:
                raise ProblemError(
                    config.file,
                    "it cannot change in a reload",
                    "Restart the daemon",
                    "server.state_dir",
                )
            self._apply(config)
        except (ProblemError, OSError) as failure:
            found = problem_of(failure, self.config.file)
            self._report(
                "config", found._replace(remedy=f"{found.remedy}. The old configuration stays")
            )
        else:
            self._report("config", None)
            log.info("Reloaded %s.", printable(str(config.file)))
        if self._ready:
            self._notifier.send("READY=1")

    def _chores(self) -> bool:
        """What is done once a second. False if the daemon must start over."""
        root, in_place = self.config.root, self._folder.is_in_place()
        if not in_place and root.is_dir():
            log.warning(
                "The state folder %s is gone. Starting over.", printable(str(self._folder.path))
            )
            return False
        missing = error(
            root, "the root is gone", "Put it back; the daemon goes on when it is there"
        )
        self._report("root", None if root.is_dir() else missing)
        if in_place:
            self._restore_socket()
        self._check_crew()
        self._jobs.shop.inventory.touch(self._streamed())
        self._notifier.status(status_line(self._announced, self._traffic))
        if self._metrics:
            self._metrics.update(self._jobs, self._announced, self._traffic)
        return True

    def _restore_socket(self) -> None:
        try:
            self._crew.restore_socket(self.config)
        except (ProblemError, OSError) as failure:
            self._report("socket", problem_of(failure, self.config.socket))
        else:
            self._report("socket", None)

    def _check_crew(self) -> None:
        self._traffic.keep_only(post.worker for post in self._crew.posts)
        root, trouble, remedy = self.config.root, self._crew.trouble, "See the daemon's log"
        if trouble and not self._ready:
            raise ProblemError(root, trouble, remedy)  # one that cannot start is not worth a loop
        self._report("workers", error(root, trouble, remedy) if trouble else None)

    def _report(self, subject: str, problem: Problem | None) -> None:
        if problem is None:
            self._own_problems.pop(subject, None)
        elif self._own_problems.get(subject) != (problem := self._jobs.shortened(problem)):
            self._own_problems[subject] = problem
            log.error("%s", problem)

    def _announce(self) -> None:
        versions, problems = self._jobs.standing.versions, self._jobs.standing.problems
        if self._own_problems:
            problems = (
                *(("server", problem) for problem in self._own_problems.values()),
                *problems,
            )
        if (standing := Standing(versions, problems)) != self._announced:
            self._announced = standing
            self._crew.announce(control.Events(events_of(standing)))

    def _streamed(self) -> list[str]:
        trainers = self._traffic.trainers()
        return [
            key
            for t in trainers
            if t["kind"] in KINDS
            for key in keys_in(t["snapshot"] or "", KINDS[t["kind"]].reads)
        ]

    def _from_watcher(self, _: Post, message: tuple[str, Listing]) -> None:
        job, listing = message
        self._jobs.lanes[job].job.deliver(listing)

    def _from_feeder(
        self, post: Post, message: control.Ask | control.Activity | control.Damage
    ) -> None:
        if isinstance(message, control.Activity):
            self._traffic.subscribers[post.worker] = [
                row.to_header() for row in message.subscribers
            ]
            self._traffic.samples += message.samples
            self._traffic.bytes += message.bytes
            if not self._ready:
                self._ready = True
                self._notifier.send("READY=1")
                binds = "".join(f" and {bind}" for bind in self.config.server.bind)
                log.info(
                    "%s", printable(f"Serving {self.config.root} at {self.config.socket}{binds}.")
                )
        elif isinstance(message, control.Damage):
            self._jobs.shop.audit_wanted = True
        else:
            try:
                post.send(control.Answer(message.ticket, self._answer(message.question), None))
            except ShardfeedError as failure:
                post.send(control.Answer(message.ticket, None, failure))
            except OSError as failure:
                cause = NotReadyError(str(problem_of(failure, self.config.state_dir)))
                post.send(control.Answer(message.ticket, None, cause))

    def _answer(self, question: control.Question) -> Any:
        if isinstance(question, ResolveRequest):
            return self._desk.resolve(question)
        if isinstance(question, control.Locate):
            return self._desk.locate(question)
        if isinstance(question, control.LocateOutput):
            return self._desk.locate_output(question)
        self._jobs.advance()
        self._announce()
        return status_of(self._jobs, self._announced, self._traffic, self._pool)

    def _close_metrics(self) -> None:
        if self._metrics:
            self._metrics.close()


def _start_metrics(config: Config) -> "Metrics":
    # Imported here: prometheus_client would add to every start, and is mostly not wanted.
    from shardfeed.daemon.supervisor.metrics import Metrics

    return Metrics(config)

"""What the daemon tells about itself: the status document, the events, and systemd's one line."""

import os
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from shardfeed.daemon.build.health import Health, JobProblem
from shardfeed.daemon.build.runner import JobRunner
from shardfeed.daemon.build.scheduler import Scheduler
from shardfeed.daemon.feeder.control import Activity, PinsInUse
from shardfeed.daemon.problems import Problem
from shardfeed.daemon.supervisor.runs import runs_of
from shardfeed.daemon.workers.pool import Pool
from shardfeed.protocol.objects import digest_of
from shardfeed.protocol.release import RELEASE
from shardfeed.protocol.streams.kinds import KINDS
from shardfeed.protocol.text import printable
from shardfeed.protocol.wire.requests import TrainerReport


@dataclass
class Traffic:
    """What the feeders have reported: their trainers now, and the totals served since the start."""

    started: float = field(default_factory=time.time)
    samples: int = 0
    bytes: int = 0
    _by_feeder: dict[object, Activity] = field(default_factory=dict)

    def add(self, feeder: object, activity: Activity) -> None:
        self._by_feeder[feeder] = activity
        self.samples += activity.samples
        self.bytes += activity.bytes

    def keep_only(self, feeders: Iterable[object]) -> None:
        """Forget the trainers of all feeders but these."""
        for gone in self._by_feeder.keys() - feeders:
            del self._by_feeder[gone]

    def trainers(self) -> list[TrainerReport]:
        return [row for activity in self._by_feeder.values() for row in activity.subscribers]

    @property
    def has_clients(self) -> bool:
        return any(one.subscribers or one.has_event_clients for one in self._by_feeder.values())

    def streamed(self) -> list[str]:
        """Return the keys of the objects that trainers are reading, or say that they need."""
        read = [
            key
            for trainer in self.trainers()
            if trainer.snapshot and trainer.kind in KINDS
            for key in KINDS[trainer.kind].keys_needed(trainer.snapshot)
        ]
        return [*read, *(key for activity in self._by_feeder.values() for key in activity.needs)]

    def pins_in_use(self) -> set[PinsInUse]:
        return {pins for activity in self._by_feeder.values() for pins in activity.pins}


def status_of(scheduler: Scheduler, health: Health, traffic: Traffic, pool: Pool) -> dict[str, Any]:
    """Return the document that `shardfeed status --json` prints."""
    status: dict[str, Any] = {
        "release": RELEASE,
        "root": str(scheduler.context.config.root),
        "pid": os.getpid(),
        "started": traffic.started,
        "healthy": not health.count("error"),
        "jobs": {
            name: _job_row(runner, health)
            for name, runner in scheduler.runners.items()
            if runner.job.in_status and not runner.job.is_off
        },
    }
    for job in scheduler.context.jobs:
        status |= job.status_sections()
    return status | {
        "runs": runs_of(traffic.trainers()),
        "subscribers": list(map(_subscriber_row, traffic.trainers())),
        "served": {"samples": traffic.samples, "bytes": traffic.bytes},
        "workers": [{"role": slot.role.name, "pid": one.pid} for slot, one in pool.running()],
        "problems": [_problem(one) for one in health.problems],
    }


def events_of(health: Health) -> list[dict[str, Any]]:
    """Return an event for each version in service and each problem. Clients work out which are new."""
    versions = [{"type": v.kind, "name": v.name, "version": v.version} for v in health.versions]
    return versions + [
        {
            "type": "problem",
            "name": problem.file,
            "version": digest_of(_message(problem).encode()),
            "level": problem.level,
            "message": _message(problem),
        }
        for _, problem in health.problems
    ]


def status_line(health: Health, traffic: Traffic) -> str:
    """Return the line that `systemctl status` shows."""
    return (
        f"In service: {len(health.versions)}; trainers: {len(traffic.trainers())}; "
        f"errors: {health.count('error')}; warnings: {health.count('warning')}"
    )


def _job_row(runner: JobRunner, health: Health) -> dict[str, Any]:
    job = runner.job
    if runner.busy or not job.caught_up or job.will_retry:
        state = "building"
    elif health.count("error", job.name):
        state = "failing"
    else:
        state = "ready" if job.has_results else "waiting"
    row: dict[str, Any] = {
        "state": state,
        "builds": runner.builds,
        "failures": job.failures,
        "settling": job.settling,
    }
    row |= job.summary()
    if (report := runner.report).item:
        row["progress"] = {"item": report.item, "done": report.done, "total": report.total}
    return row


def _subscriber_row(trainer: TrainerReport) -> dict[str, Any]:
    return {
        key: value for key, value in trainer._asdict().items() if key not in ("stream", "progress")
    }


def _problem(one: JobProblem) -> dict[str, Any]:
    return {"job": one.job, **one.problem._asdict(), "message": _message(one.problem)}


def _message(problem: Problem) -> str:
    """Return the problem as text that is safe to print, since other programs print it unchanged."""
    return printable(str(problem))

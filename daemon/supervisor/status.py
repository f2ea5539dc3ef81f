"""What the daemon tells about itself: the status document, the events, and systemd's one line."""

import os
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from shardfeed.daemon.building.lane import Lane
from shardfeed.daemon.building.reconciler import Reconciler, Standing
from shardfeed.daemon.problems import Problem
from shardfeed.daemon.processes.pool import Worker
from shardfeed.protocol.objects import digest_of


@dataclass
class Traffic:
    started: float = field(default_factory=time.time)
    samples: int = 0
    bytes: int = 0
    subscribers: dict[object, list[dict[str, Any]]] = field(default_factory=dict)
    """By feeder."""

    def keep_only(self, feeders: Iterable[object]) -> None:
        for gone in self.subscribers.keys() - feeders:
            del self.subscribers[gone]

    def trainers(self) -> list[dict[str, Any]]:
        return [row for rows in self.subscribers.values() for row in rows]


def status_of(
    jobs: Reconciler, standing: Standing, traffic: Traffic, workers: Iterable[Worker]
) -> dict[str, Any]:
    inventory = jobs.shop.inventory
    return {
        "root": str(jobs.shop.config.root),
        "pid": os.getpid(),
        "started": traffic.started,
        "healthy": all(problem.level != "error" for _, problem in standing.problems),
        "jobs": {
            name: _job(lane, standing) for name, lane in jobs.lanes.items() if name != "store"
        },
        "sources": jobs.shards.val.listed_sources(),
        "corpus": jobs.shards.corpus.summary(),
        "sets": list(jobs.calibration.listed_sets()),
        "subscribers": traffic.trainers(),
        "served": {"samples": traffic.samples, "bytes": traffic.bytes},
        "workers": [{"role": worker.role, "pid": worker.pid} for worker in workers],
        "store": {"bytes": inventory.size, "objects": len(inventory.entries)},
        "problems": [_problem(job, problem) for job, problem in standing.problems],
    }


def events_of(standing: Standing) -> list[dict[str, Any]]:
    versions = [{"type": v.kind, "name": v.name, "version": v.version} for v in standing.versions]
    return versions + [
        {
            "type": "problem",
            "name": problem.file,
            "version": digest_of(str(problem).encode()),
            "level": problem.level,
            "message": str(problem),
        }
        for _, problem in standing.problems
    ]


def status_line(standing: Standing, traffic: Traffic) -> str:
    errors = sum(problem.level == "error" for _, problem in standing.problems)
    return (
        f"In service: {len(standing.versions)}; trainers: {len(traffic.trainers())}; "
        f"errors: {errors}; warnings: {len(standing.problems) - errors}"
    )


def _job(lane: Lane, standing: Standing) -> dict[str, Any]:
    job = lane.job
    versions = list(job.versions())
    if lane.busy or not lane.caught_up or job.will_retry:
        state = "building"
    elif any(name == job.name and problem.level == "error" for name, problem in standing.problems):
        state = "failing"
    else:
        state = "ready" if versions else "waiting"
    described = {"state": state, "builds": lane.builds, "failures": job.failures, **job.summary()}
    if lane.report.item:
        described["progress"] = {
            key: getattr(lane.report, key) for key in ("item", "done", "total")
        }
    if job.name != "calibration":
        described["version"] = versions[0].version if versions else None
        described["built"] = versions[0].built if versions else None
    return described


def _problem(job: str, problem: Problem) -> dict[str, Any]:
    return {"job": job, **problem._asdict(), "message": str(problem)}

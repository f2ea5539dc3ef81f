"""The training runs that the trainers' reports add up to, for `status`, the metrics and the log."""

import logging
from collections.abc import Iterable, Sequence
from typing import Any

from shardfeed.protocol.streams.outlook import JobProgress
from shardfeed.protocol.text import counted
from shardfeed.protocol.wire.requests import TrainerReport

log = logging.getLogger(__name__)
Run = dict[str, Any]
UNITS = "tokens", "samples"
_ABSENT_SECONDS = 3
"""A run has ended once it has had no rank for this long. Ranks that reconnect are back sooner."""


def runs_of(trainers: Iterable[TrainerReport]) -> dict[str, Run]:
    """Return `runs` of the status document. A trainer with no run is listed under its host and pid."""
    by_run: dict[str, list[TrainerReport]] = {}
    for trainer in trainers:
        if trainer.stream:
            by_run.setdefault(trainer.run or f"{trainer.host}:{trainer.pid}", []).append(trainer)
    return {name: _run_of(by_run[name]) for name in sorted(by_run)}


def _run_of(trainers: Sequence[TrainerReport]) -> Run:
    """A run may read several streams. Their counts add up, and the first gives the epoch."""
    slowest = max(trainers, key=lambda trainer: trainer.waiting_share)
    run: Run = {
        "ranks": len({trainer.rank for trainer in trainers}),
        "world_size": max([trainer.world_size or 1 for trainer in trainers]),
        "waiting": min(1.0, slowest.waiting_share),
        "slowest_rank": slowest.rank,
        "passes": {},
    }
    leaders = {}
    for trainer in sorted(trainers, key=lambda trainer: _progress(trainer).served):
        leaders[str(trainer.stream)] = trainer
        run["passes"] |= _progress(trainer).passes or {}
    for _, leader in sorted(leaders.items()):
        progress, unit = _progress(leader), UNITS[leader.kind == "calibration"]
        run[unit] = run.get(unit, 0) + progress.served
        run[f"{unit}_per_second"] = run.get(f"{unit}_per_second", 0.0) + progress.per_second
        run.setdefault("epoch", leader.epoch or 0)
        run.setdefault("epoch_share", min(1.0, progress.epoch_share))
    return run


def _progress(trainer: TrainerReport) -> JobProgress:
    return trainer.progress or JobProgress()


def _served_by(run: Run) -> str:
    return " and ".join(f"{run[unit]:,} {unit}" for unit in UNITS if unit in run)


class RunLog:
    """Logs each run's start and end."""

    def __init__(self) -> None:
        self._seen: dict[str, tuple[Run, float]] = {}
        """Each run that has not ended, as it was last seen, and when that was."""

    def update(self, runs: dict[str, Run], now: float) -> None:
        for name, run in runs.items():
            if name not in self._seen:
                log.info("Run %s has started, on %s.", name, counted(run["world_size"], "rank"))
            self._seen[name] = run, now
        for name, (run, at) in list(self._seen.items()):
            if now - at > _ABSENT_SECONDS:
                del self._seen[name]
                log.info(
                    "Run %s has ended, in epoch %d, at %s.", name, run["epoch"], _served_by(run)
                )

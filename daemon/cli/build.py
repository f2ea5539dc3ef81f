"""`shardfeed build`: the daemon's jobs, run once until they are idle."""

import signal
from contextlib import closing
from typing import Any

from shardfeed.daemon.build.health import Health
from shardfeed.daemon.build.scheduler import Scheduler
from shardfeed.daemon.cli.terminal import Terminal, echo, passed_over_lines
from shardfeed.daemon.config.schema import Config
from shardfeed.daemon.jobs.registry import JOBS
from shardfeed.daemon.store.folder import StateFolder
from shardfeed.daemon.workers.pool import Pool


def build(config: Config) -> bool:
    """Bring the root up to date, and say what it now has. Return whether there was no error."""
    health, sections = run_jobs(config)
    for line in (*health.versions, *passed_over_lines(sections)):
        echo(line)
    if not (health.versions or health.problems):
        echo(f"Nothing to build: {config.root} has no shards, tokenizer or sets yet.")
    return not health.count("error")


def run_jobs(config: Config) -> tuple[Health, dict[str, Any]]:
    """Run the jobs, with their progress and problems shown. Also return their sections of `status`."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with (
        Terminal() as terminal,
        closing(StateFolder(config.state_dir, "build")) as folder,
        closing(Pool(config.server.hang_seconds)) as pool,
        closing(Scheduler(JOBS, config, folder, pool, terminal.show, serving=False)) as scheduler,
    ):
        scheduler.run_until_idle()
        jobs = scheduler.context.jobs
        return scheduler.health, {
            key: value for job in jobs for key, value in job.status_sections().items()
        }

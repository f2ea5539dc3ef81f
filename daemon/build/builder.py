"""The builder process. It runs one task at a time, and reads users' files for the jobs."""

from shardfeed.daemon.workers.heartbeat import Progress
from shardfeed.daemon.workers.link import Link


def run(link: Link, progress: Progress) -> None:
    while True:
        for task in link.wait():
            outcome = task.run(progress)
            progress.finish()
            link.send_now(outcome)

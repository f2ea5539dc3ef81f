"""The builder process. It runs one task at a time, and is the only process that maps users' files."""

from shardfeed.daemon.workers.heartbeat import Progress
from shardfeed.daemon.workers.link import Link


def run(link: Link, progress: Progress) -> None:
    while True:
        for task in link.wait():
            outcome = task.run(progress)
            progress.finish()
            link.send_now(outcome)

"""The wait that gives a new stream the files and the configuration as they are when it asks.

Each function is a generator that yields for as long as the stream must wait. A file that keeps
changing is landing, and is not waited for. Nor is a volume that hangs.
"""

from collections.abc import Callable, Iterator, Sequence

from shardfeed.daemon.build.job import Job
from shardfeed.daemon.supervisor.config_watch import ConfigWatch
from shardfeed.daemon.timing import Clock


def catch_up_with_config(watch: ConfigWatch, asked_at: float) -> Iterator[None]:
    yield from until_settled(watch, asked_at)
    if watch.problem and not watch.is_reloading:
        watch.reload()  # the cause may lie outside the file, as a port that is in use does
    while watch.is_reloading:
        yield


def catch_up_with_files(
    jobs: Sequence[Job], may_build: Callable[[], bool], asked_at: float, clock: Clock
) -> Iterator[None]:
    """`jobs` are in the order in which they run. `may_build` says whether the stream's data may change."""
    for job in jobs:
        if job.inputs(job.context.config):
            yield from until_settled(job, asked_at)
    for job in jobs:
        since = clock()
        while (job.is_running or job.due <= clock()) and job.reconciled_since < since:
            if not may_build() or any(member.is_hung for member in jobs):
                return
            yield


def until_scanned(watched: Job | ConfigWatch, since: float) -> Iterator[None]:
    while not ((listing := watched.listing) and (listing.hung or listing.scanned_at >= since)):
        yield


def until_settled(watched: Job | ConfigWatch, since: float) -> Iterator[None]:
    """Until each file that a new scan finds unsettled has settled, or has changed again."""
    yield from until_scanned(watched, since)
    assert watched.listing is not None
    landed = {name: watched.listing.files.get(name) for name in watched.listing.unsettled}
    while (listing := watched.listing) is None or (
        not listing.hung
        and any(
            name in listing.unsettled and listing.files.get(name) == landed[name] for name in landed
        )
    ):
        yield

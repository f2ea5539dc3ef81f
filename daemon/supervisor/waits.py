"""The wait that gives a new stream the files and the configuration as they are when it asks.

Each function is a generator that yields for as long as the stream must wait. A file that keeps
changing is landing, and is not waited for. Nor is a volume that hangs.
"""

from collections.abc import Iterator, Sequence

from shardfeed.daemon.build.job import Job
from shardfeed.daemon.supervisor.reload import ConfigWatch


def catch_up_with_config(watch: ConfigWatch, asked_at: float) -> Iterator[None]:
    yield from until_settled(watch, asked_at)
    if watch.problem and not watch.is_reloading:
        watch.reload()  # the cause may lie outside the file, as a port that is in use does
    while watch.is_reloading:
        yield


def catch_up_with_files(job: Job, names: Sequence[str | None], asked_at: float) -> Iterator[None]:
    """Wait until the job has built its objects of these names from a scan made after `asked_at`."""
    yield from until_settled(job, asked_at)
    clock = job.context.clock
    since = clock()
    while (job.is_running or job.due <= clock()) and job.reconciled_since < since:
        if job.is_hung or not any(map(job.may_build, names)):
            return
        yield


def until_scanned(watched: Job | ConfigWatch, since: float) -> Iterator[None]:
    while not ((listing := watched.listing) and (listing.hung or listing.scanned_at >= since)):
        yield


def until_settled(watched: Job | ConfigWatch, since: float) -> Iterator[None]:
    """Wait until each file that a new scan finds unsettled has either settled or changed again."""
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

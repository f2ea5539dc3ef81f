"""Who may read the inputs that a job's outputs are made from. This goes by the listings, with no I/O."""

import errno
import os

from shardfeed.daemon.build.job import Job
from shardfeed.daemon.watching.gates import audience_past
from shardfeed.daemon.watching.listing import Listing
from shardfeed.protocol.files import EVERYONE, OWNER, Audience

_DENIED = os.strerror(errno.EACCES)


def jobs_behind(job: Job) -> list[Job]:
    """Return `job` and the jobs that it follows, directly or not."""
    chain = [job]
    for follower in chain:  # the list grows as it is walked
        chain += [one for one in job.context.jobs if follower.follows(one) and one not in chain]
    return chain


def is_listed(job: Job) -> bool:
    """Return whether a scan of the job's inputs has finished, if it has any inputs."""
    if not job.inputs(job.context.config):
        return True
    return job.listing is not None and not (job.listing.hung and not job.listing.scanned_at)


def audience_of_inputs(jobs: list[Job], outputs: Listing) -> Audience:
    """Return who may read these outputs, going by the jobs' inputs as they are now."""
    audience = EVERYONE
    for job in jobs:
        if job.listing:
            audience &= audience_past(job.listing.gates, outputs.output_paths)
            if _was_shut_out(job, job.listing):
                return OWNER
    return audience


def is_of_listed_files(job: Job) -> bool:
    """Return whether each of the job's last good results was built from files that have not changed."""
    listed = (job.listing or Listing()).files.items()
    return not job.is_hung and all(
        record.fingerprint is not None
        and record.rejection is None
        and all(file in listed for file in record.fingerprint.files)
        for record in job.records_with_results()
    )


def _was_shut_out(job: Job, listing: Listing) -> bool:
    """Return whether a result was built from a file that the daemon itself may no longer look at."""
    denied = Listing(
        unreadable={at: why for at, why in listing.unreadable.items() if why == _DENIED}
    )
    return bool(denied.unreadable) and any(
        denied.hides(name)
        for record in job.records_with_results()
        if record.fingerprint
        for name, _ in record.fingerprint.files
    )

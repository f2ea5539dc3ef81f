import pytest

from shardfeed.daemon.jobs.calibration.job import CalibrationJob
from shardfeed.daemon.jobs.shards.job import ShardsJob
from tests.support.in_process import Jobs
from tests.support.raw_files import with_tokenizer


@pytest.fixture
def encode(root):
    return with_tokenizer(root.configure(val={"docs_per_source": 2}))


@pytest.fixture
def jobs(root, encode):
    with Jobs(root, kinds=[ShardsJob, CalibrationJob]) as jobs:
        yield jobs


@pytest.fixture
def refresh(jobs):
    """Scans twice, since the shards that the first pass makes are inputs of the second."""

    def refresh(**files):
        jobs.reload().refresh(**files)
        jobs.refresh(**files)
        return jobs.problems

    return refresh

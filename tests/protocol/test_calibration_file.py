"""The map of a calibration snapshot, which the threads of one process share."""

from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from shardfeed.protocol.files import stamp_at
from shardfeed.protocol.streams.calibration.stored_set import open_sets
from tests.support.in_process import Jobs

pytestmark = pytest.mark.slow


def test_a_shared_file_is_never_handed_out_while_it_closes(root):
    root.calibration(samples=3)
    with Jobs(root, serving=False) as jobs:
        jobs.run()
    path, descriptors = str(root.stored("calibration")[0]), psutil.Process().num_fds()

    def open_and_drop(_):
        for _ in range(3000):
            open_sets([[(path, stamp_at(path))]])[0].files.require_unchanged()

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(open_and_drop, range(2)))
    assert psutil.Process().num_fds() <= descriptors

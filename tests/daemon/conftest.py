from contextlib import ExitStack

import pytest

from tests.support.in_process import Jobs


@pytest.fixture
def start_jobs(root):
    """Starts these kinds of job on `root`, in this process. Close one set before starting the next."""
    with ExitStack() as stack:
        yield lambda *kinds, **options: stack.enter_context(Jobs(root, kinds=kinds, **options))

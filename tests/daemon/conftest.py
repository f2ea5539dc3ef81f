from contextlib import ExitStack, closing

import pytest

from tests.support.workers import Runners


@pytest.fixture
def start_jobs(root):
    """Starts jobs on `root`, in this process. Close one set before starting the next."""
    with ExitStack() as stack:
        yield lambda *kinds, **options: stack.enter_context(
            closing(Runners(root, kinds, **options))
        )

"""What tests/encoder/test_job.py imports."""

from tests.support.metrics import metrics, with_metrics
from tests.support.root import Root

__all__ = ["metrics", "new_root"]


def new_root(path):
    return with_metrics(Root(path)).configure(watch={"settle_seconds": 0, "rescan_seconds": 0.5})

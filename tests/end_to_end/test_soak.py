import pytest

from tests.tools.soak import soak

pytestmark = pytest.mark.slow


def test_a_short_soak(tmp_path):
    """`soak` itself judges every batch. Drift needs the long run: see docs/5-development/testing.md."""
    result = soak(tmp_path, seconds=12, trainers=10, seed=1)
    for count in (
        "batches",
        "land_set",
        "land_shard",
        "land_masked_shard",
        "kill_trainer",
        "kill_worker",
        "kill_daemon",
    ):
        assert result[count] > 0

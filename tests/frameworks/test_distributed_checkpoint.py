"""torch.distributed.checkpoint loads by the keys of a new stream's state, so those never vary."""

import pytest

from tests.support.batches import digests
from tests.support.root import documents

pytestmark = pytest.mark.slow

checkpoint = pytest.importorskip("torch.distributed.checkpoint")

STREAMS = {
    "calibration": {"sets": "v6", "batch_tokens": 300, "epochs": 2},
    "tokens": {"seq_len": 32, "batch_size": 4, "refresh_windows": 16},
    "validation": {"seq_len": 16, "batch_size": 4},
}


@pytest.mark.filterwarnings("ignore:torch.distributed is (disabled|unavailable)")
def test_a_state_loads_from_every_position(root, serve, tmp_path):
    root.configure(val={"docs_per_source": 3}).calibration(samples=40)
    for seed in range(5):
        root.shard(f"{seed}.bin", documents(seed, 14))
    client = serve(root).client
    for kind, settings in STREAMS.items():
        for run in (None, "job"):
            expected = digests(getattr(client, kind)(**settings, run=run))
            reading = getattr(client, kind)(**settings, run=run)
            states = [reading.state_dict(), *(reading.state_dict() for _ in reading)]
            assert len(states) == len(expected) + 1 > 3
            for taken, state in enumerate(states):
                folder = tmp_path / f"{kind} {run} {taken}"
                checkpoint.save({"data": state}, checkpoint_id=folder, no_dist=True)
                resumed = getattr(client, kind)(**settings, run=run)
                checkpoint.load({"data": resumed}, checkpoint_id=folder, no_dist=True)
                assert digests(resumed) == expected[taken:]

"""Inputs that the release has read get today's checks once, and a round that it began goes on."""

import numpy as np
import pytest

from tests.compatibility.running import batches, remainders, resumptions, serving, train
from tests.support import shards
from tests.support.root import documents, flat

pytestmark = pytest.mark.slow


def test_an_upgrade_checks_each_shard_once_and_keeps_its_head(sides, root):
    shards.put(root, shards.megatron(documents(1, 12), ending=(50256,)))
    root.land("tokenized/wide.bin", np.array(flat(documents(2, 12)), "<i8").tobytes())
    root.configure(shards={"dtype": "uint32"})
    with serving(sides["old"], root) as daemon:
        assert daemon.problems() == ""
    good, builds = root.val, []
    for _ in range(2):
        with serving(sides["new"], root) as daemon:
            assert "likely separator is 50256" in daemon.problems()
            assert "wide.bin: its tokens look like int64" in daemon.problems()
            assert daemon.corpus()["shards"] == 1
            builds.append(daemon.status()["jobs"]["val"]["builds"])
        assert root.val == good
    assert builds[1] == builds[0] - 1


def test_a_round_that_reads_an_index_cache_is_not_stopped(sides, root):
    root.configure(val={"docs_per_source": 1})
    root.shard("a.bin", documents(1, 14))
    shards.put(root, shards.npy(documents(2, 14), name="a_train_indexmap_9ns_doc_idx.npy"))
    streams = {"tokens": {"kind": "tokens", "seq_len": 16, "batch_size": 3}}
    with serving(sides["old"], root) as daemon:
        assert daemon.corpus()["shards"] == 2
        read = train(sides["old"], root, streams)
    within = {name: one for name, one in resumptions(streams, read).items() if "after 1" in name}
    with serving(sides["new"], root) as daemon:
        assert daemon.corpus()["shards"] == 1
        resumed = batches(train(sides["new"], root, within))
    assert resumed["tokens, after 1"] == remainders(streams, read)["tokens, after 1"]


def test_a_set_that_the_release_could_not_read_is_tried_again(sides, root):
    data = root.calibration()
    for role, array in (("q", data.queries), ("d", data.docs)):
        bfloat16 = (array.view("<u4") >> 16).astype("<u2").view("V2")
        np.savez(root / f"cal_v6_{role}.npz", embeddings=bfloat16)
    with serving(sides["old"], root) as daemon:
        assert "void16" in daemon.problems()
    with serving(sides["new"], root) as daemon:
        assert daemon.snapshot()

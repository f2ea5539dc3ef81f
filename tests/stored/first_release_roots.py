"""Roots on which later releases do better than the first one. Only that release recorded them."""

import numpy as np

from tests.stored.roots import TOKENS, after, configure
from tests.support import shards
from tests.support.daemon import serving
from tests.support.root import documents, flat


def unchecked_inputs(root):
    """The release took a shard of another separator and one of int64, and refused bfloat16."""
    configure(root).configure(shards={"dtype": "uint32", "separator": 4})
    shards.put(root, shards.megatron(documents(1, 12), ending=(50256,)))
    root.land("tokenized/wide.bin", np.array(flat(documents(2, 12)), "<i8").tobytes())
    data = root.calibration(samples=20)
    for role, array in (("q", data.queries), ("d", data.docs)):
        bfloat16 = (array.view("<u4") >> 16).astype("<u2").view("V2")
        np.savez(root / f"cal_v6_{role}.npz", embeddings=bfloat16)
    with serving(root) as daemon:
        assert [one["job"] for one in daemon.status()["problems"]] == ["calibration"]
    return {}


def index_cache(root):
    """The release took one of Megatron's index caches for a shard, and a round reads it."""
    configure(root).shard("a.bin", documents(1, 14))
    shards.put(root, shards.npy(documents(2, 14), name="a_train_indexmap_9ns_doc_idx.npy"))
    with serving(root) as daemon:
        assert daemon.corpus()["shards"] == 2
        one_round = {**TOKENS, "refresh_windows": 1000, "epochs": 1}
        return {"streams": {"tokens": after(daemon.client, one_round, 1)}}


def bare_validation_pins(root):
    """The release attached no corpus to these pins. They are of four documents, and `[val]` has one."""
    configure(root).configure(shards={"dtype": "uint32"}, val={"docs_per_source": 4})
    root.numbered_shard("a.bin", 0, 900)
    with serving(root) as daemon:
        next(daemon.client.validation(10, run="job"))
    with serving(root.configure(val={"group_by": "^(a)"})) as daemon:
        next(daemon.client.validation(10, run="grouped"))
    del root.sections["val"]["group_by"]
    root.configure(val={"docs_per_source": 1})
    return {}

"""Roots like those of the three original scripts. They have inputs, and nothing is built yet."""

import tomllib

import numpy as np

from tests.stored.roots import in_run, on_all_ranks
from tests.support import tokenizers
from tests.support.repository import REPOSITORY
from tests.support.root import SampleSet, documents

_STREAMS = {
    "tokens": {"kind": "tokens", "seq_len": 128, "refresh_windows": 96, "epochs": 2},
    "calibration": {"kind": "calibration", "sets": "v6", "batch_tokens": 100, "epochs": 2},
    "validation": {"kind": "validation", "seq_len": 128},
}


def example_configuration():
    """systemd/shardfeed.toml, with the root's own tokenizer in place of the hub's."""
    text = (REPOSITORY / "systemd/shardfeed.toml").read_text()
    return text.replace(tomllib.loads(text)["bpe"]["source"], "tokenizer").encode()


def scripts_with_no_configuration(root):
    """The scripts' shards and one more, and a set that is wider than the loader's 640."""
    sources = tomllib.loads(example_configuration().decode())["val"]["sources"]
    for seed, name in enumerate([*sources, "fineweb__000_00008.bin"]):
        root.shard(name, documents(seed, 350, longest=16, vocabulary=276))
    data = SampleSet.make(samples=16)
    embeddings = np.random.default_rng(0).integers(-3, 4, (2, 16, 768))  # these compress well
    data.queries, data.docs = embeddings.astype(np.float32)
    root.calibration("v6", data)
    return {"streams": on_all_ranks({kind: in_run(one, "job") for kind, one in _STREAMS.items()})}


def scripts_with_the_example_configuration(root):
    root.land("shardfeed.toml", example_configuration())
    tokenizers.save(root, tokenizers.byte_level())
    return scripts_with_no_configuration(root)

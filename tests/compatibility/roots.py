"""The data that both sides serve, and the streams that are read from it."""

import tomllib
import urllib.request

from prometheus_client.parser import text_string_to_metric_families

from tests.support import shards, tokenizers
from tests.support.daemon import free_port
from tests.support.root import Root, documents

OUTPUTS = "val.bin", "val.json", "tokenizer.bpe.bin"

_SETS = {"sets": ["v7", "v6"], "batch_tokens": 300, "sort_window": 25, "pad_to_multiple": 4}
_TOKENS = {"seq_len": 16, "batch_size": 3, "refresh_windows": 24}
_SHARED = {
    "calibration": {**_SETS, "seed": 3, "epochs": 2},
    "tokens": {**_TOKENS, "seed": 3, "epochs": 2},
    "validation": {"seq_len": 8, "batch_size": 2},
}
RANKS = {
    f"{kind}, rank {rank}": {"kind": kind, **settings, "run": "job", "rank": rank, "world_size": 3}
    for kind, settings in _SHARED.items()
    for rank in range(3)
}
ALONE = {
    "calibration": {"kind": "calibration", "sets": "v6", "batch_tokens": 300, "epochs": 2},
    "tokens": {"kind": "tokens", "seq_len": 32, "batch_size": 4, "refresh_windows": 16},
    "validation": {"kind": "validation", "seq_len": 16, "batch_size": 4},
}
STREAMS = RANKS | ALONE


def new_root(path):
    """Files need not settle, so a daemon that has started has built all that was there."""
    return Root(path).configure(
        server={"metrics": f"127.0.0.1:{free_port()}"},
        watch={"settle_seconds": 0, "rescan_seconds": 0.5},
        val={"docs_per_source": 3},
    )


def fill(root, tokenizer=True):
    """Two sets, a shard of each format, and a tokenizer."""
    root.calibration("v6", seed=6, samples=40)
    root.calibration("v7", seed=7, samples=30)
    writers = shards.raw, shards.llmc, shards.npy, shards.megatron, shards.datatrove
    for seed, write in enumerate(writers):
        files = write(documents(seed, 14))
        shards.put(root, {f"{write.__name__}/{name}": data for name, data in files.items()})
    if tokenizer:
        tokenizers.save(root, tokenizers.byte_level())
    return root


def outputs(root, names=OUTPUTS):
    return {name: (root / name).read_bytes() for name in names}


def metrics(root):
    """The value of each sample, by its family's type, its name and its labels."""
    address = tomllib.loads((root / "shardfeed.toml").read_text())["server"]["metrics"]
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"http://{address}/metrics", timeout=60) as page:
        families = text_string_to_metric_families(page.read().decode())
    return {
        (family.type, sample.name, *sorted(sample.labels.items())): sample.value
        for family in families
        for sample in family.samples
    }

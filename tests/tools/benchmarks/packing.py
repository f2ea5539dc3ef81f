"""Packed rows: how full they are beside two peers' rows, and their rate against windows."""

import numpy as np

from shardfeed import Client
from tests.support.daemon import Daemon
from tests.support.root import Root
from tests.tools.benchmarks import contest
from tests.tools.benchmarks.measuring import show
from tests.tools.benchmarks.ways import ways_to
from tests.tools.benchmarks.workloads import shard_of

DOCUMENTS = 30_000
GRAIN_BINS = 256


def run(folder, options):
    random = np.random.default_rng(0)
    lengths = _lengths(random, DOCUMENTS)
    root = Root(folder / "fill").configure(val={"sources": []})
    root.land("tokenized/a.bin", shard_of(lengths, random))
    with Daemon(root):
        for seq_len in (1024, 8192):
            _show_fill(root, lengths, seq_len)

    root = Root(folder / "rate")
    shards = [
        root.land(f"tokenized/{number}.bin", shard_of(_lengths(random, 150_000), random))
        for number in range(4)
    ]
    ways = ways_to(root, release=None)
    contenders = {
        (name, pack): contest.stream("tokens", way, shards, pack=pack)
        for name, way in ways.items()
        for pack in (False, True)
    }
    rates = contest.warm(options.runs, {repr(key): one for key, one in contenders.items()})
    for name in ways:
        windows, packed = (rates[repr((name, pack))]["rate"] for pack in (False, True))
        detail = f"{packed:,.0f} against {windows:,.0f} rows/s"
        show(f"Packed rows a second / windows, {name}", packed / windows, detail, at_least=0.5)


def _lengths(random, count):
    """Log-normal, with a median of 400 tokens."""
    return np.clip(random.lognormal(6.0, 1.0, count).astype(int), 2, None)


def _show_fill(root, lengths, seq_len):
    """Every packer gets rows of `seq_len` + 1 tokens."""
    width, total = seq_len + 1, lengths.sum()
    with Client(root).tokens(seq_len, 1, pack=True) as stream:
        targets = [batch["mask"].sum() for batch in stream]
    kept = sum(targets) + len(lengths)  # a token that two pieces share counts once
    packers = {
        "shardfeed": (len(targets), kept),
        "TRL": _trl(lengths, width, "bfd"),
        "TRL, bfd_split": _trl(lengths, width, "bfd_split"),
        "grain": _grain(lengths, width),
    }
    for name, (rows, kept) in packers.items():
        show(
            f"Real tokens, % of the rows at {seq_len:,}, {name}",
            100 * kept / (rows * width),
            f"drops {1 - kept / total:.1%} of the tokens",
            at_least=99 if name == "shardfeed" else None,
        )


def _trl(lengths, width, strategy):
    import datasets  # slow, and no other part needs them
    import trl

    datasets.disable_progress_bars()
    table = datasets.Dataset.from_dict({"input_ids": [np.ones(n, np.int32) for n in lengths]})
    rows = trl.pack_dataset(table, width, strategy)["seq_lengths"]
    return len(rows), sum(map(sum, rows))


def _grain(lengths, width):
    """grain refuses a document that is longer than a row, so each is cut beforehand."""
    import grain

    documents = grain.MapDataset.source([{"ids": np.ones(min(n, width), bool)} for n in lengths])
    rows = grain.experimental.BestFitPackIterDataset(
        documents.to_iter_dataset(grain.ReadOptions(0, 0)),
        length_struct={"ids": width},
        num_packing_bins=GRAIN_BINS,
    )
    used = [row["ids"].sum() for row in rows]
    return len(used), sum(used)

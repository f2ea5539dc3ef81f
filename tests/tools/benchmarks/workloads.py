"""The data that the benchmarks run on."""

import os
import zipfile

import numpy as np

from tests.support.daemon import free_port
from tests.support.root import BOS, SEP, Root

SEQ_LEN, BATCH_SIZE = 1024, 8
DIM = 640
"""The width that the original loader cuts embeddings to, and shardfeed by default."""
SPARSE_VAL = {"docs_per_source": 2, "group_by": "^(.+?)__"}


def write_set(root, samples, width=768, seed=0):
    """Log-normal lengths. The archives are written in pieces, since they may not fit in memory."""
    random = np.random.default_rng(seed)
    lengths = np.clip(random.lognormal(4.0, 0.9, samples).astype(int), 3, 2000)
    words = np.array([str(token) for token in range(262_144)], object)
    with open(root / ".text", "w") as text:
        for length in lengths.tolist():
            text.write(f"{BOS} {' '.join(words[random.integers(10, len(words), length - 1)])}\n")
    for role in "qd":
        with (
            zipfile.ZipFile(root / f".{role}", "w") as archive,
            archive.open("embeddings.npy", "w", force_zip64=True) as member,
        ):
            header = {"descr": "<f4", "fortran_order": False, "shape": (samples, width)}
            np.lib.format.write_array_header_1_0(member, header)
            for first in range(0, samples, 10_000):
                rows = random.random((min(10_000, samples - first), width), np.float32) - 0.5
                member.write(rows.tobytes())
    os.sync()
    for hidden, name in (
        (".text", "v6_tokenize.txt"),
        (".q", "cal_v6_q.npz"),
        (".d", "cal_v6_d.npz"),
    ):
        os.replace(root / hidden, root / name)


def shard_bytes(seed, documents, mean_length=1000):
    """Documents of 200 to 1,800 tokens by default, as web text and code have."""
    random = np.random.default_rng(seed)
    return shard_of(random.integers(mean_length // 5, mean_length * 9 // 5, documents), random)


def shard_of(lengths, random):
    """Documents of these lengths, each with its separator."""
    ends = np.cumsum(lengths)
    tokens = random.integers(10, 50_000, ends[-1], np.uint16)
    tokens[ends - 1] = SEP
    return tokens.tobytes()


def sparse_root(path, shards):
    """Shards of 100 million tokens each, which are holes but for some documents at either end.

    The head is as long as the survey's first look. Zeros there would make it doubt the separator.
    They are not indexed, since reading terabytes of holes would take the better part of an hour.
    """
    root = Root(path).configure(val=SPARSE_VAL, shards={"index": False})
    for number in range(shards):
        with open(root / "tokenized" / f"part{number % 10}__{number:05}.bin", "wb") as file:
            file.write(shard_bytes(number, 200, mean_length=100))
            tail = shard_bytes(number, 4, mean_length=100)
            file.seek(200_000_000 - len(tail))
            file.write(tail)
    os.sync()
    return root


def bind_tcp(root):
    """Give the root's daemon a loopback endpoint, and return that."""
    endpoint = f"tcp://127.0.0.1:{free_port()}"
    root.configure(server={"bind": [endpoint]})
    return endpoint

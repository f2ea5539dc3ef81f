"""The roots that each release is asked to build, and the stream states that it saves in them.

Each function fills an empty root, runs the release on it, and returns what to store beside the
files. Under `streams` are the streams whose batches the recorder then reads.
"""

import shutil
from contextlib import contextmanager
from itertools import islice

import numpy as np

from tests.stored.results import fetched, in_service, open_stream
from tests.support import shards, tokenizers
from tests.support.daemon import serving, until
from tests.support.root import Root, SampleSet, documents, flat

TOKENS = {"kind": "tokens", "seq_len": 16, "batch_size": 3, "refresh_windows": 24}
TOKENS |= {"seed": 3, "epochs": 2}
CALIBRATION = {"kind": "calibration", "sets": ["v7", "v6"], "batch_tokens": 200, "sort_window": 25}
CALIBRATION |= {"pad_to_multiple": 4, "seed": 3, "epochs": 2}
VALIDATION = {"kind": "validation", "seq_len": 8, "batch_size": 2}
PLAIN = {"tokens": TOKENS, "calibration": CALIBRATION, "validation": VALIDATION}
OUTPUTS = "val.bin", "val.json", "tokenizer.bpe.bin"


def configure(root):
    """Nothing in the state folder expires, however long after the recording the tests run."""
    return root.configure(
        server={"retention_days": 100_000},
        watch={"settle_seconds": 0, "rescan_seconds": 0.5},
        val={"docs_per_source": 3},
        bpe={"special_tokens": ["<THINK>", "<HALT>"]},
    )


def add_sets(root, seed=0):
    root.calibration("v6", seed=seed + 6, samples=40 + seed)
    root.calibration("v7", seed=seed + 7, samples=30 + seed)


def add_every_input(root):
    """Two sets, a shard of each format, and a tokenizer."""
    add_sets(root)
    writers = shards.raw, shards.llmc, shards.npy, shards.megatron, shards.datatrove
    for seed, write in enumerate(writers):
        files = write(documents(seed, 20))
        shards.put(root, {f"{write.__name__}/{name}": data for name, data in files.items()})
    tokenizers.save(root, tokenizers.byte_level())
    return root


def add_named_shards(root, *names):
    for seed, name in enumerate(names):
        root.shard(name, documents(seed, 30))
    return root


@contextmanager
def changing(daemon, *parts):
    """After the block, wait until those parts of `in_service` are new."""
    before = in_service(daemon)
    yield
    until(lambda: all(in_service(daemon)[part] != before[part] for part in parts))
    daemon.settle()


def land_more(daemon, shard):
    with changing(daemon, "val", "corpus"):
        daemon.root.shard(shard, documents(20, 20))
    before = in_service(daemon)["sets"]
    add_sets(daemon.root, seed=5)
    until(lambda: all(now != before[name] for name, now in in_service(daemon)["sets"].items()))
    daemon.settle()


def after(client, stream, steps):
    """`stream` with the state that it has after that many steps."""
    with open_stream(client, **stream) as reading:
        assert len(list(islice(reading, steps))) == steps
        return {**stream, "state": reading.state_dict(), "allow": None}


def at_second_epoch(client, stream):
    with open_stream(client, **stream) as reading:
        while reading.epoch == 0:
            next(reading)
        return {**stream, "state": reading.state_dict()}


def in_run(stream, run):
    """`stream` as the first of a run's two ranks."""
    return {**stream, "run": run, "rank": 0, "world_size": 2}


def on_all_ranks(streams):
    """Each stream on one rank, and each stream of a run also on all of three ranks."""
    shares = [(0, 1), (0, 3), (1, 3), (2, 3)]
    return {
        f"{name}, rank {rank} of {ranks}": {**stream, "rank": rank, "world_size": ranks}
        for name, stream in streams.items()
        for rank, ranks in (shares if "run" in stream else shares[:1])
    }


def plain_runs(root):
    """Two versions of every input, and streams with default settings that began on the first."""
    streams = {}
    with serving(add_every_input(configure(root))) as daemon:
        client = daemon.client
        for kind, stream in PLAIN.items():
            finished = in_run(stream, "finished")
            list(open_stream(client, **finished))
            streams |= {
                f"{kind}, new": stream,
                f"{kind}, new run": in_run(stream, "new"),
                f"{kind}, with no run": after(client, stream, 2),
                f"{kind}, replayed": finished,
                f"{kind}, within its pins": after(client, finished, 2),
                f"{kind}, at its last pin": after(client, in_run(stream, "stopped"), 2),
            }
            name = next(open_stream(client, **stream)).info.snapshot
            key = "version" if kind == "validation" else "snapshot"
            streams[f"{kind}, by snapshot"] = {**stream, key: name}
        for kind in ("tokens", "calibration"):
            stream = in_run(PLAIN[kind], "one epoch")
            streams[f"{kind}, at an epoch's start"] = at_second_epoch(client, stream)
        streams["tokens, at a round's start"] = after(client, in_run(TOKENS, "one round"), 4)
        streams["tokens, in a later round"] = after(client, in_run(TOKENS, "three rounds"), 9)
        earlier = {name: fetched(client, name) for name in OUTPUTS}

        land_more(daemon, "late.bin")
        with changing(daemon, "bpe"):
            tokenizers.save(root, tokenizers.byte_level("quite another text"))
    return {"streams": on_all_ranks(streams), "earlier": earlier}


def mixed_runs(root):
    """Streams with mixtures and settings of their own, and with changes under `allow=`."""
    add_sets(configure(root))
    add_named_shards(root, "web__0.bin", "web__1.bin", "code__0.bin", "math__0.bin")
    mixture = {**TOKENS, "mix": {"web__*": 3, "code__*": 1}}
    staged = {**TOKENS, "mix": [[0, mixture["mix"]], [500, {"web__*": 1, "math__*": 1}]]}
    weighted = {**CALIBRATION, "sets": {"v6": 3, "v7": 1}}
    framed = {**CALIBRATION, "dim": 8, "query_prefix": [2, 9], "doc_prefix": [2], "max_length": 24}
    saved_after = {
        "a mixture in its second stage": (staged, 7),
        "a mixture in its first stage": (staged, 2),
        "a mixture that drops": ({**mixture, "exhausted": "drop"}, 5),
        "a mixture that stops": ({**mixture, "exhausted": "stop"}, 5),
        "tokens with documents": ({**TOKENS, "documents": True}, 5),
        "validation with documents": ({**VALIDATION, "documents": True}, 2),
        "weighted sets": (weighted, 2),
        "sets with their own framing": (framed, 2),
        "the training side of sets": ({**CALIBRATION, "holdout": 0.25}, 2),
    }
    changes = {
        "another mix": (mixture, {"mix": {"web__*": 1, "math__*": 2}, "allow": ["mix"]}),
        "a first mix": (TOKENS, {"mix": mixture["mix"], "allow": ["mix"]}),
        "another batch size": (TOKENS, {"batch_size": 2, "allow": ["batch_size"]}),
        "other weights of sets": (weighted, {"sets": {"v6": 1, "v7": 2}, "allow": ["mix"]}),
        "another budget": (CALIBRATION, {"batch_tokens": 120, "allow": ["batch_tokens"]}),
    }
    streams = {}
    with serving(root) as daemon:
        client = daemon.client
        for name, (stream, steps) in saved_after.items():
            streams[name] = after(client, in_run(stream, name), steps)
        for name, stream in {"a mixture": mixture, "weighted sets": weighted}.items():
            streams[f"{name} at an epoch's start"] = at_second_epoch(client, in_run(stream, "once"))
        for name, (stream, change) in changes.items():
            changed = after(client, in_run(stream, name), 2) | change
            streams[f"before {name}"] = changed
            streams[f"after {name}"] = after(client, changed, 1)
        land_more(daemon, "web__2.bin")
    return {"streams": on_all_ranks(streams)}


def renamed_shard(root):
    """Streams that have followed a shard to its new name."""
    add_named_shards(configure(root), "web__0.bin", "web__1.bin", "code__0.bin")
    streams = {"tokens": TOKENS, "a mixture": {**TOKENS, "mix": {"web__*": 3, "code__*": 1}}}
    with serving(root) as daemon:
        client = daemon.client
        before = {name: after(client, in_run(one, name), 4) for name, one in streams.items()}
        with changing(daemon, "corpus", "val"):
            (root / "tokenized/web__0.bin").rename(root / "tokenized/web__9.bin")
        streams = {f"{name} after a rename": after(client, one, 2) for name, one in before.items()}
    streams |= {f"{name} before a rename": one for name, one in before.items()}
    return {"streams": on_all_ranks(streams)}


def lowered_holdout(root):
    """Streams and a validation pin from when `[val]` held out more than it does now."""
    configure(root).configure(val={"docs_per_source": 6})
    with serving(add_named_shards(root, "a.bin", "b.bin")) as daemon:
        client = daemon.client
        streams = {
            "tokens before the change": after(client, in_run(TOKENS, "job"), 2),
            "validation": after(client, in_run(VALIDATION, "validated"), 2),
            "tokens of a run that has validated": in_run(TOKENS, "validated"),
        }
        with changing(daemon, "corpus", "val"):
            root.configure(val={"docs_per_source": 1})
            daemon.reload()
        streams["tokens after the change"] = after(client, streams["tokens before the change"], 4)
        later = at_second_epoch(client, streams["tokens after the change"])
        streams["tokens in the epoch after the change"] = after(client, later, 1)
    return {"streams": on_all_ranks(streams)}


def jobs_with(level, daemon):
    return {one["job"] for one in daemon.status()["problems"] if one["level"] == level}


def bad_inputs(root):
    """Inputs that turned bad or went, and no outputs: only the state folder has the last builds."""
    configure(root).configure(calibration={"partial_wait_seconds": 0})
    with serving(add_every_input(root)) as daemon:
        root.land("v6_tokenize.txt", b"2 30\n")
        root.land("tokenized/raw/a.bin", b"odd")
        root.land("tokenizer/tokenizer.json", b"{")
        for file in ("v7_tokenize.txt", "cal_v7_q.npz", "cal_v7_d.npz"):
            (root / file).unlink()
        until(lambda: jobs_with("error", daemon) >= {"val", "bpe", "calibration"})
        until(lambda: "calibration" in jobs_with("warning", daemon))
        daemon.settle()
    for name in OUTPUTS:
        (root / name).unlink()
    return {"streams": {"calibration": CALIBRATION, "validation": VALIDATION}}


def unmounted_shards(root):
    """The folder of shards is gone, and so is val.bin."""
    with serving(add_named_shards(configure(root), "a.bin", "b.bin")):
        pass
    shutil.rmtree(root / "tokenized")
    with serving(root) as daemon:
        assert "val" in jobs_with("warning", daemon)
    (root / "val.bin").unlink()
    return {"streams": {"validation": VALIDATION}}


def other_settings(root):
    """The keys that decide an output or a batch are not at their defaults."""
    configure(root).configure(
        server={"state_dir": "state", "socket": "feed.sock"},
        shards={"dir": "corpus", "dtype": "uint32", "separator": 3, "separator_position": "before"},
        val={
            "path": "held.bin",
            "sources": ["web__*", "code__*"],
            "exclude": "code__1.bin",
            "docs_per_source": 5,
            "group_by": "^(.+?)__",
            "format": "llmc",
        },
        bpe={
            "source": "words/tokenizer.json",
            "path": "table.bin",
            "special_tokens": ["<ONE>"],
            "entries": "bytes",
        },
        calibration={"dir": "sets", "dim": 8, "query_prefix": [9, 10, 11], "doc_prefix": 12}
        | {"bos": 5, "eos": 13, "pad": 14},
    )
    for seed, name in enumerate(["web__0", "web__1", "code__0", "code__1", "other"]):
        tokens = [3, *flat(documents(seed, 24), separator=3)[:-1]]
        root.land(f"corpus/{name}.bin", np.array(tokens, "<u4").tobytes())
    root.land("words/tokenizer.json", tokenizers.byte_level().to_str().encode())
    for seed, name in enumerate(["v6", "v7"]):
        data = SampleSet.make(seed, samples=40)
        data.lines = [[5, *line[1:]] for line in data.lines]
        Root(root / "sets").calibration(name, data)
    with serving(root) as daemon:
        streams = {kind: after(daemon.client, stream, 2) for kind, stream in PLAIN.items()}
    return {"streams": streams | {f"{kind}, new": stream for kind, stream in PLAIN.items()}}

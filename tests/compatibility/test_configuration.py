"""Every released key of shardfeed.toml is taken, and does what it did."""

import grp
import os
import stat

import numpy as np
import pytest

from tests.compatibility.comparing import lost
from tests.compatibility.roots import STREAMS, metrics, outputs
from tests.compatibility.running import batches, command, serving, train
from tests.support import tokenizers
from tests.support.daemon import free_port, until
from tests.support.root import Root, SampleSet, documents, flat

pytestmark = pytest.mark.slow


def every_key():
    """With values that are not the defaults, so that a key which is ignored shows."""
    return {
        "server": {
            "bind": f"tcp://127.0.0.1:{free_port()}",
            "state_dir": "state",
            "retention_days": 1.5,
            "socket": "feed.sock",
            "socket_mode": "0600",
            "socket_group": grp.getgrgid(os.getgid()).gr_name,
            "metrics": f"127.0.0.1:{free_port()}",
            "secret_key": "keys/server.key_secret",
            "allowed_keys": "allowed",
            "curve_on_loopback": True,
            "insecure": True,
            "feeders": 1,
            "hang_seconds": 60,
        },
        "watch": {"settle_seconds": 0, "rescan_seconds": 1},
        "shards": {
            "dir": "corpus",
            "dtype": "uint32",
            "separator": 3,
            "separator_position": "before",
            "allow_zero_tail": True,
        },
        "val": {
            "path": "held.bin",
            "sources": ["web__*", "code__*"],
            "exclude": "code__1.bin",
            "docs_per_source": 15,
            "group_by": "^(.+?)__",
            "format": "llmc",
        },
        "bpe": {
            "source": "words/tokenizer.json",
            "path": "table.bin",
            "special_tokens": ["<ONE>"],
            "entries": "bytes",
        },
        "calibration": {
            "dir": "sets",
            "dim": 8,
            "query_prefix": [9, 10, 11],
            "doc_prefix": 12,
            "bos": 5,
            "eos": 13,
            "pad": 14,
            "partial_wait_seconds": 5,
        },
    }


def fill_to_match(root):
    for seed, name in enumerate(["web__0", "web__1", "code__0", "code__1", "other"]):
        tokens = np.array(flat(documents(seed, 12 + 4 * seed), separator=3), "<u4")
        root.land(f"corpus/{name}.bin", tokens.tobytes())
    root.land("words/tokenizer.json", tokenizers.byte_level().to_str().encode())
    for seed, name in enumerate(["v6", "v7"]):
        data = SampleSet.make(seed, samples=40)
        data.lines = [[5, *line[1:]] for line in data.lines]
        Root(root / "sets").calibration(name, data)


def test_every_released_key_is_set_here(offered):
    ours = every_key()
    for section, defaults in offered["config"].items():
        assert [key for key in defaults if ours[section].get(key) in (None, defaults[key])] == []


def test_the_released_defaults_may_be_written_out(sides, offered, tmp_path):
    root = Root(tmp_path)
    for section, defaults in offered["config"].items():
        root.configure(**{section: {k: v for k, v in defaults.items() if v is not None}})
    result = command(sides["new"], "build", root)
    assert result.returncode == 0, result.stderr


def test_every_key_does_what_it_did(sides, tmp_path):
    statuses, seen = {}, {}
    for name, side in sides.items():
        config = every_key()
        root = Root(tmp_path / name).configure(**config)
        fill_to_match(root)
        for key in ("keys/server", "allowed/trainer"):
            command(sides["old"], "keygen", root / key)
        keys = {
            "server_key": root / "keys/server.key",
            "secret_key": root / "allowed/trainer.key_secret",
        }
        with serving(side, root) as daemon:
            statuses[name] = daemon.status()
            until(lambda root=root: metrics(root), what="metrics")
            seen[name] = {
                "health check": command(side, "status", root).returncode,
                "feeders": len(daemon.workers("feeder")),
                "socket": stat.filemode((root / "feed.sock").stat().st_mode),
                "state": [(root / folder).is_dir() for folder in ("state", ".shardfeed")],
                "outputs": outputs(root, ["held.bin", "held.json", "table.bin"]),
                **{
                    client: batches(train(sides[client], config["server"]["bind"], STREAMS, **keys))
                    for client in sides
                },
            }
    assert statuses["old"]["healthy"]
    assert lost(statuses["old"], statuses["new"]) == []
    assert seen["new"] == seen["old"]
    assert seen["new"]["new"] == seen["old"]["old"]

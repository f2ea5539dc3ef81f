"""`shardfeed demo`: the whole path from files to a trainer, on made-up data, with no network."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from shardfeed.clients.client import Client
from shardfeed.clients.events import Event
from shardfeed.daemon.problems import ProblemError

_WORDS = "the a shard token batch trainer daemon lands reads waits keeps every new old whole epoch"
_SPECIAL = ["<pad>", "<eos>", "<bos>", "<unk>", "<sep>", "<mask>", "<query>", "<doc>"]
_SAMPLES = 2000


class _SampleRoot:
    """A data root with a small tokenizer, in which made-up shards and sets can land."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._random = np.random.default_rng(0)
        self._tokenizer = tokenizer = Tokenizer(models.BPE())
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        trainer = trainers.BpeTrainer(
            special_tokens=_SPECIAL, initial_alphabet=alphabet, show_progress=False
        )
        tokenizer.train_from_iterator([_WORDS], trainer)
        for folder in ("tokenizer", "tokenized"):
            (path / folder).mkdir()
        tokenizer.save(str(path / "tokenizer" / "tokenizer.json"))

    def land_shard(self, name: str) -> None:
        tokens = [
            token for ids in self._texts(400, 200) for token in [*ids, _SPECIAL.index("<sep>")]
        ]
        np.array(tokens, "<u2").tofile(self.path / "tokenized" / name)

    def land_set(self, name: str) -> None:
        lines = (
            " ".join(map(str, [_SPECIAL.index("<bos>"), *ids])) for ids in self._texts(_SAMPLES, 80)
        )
        (self.path / f"{name}_tokenize.txt").write_text("\n".join(lines) + "\n")
        for role in "qd":
            embeddings = self._random.standard_normal((_SAMPLES, 768), np.float32)
            np.savez(self.path / f"cal_{name}_{role}.npz", embeddings=embeddings)

    def _texts(self, count: int, longest: int) -> Iterator[list[int]]:
        for length in self._random.integers(3, longest, count):
            yield self._tokenizer.encode(" ".join(self._random.choice(_WORDS.split(), length))).ids


def run_demo() -> None:
    with tempfile.TemporaryDirectory(prefix="shardfeed-demo-") as folder:
        root = _SampleRoot(Path(folder))
        root.land_shard("news.bin")
        root.land_shard("code.bin")
        root.land_set("v6")
        print(f"1. Made {folder}: two shards, a tokenizer and the calibration set v6.")
        with _daemon(root.path), Client(root.path) as client:
            print("2. Started `shardfeed serve` on it. It builds:")
            events = client.events()
            _show_events(events, {"val", "bpe", "encoder", "calibration"})
            print(f"   {_val_summary(root.path)}")
            _train(client)
            print("4. Landed a third shard, wiki.bin. With no restart:")
            root.land_shard("wiki.bin")
            _show_events(events, {"val"})
            print(f"   {_val_summary(root.path)}")
    print("Done. For your own data, run `shardfeed serve ROOT`.")


@contextmanager
def _daemon(root: Path) -> Iterator[None]:
    command = [sys.executable, "-P", "-m", "shardfeed", "serve", str(root)]
    with tempfile.TemporaryFile("w+") as log, subprocess.Popen(command, stderr=log) as daemon:
        try:
            yield
        except Exception:
            log.seek(0)
            print(log.read(), file=sys.stderr)
            raise
        finally:
            daemon.terminate()


def _show_events(events: Iterator[Event], kinds: set[str]) -> None:
    """Print the next event of each of these kinds, as it comes."""
    while kinds:
        event = next(events)
        if event.level == "error":
            raise ProblemError(event.name, "the demo's build failed", "See the daemon's log above")
        if event.type in kinds:
            kinds = kinds - {event.type}
            print(f"   {event.type}: {event.name} is at version {event.version}", flush=True)


def _train(client: Client) -> None:
    stream = client.calibration("v6", rank=0, world_size=1)
    first = next(stream)
    shapes = ", ".join(f"{name} {array.shape}" for name, array in first.items())
    print(f"3. Subscribed to v6. The first batch: {shapes}.")
    resumed = client.calibration("v6", rank=0, world_size=1)
    resumed.load_state_dict(stream.state_dict())
    rows = np.concatenate([first["idx"], *(batch["idx"] for batch in resumed)])
    print(
        f"   Saved the state, and read the rest in a new stream: {len(rows):,} rows in all, "
        f"{len(set(rows.tolist())):,} of the {_SAMPLES:,} samples."
    )


def _val_summary(root: Path) -> str:
    manifest = json.loads((root / "val.json").read_bytes())
    names = ", ".join(source["name"] for source in manifest["sources"])
    return f"val.bin holds {manifest['documents']} documents from {names}."

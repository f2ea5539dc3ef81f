"""`shardfeed demo`: the whole path from text to a trainer, on made-up data, with no network."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from shardfeed.clients.batch import Batch
from shardfeed.clients.client import Client
from shardfeed.clients.events import Event
from shardfeed.daemon.problems import ProblemError

_WORDS = "the a shard token batch trainer daemon lands reads waits keeps every new old whole epoch"
_SAMPLES = 2000
_CONFIG = """\
[shards]
separator = 0

[val]
group_by = '^([^/]+)/'
docs_per_source = 10
"""
_WHAT_IS_BUILT = {
    "val": "the validation documents",
    "bpe": "the tokenizer's table of merges",
    "encoder": "the whole tokenizer, for C",
    "calibration": "a set of texts with a teacher's embeddings",
}


class _SampleRoot:
    """A data root with a small tokenizer, in which made-up text and sets can land."""

    def __init__(self, path: Path) -> None:
        self.path, self._random = path, np.random.default_rng(0)
        tokenizer = Tokenizer(models.BPE())
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        trainer = trainers.BpeTrainer(
            special_tokens=["<eos>"], initial_alphabet=alphabet, show_progress=False
        )
        tokenizer.train_from_iterator([_WORDS], trainer)
        (path / "tokenizer").mkdir()
        tokenizer.save(str(path / "tokenizer" / "tokenizer.json"))
        (path / "shardfeed.toml").write_text(_CONFIG)

    def land_text(self, source: str) -> None:
        self._write_texts(self.path / "text" / source / "part-0.jsonl", 400)

    def land_set(self, name: str) -> None:
        self._write_texts(texts := self.path / "sets" / name / "part-0.jsonl", _SAMPLES)
        np.save(
            texts.with_suffix(".npy"), self._random.standard_normal((_SAMPLES, 384), np.float32)
        )

    def _write_texts(self, path: Path, count: int) -> None:
        lengths = self._random.integers(3, 100, count)
        texts = (" ".join(self._random.choice(_WORDS.split(), length)) for length in lengths)
        path.parent.mkdir(parents=True)
        path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))


def run_demo() -> None:
    with tempfile.TemporaryDirectory(prefix="shardfeed-demo-") as folder:
        root = _SampleRoot(Path(folder))
        root.land_text("news")
        root.land_text("code")
        root.land_set("teacher")
        print(f"1. Made {folder}: text/news, text/code, sets/teacher and a tokenizer.")
        with _daemon(root.path), Client(root.path, timeout=120) as client:
            print(
                "2. Started `shardfeed serve` on it. It tokenizes the text, and builds:", flush=True
            )
            events = client.events()
            _show_events(events, set(_WHAT_IS_BUILT))
            _train(client)
            print(f"   {_val_summary(root.path)}")
            print("5. Added more text, in text/wiki. With no restart:", flush=True)
            root.land_text("wiki")
            while "wiki" not in _val_summary(root.path):
                _show_events(events, {"val"})
            print(f"   {_val_summary(root.path)}")
    print("Done. For your own data, run `shardfeed init ROOT --tokenizer hf:NAME`.")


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
            print(
                f"   {event.name}, {_WHAT_IS_BUILT[event.type]}: version {event.version[:8]}",
                flush=True,
            )


def _train(client: Client) -> None:
    stream = client.calibration("teacher", rank=0, world_size=1)
    first = next(stream)
    print(f"3. Read a batch of the set: {_shapes(first)}.")
    resumed = client.calibration("teacher", rank=0, world_size=1)
    resumed.load_state_dict(stream.state_dict())
    rows = np.concatenate([first["idx"], *(batch["idx"] for batch in resumed)])
    print(
        f"   Saved the state, and read the rest in a new stream: {len(rows):,} rows in all, "
        f"{len(set(rows.tolist())):,} of the {_SAMPLES:,} samples."
    )
    mixture = client.tokens(256, 8, pack=True, mix={"news": 3, "code": 1}, rank=0, world_size=1)
    print(f"4. Read a batch of packed documents, from both sources: {_shapes(next(mixture))}.")


def _shapes(batch: Batch) -> str:
    return ", ".join(f"{name} {array.shape}" for name, array in batch.items())


def _val_summary(root: Path) -> str:
    manifest = json.loads((root / "val.json").read_bytes())
    names = ", ".join(source["name"] for source in manifest["sources"])
    return f"val.bin holds {manifest['documents']} documents from {names}."

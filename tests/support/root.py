"""Data roots for tests, and plain statements of what the right outputs are."""

import json
import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np

SEP, BOS, EOS, PAD = 4, 2, 1, 0
QUICK_WATCH = {"settle_seconds": 0.05, "rescan_seconds": 0.5}
"""The `[watch]` settings under which a test does not wait long for its files."""


def documents(seed, count=8, longest=40, vocabulary=50_000):
    random = np.random.default_rng(seed)
    return [random.integers(20, vocabulary, n).tolist() for n in random.integers(1, longest, count)]


def flat(docs, separator=SEP):
    return [token for doc in docs for token in (*doc, separator)]


def val_of(*sources, per_source=100, dtype="<u2"):
    return np.array(
        [token for docs in sources for token in flat(docs[:per_source])], dtype
    ).tobytes()


@dataclass
class SampleSet:
    lines: list
    queries: np.ndarray
    docs: np.ndarray

    @classmethod
    def make(cls, seed=0, samples=200, width=12, longest=60):
        random = np.random.default_rng(seed)
        lines = [[BOS, *doc] for doc in documents(seed, samples, longest, 262_144)]
        return cls(lines, *random.standard_normal((2, samples, width), np.float32))

    @property
    def text(self):
        return "".join(" ".join(map(str, line)) + "\n" for line in self.lines)

    def row(self, index, is_query, dim=640, prefixes=((2, 7), (2, 6))):
        """The tokens and the embedding that the original loader gives for one sample."""
        line = self.lines[index]
        text = line[1:] if line[:1] == [BOS] else line
        teacher = (self.queries if is_query else self.docs)[index : index + 1, :dim]
        unit = teacher / np.linalg.norm(teacher, axis=1, keepdims=True)
        return [*prefixes[int(is_query)], *text, EOS], unit[0].astype(np.float32)


class Root:
    def __init__(self, path):
        self.path = Path(path)
        (self.path / "tokenized").mkdir(parents=True, exist_ok=True)
        self.sections = {}

    def __fspath__(self):
        return str(self.path)

    __str__ = __fspath__

    def __truediv__(self, name):
        return self.path / name

    def configure(self, **sections):
        for name, keys in sections.items():
            self.sections.setdefault(name, {}).update(keys)
        lines = [
            f"{name}.{key} = {json.dumps(value, ensure_ascii=False)}\n"
            for name, keys in self.sections.items()
            for key, value in keys.items()
        ]
        self.land("shardfeed.toml", "".join(lines).encode())
        return self

    def land(self, name, data):
        """Put a file in place whole, as a careful writer does."""
        path = self.path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary = path.with_name(".landing")
        temporary.write_bytes(data)
        os.replace(temporary, path)
        return path

    def shard(self, name, docs, dtype="<u2"):
        self.land(f"tokenized/{name}", np.array(flat(docs), dtype).tobytes())
        return docs

    def numbered_shard(self, name, number, tokens, every=50):
        """uint32 tokens that say where they are: number * 100,000 + 100 + position."""
        ids = np.arange(tokens, dtype="<u4") + number * 100_000 + 100
        ids[every - 1 :: every] = SEP
        self.land(f"tokenized/{name}", ids.tobytes())
        return ids

    def calibration(self, name="v6", data=None, **how):
        data = data or SampleSet.make(**how)
        self.land(f"{name}_tokenize.txt", data.text.encode())
        for role, array in (("q", data.queries), ("d", data.docs)):
            np.savez(self.path / ".landing.npz", embeddings=array)
            os.replace(self.path / ".landing.npz", self.path / f"cal_{name}_{role}.npz")
        return data

    @property
    def val(self):
        try:
            return (self.path / "val.bin").read_bytes()
        except FileNotFoundError:
            return None

    @property
    def manifest(self):
        return json.loads((self.path / "val.json").read_bytes())

    def pin_files(self):
        return sorted(self.path.glob(".shardfeed/pins/*"))

    def stored(self, kind):
        return sorted((self.path / ".shardfeed" / "store" / kind).glob("*"))

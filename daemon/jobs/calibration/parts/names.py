"""Which files in the folder of sets make up which part. The watcher imports this, so it stays light."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from shardfeed.daemon.jobs.records.names import (
    ARROW,
    JSON_LINES,
    NPY,
    PARQUET,
    SAFETENSORS,
    may_hold_data,
    type_of,
)

SETS_FOLDER = "sets"


class Part(NamedTuple):
    """The files of one part, by their paths in the folder of sets. A whole one has one file of texts."""

    stem: str
    texts: tuple[str, ...]
    matrices: tuple[str, ...]

    @property
    def name(self) -> str:
        return (*self.matrices, *self.texts)[0]

    @property
    def files(self) -> tuple[str, ...]:
        return *self.texts, *self.matrices

    @property
    def is_ambiguous(self) -> bool:
        return len(self.texts) > 1 or len(self.matrices) > 1

    @property
    def missing(self) -> str | None:
        """The name of a file that would complete the part, if it plainly lacks one."""
        if not self.texts:
            return f"{self.stem}.jsonl"
        return f"{self.stem}.npy" if not self.matrices and _kind(self.name) == JSON_LINES else None


def is_part_file(name: str) -> bool:
    """Return whether this path in the folder of sets can be a part's. A `.json` file is taken for notes."""
    if "/" not in name or not may_hold_data(name) or (file_type := type_of(name)) is None:
        return False
    if file_type.kind == JSON_LINES:
        return name[len(file_type.stem) :].lower().split(".")[1] != "json"
    return file_type.kind in (PARQUET, ARROW, NPY, SAFETENSORS)


def set_of(file: str) -> str:
    return file.partition("/")[0]


def stem_of(file: str) -> str:
    file_type = type_of(file)
    assert file_type is not None
    return file_type.stem


def parts_by_set(files: Iterable[str]) -> dict[str, list[Part]]:
    """Return each set's parts, in the order of their names."""
    by_stem: defaultdict[str, list[str]] = defaultdict(list)
    for file in sorted(files):
        by_stem[stem_of(file)].append(file)
    sets: defaultdict[str, list[Part]] = defaultdict(list)
    for stem, own in by_stem.items():
        matrices = tuple(file for file in own if _kind(file) in (NPY, SAFETENSORS))
        texts = tuple(file for file in own if file not in matrices)
        if matrices:
            sets[set_of(stem)].append(Part(stem, texts, matrices))
        else:
            sets[set_of(stem)] += [Part(stem, (file,), ()) for file in texts]
    return dict(sets)


def _kind(file: str) -> str | None:
    return file_type.kind if (file_type := type_of(file)) else None

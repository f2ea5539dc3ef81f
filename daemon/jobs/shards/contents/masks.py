"""Loss masks: the files that say, for each token of the shard beside them, whether it is trained on.

shard                     mask                            each entry
any NAME                  NAME.loss                       a byte, 1 to train (datatrove)
token_ids_REST            labels_mask_REST                a byte, 1 to train (OLMo-core, open-instruct)
PREFIX_document.bin       PREFIX_label_document.bin       the token's id, or -100 (GPT-NeoX)
"""

import io
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from shardfeed.daemon.jobs.shards.contents.layout import ShardFile, ShardLayout
from shardfeed.daemon.jobs.shards.contents.lookalikes import IGNORED_LABEL
from shardfeed.daemon.npy import MAGIC, read_npy_header
from shardfeed.daemon.problems import InputChangedError, InputError, Problem, error
from shardfeed.protocol.streams.documents import Flags

_DATATROVE = ".loss"
_OLMO_SHARD, _OLMO_MASK = "token_ids_", "labels_mask_"
_NEOX_SHARD, _NEOX_MASK = "_document.bin", "_label_document.bin"
_MASK_NAME = re.compile(rf"(^|/){_OLMO_MASK}[^/]*$|({re.escape(_NEOX_MASK)}|\{_DATATROVE})$")
_SAMPLES, _SAMPLE_TOKENS = 16, 1 << 12
_REMEDY = "Put the mask that was written with this shard beside it"


def mask_names(shard: str) -> tuple[str, ...]:
    """Return the names that a shard's mask can have."""
    folder, slash, base = shard.rpartition("/")
    names = [shard + _DATATROVE]
    if base.startswith(_OLMO_SHARD):
        names.append(folder + slash + _OLMO_MASK + base.removeprefix(_OLMO_SHARD))
    if shard.endswith(_NEOX_SHARD) and not shard.endswith(_NEOX_MASK):
        names.append(shard.removesuffix(_NEOX_SHARD) + _NEOX_MASK)
    return tuple(names)


def is_mask_name(name: str) -> bool:
    return bool(_MASK_NAME.search(name))


def mask_indexed_by(name: str) -> str | None:
    """Return the name of the mask that this file is the index of, if it is named like such an index."""
    mask = name.removesuffix(".idx") + ".bin"
    return mask if name.endswith(".idx") and mask.endswith(_NEOX_MASK) else None


def orphaned_mask_error(path: Path) -> Problem:
    if mask := mask_indexed_by(path.name):
        cause = f"it is the index of the loss mask {mask}, which is missing"
        return error(path, cause, "Land the mask, or list this file in shards.exclude")
    return error(
        path,
        "it is a loss mask with no shard beside it, so it masks nothing",
        "Land its shard, or rename it: the mask of a shard NAME.bin is NAME.bin.loss. If it is not "
        "needed, list it in shards.exclude",
    )


@dataclass(frozen=True)
class LossMask:
    """The mask of an open shard."""

    file: ShardFile
    layout: ShardLayout
    path: Path
    start: int
    width: int
    """The bytes of each entry. Entries that are wider than one are labels."""

    def read(self, first: int, stop: int) -> Flags:
        """Return whether each of these tokens is trained on."""
        with open(self.path, "rb") as stream:
            stream.seek(self.start + first * self.width)
            data = stream.read(size := (stop - first) * self.width)
        if len(data) != size:
            raise InputChangedError
        values = np.frombuffer(data, f"<i{self.width}")
        if self.width == 1:
            is_trained, expected = values == 1, "0 nor 1"
            is_wrong = ~is_trained & (values != 0)
        else:
            is_trained = values == self.file.read(self.layout, first, stop).astype(values.dtype)
            is_wrong = ~is_trained & (values != IGNORED_LABEL)
            expected = f"{IGNORED_LABEL} nor the token in {self.file.path.name}"
        if is_wrong.any():
            at = int(is_wrong.argmax())
            cause = f"it holds {values[at]}, which is neither {expected}"
            raise InputError(self.path, cause, _REMEDY, f"token {first + at:,}")
        return np.asarray(is_trained)

    def is_seen_to_mask(self) -> bool:
        """Return whether a few samples of the mask leave out a token."""
        tokens = self.layout.tokens
        firsts = range(0, tokens, max(_SAMPLE_TOKENS, tokens // _SAMPLES))
        return not all(self.read(at, min(at + _SAMPLE_TOKENS, tokens)).all() for at in firsts)


def find_mask(file: ShardFile, layout: ShardLayout) -> LossMask | None:
    """Return the shard's mask, if it has one. Raise unless that has an entry for each token."""
    paths = [one for one in map(file.path.with_name, mask_names(file.path.name)) if _exists(one)]
    if not paths:
        return None
    if len(paths) > 1:
        cause = f"it has two loss masks, {paths[0].name} and {paths[1].name}"
        raise InputError(file.path, cause, "Remove one of them")
    path, (start, dtype) = paths[0], _header_of(paths[0])
    size = path.stat().st_size - start
    widths = (4, 2, 8) if path.name.endswith(_NEOX_MASK) else (1,)
    if dtype and dtype.itemsize not in widths:
        cause = f"this loss mask is an array of {dtype.name}, and not of one byte for each token"
        raise InputError(path, cause, "Save it again with astype(bool)")
    for width in widths:
        if size == layout.tokens * width:
            return LossMask(file, layout, path, start, width)
    raise InputError(
        path,
        f"this loss mask has {size // widths[0]:,} entries, and {file.path.name} has "
        f"{layout.tokens:,} tokens",
        f"{_REMEDY}, or check shards.dtype" if layout.assumed else _REMEDY,
    )


def _exists(path: Path) -> bool:
    # A shard's name may be so long that its mask's is not a possible one.
    return len(path.name.encode(errors="surrogateescape")) < 256 and path.is_file()


def _header_of(path: Path) -> tuple[int, np.dtype[np.generic] | None]:
    """Return the size and dtype of a mask's numpy header. OLMo's masks have none, despite their names."""
    with open(path, "rb") as file:
        stream = io.BytesIO(file.read(1 << 14))
    if not stream.getvalue().startswith(MAGIC):
        return 0, None
    try:
        dtype = read_npy_header(stream).dtype
    except ValueError as failure:
        raise InputError(path, str(failure), "Finish the copy, or save it again") from None
    return stream.tell(), dtype

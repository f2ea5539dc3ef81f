"""Tokens with no header, as nanoGPT writes them. The dtype comes from `shards.dtype`."""

import re

import numpy as np

from shardfeed.daemon.jobs.shards.contents.guesses import other_dtype, wrong_width_error
from shardfeed.daemon.jobs.shards.contents.layout import (
    Format,
    NotAShardError,
    ShardFile,
    ShardLayout,
)
from shardfeed.daemon.jobs.shards.contents.lookalikes import check_headerless
from shardfeed.daemon.problems import InputError

SHARD_SUFFIXES = (".bin", ".npy", ".ds")
_ARCHIVES = {b"\x1f\x8b\x08": "gzip", b"\x28\xb5\x2f\xfd": "zstd", b"\xfd7zXZ\0": "xz"}
_LFS_POINTER = b"version https://git-lfs"


def _recognise(file: ShardFile) -> ShardLayout:
    start = file.read_bytes(0, 4096)
    is_text = not re.search(rb"[\x00-\x08\x0e-\x1a]", start)
    if is_text and file.path.suffix.lower() not in SHARD_SUFFIXES:
        raise NotAShardError("plain text")
    if start.startswith(_LFS_POINTER):
        raise InputError(file.path, "it is a Git LFS pointer, not the shard", "Run `git lfs pull`")
    for magic, name in _ARCHIVES.items():
        if start.startswith(magic):
            raise InputError(file.path, f"it is compressed with {name}", "Unpack it")
    check_headerless(file)
    dtype = np.dtype(file.default_dtype).newbyteorder("<")
    if file.size % dtype.itemsize:
        if file.size % 2 == 0 and other_dtype(file, None) == "uint16":
            raise wrong_width_error(file, "uint16")
        raise InputError(
            file.path,
            f"it is cut short: {file.size:,} bytes are not a whole number of {dtype.name} tokens",
            "Finish or repeat the copy, or check shards.dtype; it is read again when it changes",
        )
    return ShardLayout("raw", dtype, 0, file.size // dtype.itemsize, assumed=True)


FORMAT = Format(priority=100, recognise=_recognise)

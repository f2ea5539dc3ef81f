"""llm.c and modded-nanogpt: tokens after a header that counts them."""

from dataclasses import replace

import numpy as np

from shardfeed.daemon.jobs.shards.contents.layout import (
    Format,
    NotAShardError,
    ShardFile,
    ShardLayout,
)
from shardfeed.daemon.problems import InputError
from shardfeed.protocol.llmc import FIELDS, HEADER_BYTES, MAGIC_AND_VERSION

# The magic numbers of llm.c's checkpoints, tokenizers and evaluation sets.
_OTHER_FILES = {20240522, 20240326, 20240803, 20240327, 20240527, 20240328}


def _recognise(file: ShardFile) -> ShardLayout | None:
    magic, version, tokens = FIELDS.unpack(
        file.read_bytes(0, FIELDS.size).ljust(FIELDS.size, b"\0")
    )
    if magic in _OTHER_FILES:
        raise NotAShardError("an llm.c file of another kind")
    for dtype, (known_magic, known_version) in MAGIC_AND_VERSION.items():
        if magic != known_magic:
            continue
        if file.size < HEADER_BYTES:
            raise file.cut_short_error(HEADER_BYTES, "an llm.c header")
        if version != known_version or tokens < 0:
            raise InputError(
                file.path,
                f"its llm.c header has version {version} and {tokens:,} tokens, where magic "
                f"{magic} goes with version {known_version}",
                "Write the shard again",
            )
        layout = file.layout_after_header(
            "llm.c", np.dtype(dtype).newbyteorder("<"), HEADER_BYTES, tokens
        )
        return replace(layout, puts_separators_before=True)
    return None


FORMAT = Format(priority=20, recognise=_recognise)

"""The corpus by source, for `status`. No I/O."""

from collections.abc import Sequence
from typing import Any

from shardfeed.daemon.jobs.shards.selection import source_names
from shardfeed.protocol.streams.tokens.shard import Shard


def by_source(shards: Sequence[Shard], group_by: str | None) -> list[dict[str, Any]]:
    """The largest first. `tokens` are those to train on."""
    rows: dict[str, dict[str, Any]] = {}
    names = source_names([shard.name for shard in shards], group_by)
    for name, shard in zip(names, shards, strict=True):
        row = rows.setdefault(name, {"name": name, "shards": 0, "tokens": 0, "held_out": 0})
        held_out = min(shard.held_out, shard.tokens)
        row["shards"] += 1
        row["tokens"] += shard.tokens - held_out
        row["held_out"] += held_out
    return sorted(rows.values(), key=lambda row: (-row["tokens"], row["name"]))

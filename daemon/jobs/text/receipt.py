"""The receipt of a shard that was made from text: `.NAME.bin.json`, beside the shard."""

import json
import os
from collections.abc import Collection
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import NamedTuple

from shardfeed.daemon.jobs.text.names import is_text_file, text_of
from shardfeed.daemon.jobs.tokenizer.root_tokenizer import Identity
from shardfeed.daemon.problems import InputError, Problem, error
from shardfeed.daemon.workers.heartbeat import Progress
from shardfeed.protocol.files import Audience, stamp_at, written_whole
from shardfeed.protocol.text import listed

RECEIPT_FORMAT = 1


@dataclass(frozen=True)
class Receipt:
    text_stamp: list[int]
    text_digest: str
    column: str | None
    separator: int
    tokenizer: str
    chat: str | None
    """The two digests of the tokenizer's identity. The second counts only if there are conversations."""
    documents: int
    skipped: int
    tokens: int
    files: dict[str, "MadeFile"]
    """The files that were made, by name. There are none if the text has no document."""
    replaced: list[str]
    """The digests of the files that these replace, so that after a crash either is known as shardfeed's."""

    def agrees_with(self, identity: Identity, separator: int) -> bool:
        """Return whether this tokenizer and separator would give the same ids."""
        is_same = (self.tokenizer, self.separator) == (identity.text, separator)
        return is_same and self.chat in (None, identity.chat)

    def write(self, shard: Path, audience: Audience) -> None:
        with written_whole(receipt_path(shard), durable=True, audience=audience) as file:
            file.write(json.dumps({"format": RECEIPT_FORMAT, **asdict(self)}).encode())


class MadeFile(NamedTuple):
    size: int
    mtime_ns: int
    digest: str


def receipt_path(shard: Path) -> Path:
    return shard.with_name(f".{shard.name}.json")


def read_receipt(shard: Path) -> Receipt | None:
    """Return the shard's receipt, or None if it has none that can be understood."""
    try:
        plain = json.loads(receipt_path(shard).read_bytes())
        if plain["format"] > RECEIPT_FORMAT:
            raise InputError(shard, "a later release of shardfeed made it", "Upgrade shardfeed")
        plain["files"] = {name: MadeFile(*file) for name, file in plain["files"].items()}
        return Receipt(**{field.name: plain[field.name] for field in fields(Receipt)})
    except (FileNotFoundError, ValueError, LookupError, TypeError, AttributeError):
        return None


def receipt_of_shard(shard: Path) -> Receipt | None:
    """Return the receipt, if the shard is there and, going by its size, was made from text."""
    if not is_text_file(text_of(shard.name) or "") or (receipt := read_receipt(shard)) is None:
        return None
    made, stamp = receipt.files.get(shard.name), stamp_at(shard)
    return receipt if made and stamp and stamp.size == made.size else None


def find_stale_shards(
    progress: Progress, folder: Path, shards: Collection[str], identity: Identity, separator: int
) -> tuple[str, ...]:
    """Return those of the shards that were made from text, and would now get other ids. This is a task."""
    progress.begin("the shards' receipts", len(shards))
    stale = []
    for name in sorted(shards):
        if (receipt := receipt_of_shard(folder / name)) and not receipt.agrees_with(
            identity, separator
        ):
            stale.append(name)
        progress.advance(1)
    return tuple(stale)


def stale_shards_error(
    source: os.PathLike[str] | str, stale: Collection[str], texts: Collection[str]
) -> Problem:
    """Return the error for shards of another tokenizer. `texts` are the text files that are there now."""
    remedy = "Put it back, or run `shardfeed tokenize --again ROOT` to make them anew"
    if orphans := [name for name in stale if text_of(name) not in texts]:
        remedy += f". First put back the text of {listed(orphans)}, or remove those shards"
    return error(
        source,
        f"this tokenizer, with shards.separator, would give other ids than {listed(stale)} were made "
        "with, so no more shards are made",
        remedy,
    )

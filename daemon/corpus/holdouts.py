"""What is kept from training, because validation has it. All of that is decided here.

**By content**, a stream leaves out each copy of the documents that `HeldOutDocuments` stands for: those of
its snapshot's version of val.bin, and those of the reserved shards.

**By position**, it leaves out the tokens at the head of each shard. The survey of a shard holds out the
documents that `[val]` takes from it today. The first five rules below can only raise that number. The
last keeps it fixed within an epoch.

| A shard that                              | holds out                       | Applied by            |
|-------------------------------------------|---------------------------------|-----------------------|
| is in `val.reserved`                      | all of its tokens               | `for_corpus`          |
| has the same content as another           | as much as that one             | `for_corpus`          |
| gave to an older val.bin, still served    | as much as it did then          | `for_corpus`          |
| gave to the run's pinned val.bin          | as much as that version took    | `with_holdouts_of`    |
| the stream has had before, by any name    | as much as it did then          | `with_remembered`     |
| has already joined the current epoch      | what it did when it joined      | `within_epoch`        |

The last rule is there because a shard's windows are counted from the end of its hold-out. If `[val]`
now asks for more, the stream is warned instead (`is_exposed`). There are two exceptions, in which the
shard gives no more windows in this epoch: it is now held out whole, or it `is_finished_copy`.

A pin of format 1 does not record what its version took, so `taken_by_version` estimates that.
"""

import functools
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from shardfeed.daemon.corpus.hashes import IDS, Hashes, describe, looked_for
from shardfeed.daemon.corpus.identity import Growth, successors
from shardfeed.daemon.corpus.index_file import IndexFile
from shardfeed.daemon.corpus.snapshot import Corpus
from shardfeed.protocol.errors import RejectedInputError
from shardfeed.protocol.objects import digest_of, read_object
from shardfeed.protocol.records import pack
from shardfeed.protocol.streams.tokens.shard import Shard
from shardfeed.protocol.streams.validation.format import Manifest, Source
from shardfeed.protocol.streams.validation.piece import Piece

MAX_HELD_OUT_DOCUMENTS = 1 << 26
_WHOLE = 1 << 62


class HeldOutDocuments(NamedTuple):
    """The documents whose copies a round leaves out."""

    validation: str
    """A version of val.bin, or an empty string."""
    heads: tuple[tuple[str, int], ...]
    """Pairs of an index's version, and the number of tokens at its shard's head whose documents count."""

    @classmethod
    def of_snapshot(cls, validation: str, corpus: Corpus) -> "HeldOutDocuments":
        return cls(validation, tuple((index, _WHOLE) for index in corpus.reserved))

    @classmethod
    def at_heads_of(cls, shards: Iterable[Shard]) -> "HeldOutDocuments":
        """Return what is held out by position, for a snapshot of format 1, which names no version."""
        heads = {
            (one.index_version, one.held_out)
            for one in shards
            if one.index_version and one.held_out
        }
        return cls("", tuple(sorted(heads)))

    @property
    def id(self) -> str:
        return digest_of(pack(self))

    def hashes(self, store_dir: str) -> Hashes:
        """Return the documents' hashes, sorted."""
        return _read_hashes(self, store_dir)


@functools.lru_cache(maxsize=2)
def _read_hashes(held_out: HeldOutDocuments, store_dir: str) -> Hashes:
    parts = [np.empty(0, np.uint64)]
    if held_out.validation:
        parts += _hashes_of_version(held_out.validation, store_dir)
    count = sum(map(len, parts))
    for version, tokens in held_out.heads:
        documents = IndexFile(store_dir, version).overlapping(0, tokens)
        if (count := count + len(documents)) > MAX_HELD_OUT_DOCUMENTS:
            raise RejectedInputError(
                f"val.bin and the shards in val.reserved pass the limit of {MAX_HELD_OUT_DOCUMENTS:,} "
                "documents that can be held out. List in shards.exclude those shards that need only "
                "stay unread."
            )
        if len(documents) and documents["stop"][-1] > tokens:  # the head ends within it
            documents = documents[:-1]
        parts.append(looked_for(documents))
    return np.unique(np.concatenate(parts))


def _hashes_of_version(version: str, store_dir: str) -> Iterator[Hashes]:
    manifest = Manifest.parse(read_object(store_dir, f"val/{version}"))
    for key in {source.piece for source in manifest.sources}:
        piece = Piece.parse(read_object(store_dir, key))
        ids = manifest.encoding.read(piece.tokens).astype(IDS)
        marks = np.flatnonzero(ids == manifest.encoding.separator)
        yield looked_for(describe(ids, marks, *piece.bounds.T))
        if len(marks) > len(piece.ends):
            # A document with a separator in it is several documents in a shard that has no index.
            yield looked_for(describe(ids, marks, np.append(0, marks[:-1] + 1), marks + 1))


def for_corpus(
    surveyed: Sequence[Shard], reserved: Collection[str], floor: Sequence[Shard]
) -> list[Shard]:
    """Return the corpus's shards. Each also holds out as much as its content does in `floor`."""
    whole = [shard._replace(held_out=shard.tokens) for shard in surveyed if shard.name in reserved]
    return _with_largest(surveyed, [*whole, *floor])


def with_holdouts_of(
    known: Sequence[Shard], shards: Sequence[Shard], growth: Growth
) -> list[Shard]:
    """Return `shards`, each holding out as much as any known shard that it was, or is a copy of."""
    return with_remembered(zip(known, successors(known, shards, growth), strict=True), shards)


def with_remembered(
    followed: Iterable[tuple[Shard, Shard | None]], shards: Sequence[Shard]
) -> list[Shard]:
    """Do as `with_holdouts_of` does, given each known shard together with its successor."""
    known = []
    for before, now in followed:
        known.append(before)
        if now and now.tokens > before.tokens:  # a copy of a grown shard has the new content
            known.append(now._replace(held_out=before.held_out))
    return _with_largest(shards, known)


def taken_by_version(sources: Sequence[Source], shards: Sequence[Shard]) -> list[Shard]:
    """Return the shards from which a version of val.bin took more than they now hold out.

    This estimate is for a pin of format 1, which has no corpus attached. It goes by names alone.
    """
    by_name = {source.name: source for source in sources}
    held_out = []
    for shard in shards:
        if source := by_name.get(shard.name):
            length = source.end - source.start
            # A shard with an index may lack the separators that val.bin has, one for each document.
            if shard.held_out < length - source.documents:
                held_out.append(shard._replace(held_out=min(length, shard.tokens)))
    return held_out


def within_epoch(joined: Shard, now: Shard) -> Shard:
    """Return the ledger's entry for a shard that has changed since it joined the epoch."""
    if now.is_held_out_whole:
        held_out = now.tokens
    elif now.tokens > joined.tokens and not is_exposed(joined, now):
        held_out = max(joined.held_out, now.held_out)  # the rest of its head is in what was added
    else:
        held_out = joined.held_out
    keeps_index = not now.index_version and now.tokens == joined.tokens
    return (now.indexed_as(joined) if keeps_index else now)._replace(held_out=held_out)


def is_exposed(before: Shard, now: Shard) -> bool:
    """Return whether validation now takes tokens that the stream did not hold out."""
    return before.held_out < min(now.held_out, before.tokens)


def is_finished_copy(before: Shard, now: Shard, corpus: Sequence[Shard]) -> bool:
    """Return whether the shard joined while half copied, and so lacked its original's hold-out.

    That matters only if it has no index. Otherwise a stream reads just one of the two.
    """
    if (
        now.index_version
        or now.is_held_out_whole
        or now.tokens == before.tokens
        or not is_exposed(before, now)
    ):
        return False
    return any(other.content == now.content and other.name != now.name for other in corpus)


def _with_largest(shards: Sequence[Shard], others: Sequence[Shard]) -> list[Shard]:
    """Return `shards`, each with the largest hold-out that its content has among them and `others`."""
    largest: dict[object, int] = {}
    for shard in (*shards, *others):
        if shard.held_out > largest.get(content := shard.content, 0):
            largest[content] = shard.held_out
        if shard.full_digest and shard.held_out > largest.get(shard.full_digest, 0):
            largest[shard.full_digest] = shard.held_out
    raised = []
    for shard in shards:
        held_out = max(largest.get(shard.content, 0), largest.get(shard.full_digest, 0))
        raised.append(shard._replace(held_out=held_out) if held_out > shard.held_out else shard)
    return raised

"""A shard's index as it is stored. The index job writes it, and feeders read it.

The file has four parts, and docs/4-reference/shards.md gives their bytes:

    documents       the bounds and the hash of each document that is not empty, in order
    mask edges      each offset at which the loss mask changes its value; it starts as true
    block digests   a digest of each `BLOCK_TOKENS` tokens, by which a shard is known after it has grown
    footer          the three parts' sizes, and the format's version
"""

import bisect
import mmap
import shutil
import struct
from collections.abc import Iterator
from typing import BinaryIO

import numpy as np
import xxhash

from shardfeed.daemon.corpus.hashes import DOCUMENT, Documents, Ids
from shardfeed.protocol.objects import DamagedObjectError
from shardfeed.protocol.streams.shuffle import Ints

INDEX_KIND = "index"
INDEX_FORMAT = 1
BLOCK_TOKENS = 1 << 18
MAX_DOCUMENTS = 1 << 30
_MAGIC = b"sfindex"
_FOOTER = struct.Struct("<QQQ?7sB")
_DIGEST_BYTES, _EDGE_BYTES = 16, 8
_DOCUMENTS_AT_ONCE = 1 << 16


def block_digest(ids: Ids) -> bytes:
    return xxhash.xxh3_128_digest(ids.data)


class IndexFile:
    """A stored index, mapped and verified."""

    def __init__(self, store_dir: str, version: str) -> None:
        try:
            with open(f"{store_dir}/{INDEX_KIND}/{version}", "rb", buffering=0) as file:
                data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        except (FileNotFoundError, ValueError):  # an empty file cannot be mapped
            raise DamagedObjectError from None
        if xxhash.xxh3_128_hexdigest(data) != version:
            raise DamagedObjectError
        documents, edges, blocks, follows, _, _ = _FOOTER.unpack(data[-_FOOTER.size :])
        self.follows_separators: bool = follows
        """Whether the separators alone, read in the usual way, give the documents' bounds."""
        self.documents: Documents = np.frombuffer(data, DOCUMENT, documents)
        offset = _aligned(self.documents.nbytes)
        self.mask_edges: Ints = np.frombuffer(data, "<i8", edges, offset)
        offset += self.mask_edges.nbytes
        self.block_digests = data[offset : offset + blocks * _DIGEST_BYTES]

    def overlapping(self, first: int, stop: int) -> Documents:
        """Return the documents that have a token in this range."""
        # numpy's own search would first copy the whole column.
        low = bisect.bisect_right(self.documents["stop"], first)
        return self.documents[low : bisect.bisect_left(self.documents["start"], stop, low)]

    def edges_within(self, first: int, stop: int) -> Ints:
        """Return the mask's edges in this range. One more comes first if the range begins masked."""
        low, high = self.mask_edges.searchsorted([first + 1, stop])
        return self.mask_edges[low - low % 2 : high]

    def digest_of_start(self, tokens: int, last_block: Ids) -> str:
        """Return the full digest that the shard had when it was only `tokens` long.

        `last_block` has those of the tokens that follow the last whole block.
        """
        blocks = self.block_digests[: tokens // BLOCK_TOKENS * _DIGEST_BYTES]
        digest = xxhash.xxh3_128(self.mask_edges[: self.mask_edges.searchsorted(tokens)].data)
        digest.update(blocks + (block_digest(last_block) if len(last_block) else b""))
        return digest.hexdigest()


def in_chunks(documents: Documents) -> Iterator[Documents]:
    for first in range(0, len(documents), _DOCUMENTS_AT_ONCE):
        yield documents[first : first + _DOCUMENTS_AT_ONCE]


class IndexWriter:
    """Writes an index to an empty `file`. The mask's edges wait in `spare`, since they may be many."""

    def __init__(self, file: BinaryIO, spare: BinaryIO) -> None:
        self._file, self._spare = file, spare
        self._blocks, self._digest = bytearray(), xxhash.xxh3_128()
        self.documents = self.mask_edges = 0

    def take_over(self, earlier: IndexFile, blocks: int, documents: int) -> None:
        """Begin with the first blocks and documents of a shard that has grown, and has no mask."""
        self._blocks += earlier.block_digests[: blocks * _DIGEST_BYTES]
        self.add_documents(earlier.documents[:documents])

    def add_blocks(self, ids: Ids) -> None:
        for first in range(0, len(ids), BLOCK_TOKENS):
            self._blocks += block_digest(ids[first : first + BLOCK_TOKENS])

    def add_documents(self, documents: Documents) -> None:
        self._file.write(documents.view(np.uint8).data)
        self.documents += len(documents)

    def add_mask_edges(self, edges: Ints) -> None:
        self._spare.write(data := edges.astype("<i8").tobytes())
        self._digest.update(data)
        self.mask_edges += len(edges)

    def finish(self, *, follows_separators: bool) -> str:
        """Write the rest of the file, and return the shard's full digest."""
        size = self.documents * DOCUMENT.itemsize
        self._file.write(bytes(_aligned(size) - size))
        self._spare.seek(0)
        shutil.copyfileobj(self._spare, self._file)
        sizes = self.documents, self.mask_edges, len(self._blocks) // _DIGEST_BYTES
        self._file.write(self._blocks)
        self._file.write(_FOOTER.pack(*sizes, follows_separators, _MAGIC, INDEX_FORMAT))
        self._file.flush()
        self._digest.update(self._blocks)
        return self._digest.hexdigest()


def _aligned(offset: int) -> int:
    return offset + -offset % _EDGE_BYTES

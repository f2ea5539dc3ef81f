"""What identifies a shard, and reading a shard's file while checking that it still is that shard.

Shards are users' files, which may be cut short at any time. They are read with `pread`, because
reading a memory map past the end of a file kills the process with SIGBUS.
"""

import errno
import functools
import hashlib
import os
import stat
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import NamedTuple, TypeVar

from shardfeed.protocol.errors import NotReadyError, ShardChangedError
from shardfeed.protocol.files import Stamp, stamp_of
from shardfeed.protocol.streams.read_ahead import will_read, will_read_ranges

T = TypeVar("T")
TOKEN_BYTES = {
    f"{order}{kind}{size}": size
    for kind in "iu"
    for size in (1, 2, 4, 8)
    for order in ("|" if size == 1 else "<>")
}
_SAMPLED_BLOCKS = 16
_BLOCK_BYTES = 4096
WHOLLY_SAMPLED_BYTES = _SAMPLED_BLOCKS * _BLOCK_BYTES
_LONGEST_PREFIX_BYTES = 1 << 14
_REMEMBERED = 200_000


class Shard(NamedTuple):
    """One entry of a corpus. Stored snapshots hold these fields in this order, so only add to them."""

    name: str
    dtype: str
    start: int
    """The byte at which the tokens begin."""
    tokens: int
    digest: str
    """A digest of sampled blocks, which is all that a reader can afford to check."""
    held_out: int
    """How many tokens at the head are not trained on."""
    full_digest: str = ""
    """A digest of all the tokens and the loss mask, in any format. It is empty if there is no index."""
    index_version: str = ""
    """The version of the shard's index in the store, if it has one."""

    @property
    def content(self) -> tuple[str, int, str]:
        """A key that is equal for shards of one dtype whose sizes and sampled blocks are the same."""
        return self.dtype, self.tokens, self.digest

    @property
    def nbytes(self) -> int:
        """The size of the tokens in bytes, without any header."""
        return self.tokens * TOKEN_BYTES[self.dtype]

    @property
    def is_held_out_whole(self) -> bool:
        return self.held_out >= self.tokens

    def reads_like(self, other: "Shard") -> bool:
        """Return whether both shards have the same tokens, by their indexes if both have one."""
        if self.full_digest and other.full_digest:
            return self.full_digest == other.full_digest
        return self.start == other.start and self.content == other.content

    def indexed_as(self, other: "Shard") -> "Shard":
        return self._replace(full_digest=other.full_digest, index_version=other.index_version)

    def windows(self, seq_len: int) -> int:
        return max(0, self.tokens - self.held_out - 1) // seq_len


def sampled_digest(descriptor: int, start: int, length: int) -> str:
    """Return a digest of blocks spread over `length` bytes, the first and the last among them.

    The header is left out, because its token count changes when a shard grows.
    """
    digest, (offsets, size) = hashlib.sha256(), _sampled_blocks(start, length)
    for offset in offsets:
        digest.update(os.pread(descriptor, size, offset))
    return digest.hexdigest()[:24]


def prefix_bytes(size: int) -> int:
    """Return how much of a shard of `size` bytes its prefix digest covers.

    The result is a power of two, so that a new file need be tried at only a few lengths.
    """
    return min(_LONGEST_PREFIX_BYTES, 1 << size.bit_length() >> 1)


def _sampled_blocks(start: int, length: int) -> tuple[list[int], int]:
    """Return the offsets of the blocks that are sampled, and the size of each."""
    if length <= WHOLLY_SAMPLED_BYTES:
        return [start], length
    spread, gaps = length - _BLOCK_BYTES, _SAMPLED_BLOCKS - 1
    return [start + spread * block // gaps for block in range(_SAMPLED_BLOCKS)], _BLOCK_BYTES


class ShardFolder:
    """Opens shards one at a time, and samples a file again only when its stamp has changed."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._verified: dict[Shard, Stamp] = {}
        self._digests: dict[tuple[Shard, tuple[int, ...]], list[str]] = {}
        """A cache for `digests`, since each round asks again about its run's validation shards."""

    def read(
        self,
        shard: Shard,
        into: memoryview,
        starts: list[int],
        lengths: list[int],
        places: list[int],
    ) -> None:
        """Copy ranges of the file to their places in a buffer. All three lists count bytes.

        The file is checked to be `shard` both before and after the reads.
        """

        def read(file: int) -> int:
            reads = zip(starts, lengths, places, strict=True)
            return sum([os.preadv(file, (into[to : to + size],), at) for at, size, to in reads])

        if self.from_file(shard, read) < sum(lengths):
            raise shard_lost(shard, "is shorter than it was")

    def digests(self, shard: Shard, lengths: list[int]) -> list[str]:
        """Return the digests that the shard would have if it were cut to each of these lengths."""
        if (known := self._digests.get(key := (shard, tuple(lengths)))) is None:
            if len(self._digests) >= _REMEMBERED:
                self._digests.clear()
            known = self.from_file(
                shard, lambda file: [sampled_digest(file, shard.start, one) for one in lengths]
            )
            if len(lengths) <= _LONGEST_PREFIX_BYTES.bit_length():
                self._digests[key] = known
        return known

    def touch(self, shard: Shard, offset: int) -> None:
        """Read one byte without any check, so that the caller can see if it comes from the disk."""
        descriptor = self._open(shard)
        try:
            os.pread(descriptor, 1, offset)
        finally:
            os.close(descriptor)

    def will_read(self, shard: Shard, ranges: Iterable[tuple[int, int]]) -> None:
        """Have the kernel fetch all that a `read` of these ranges needs. Each is an offset and a length."""
        with suppress(OSError):
            descriptor = self._open(shard)
            try:
                if shard not in self._verified:
                    will_read(descriptor, *_sampled_blocks(shard.start, shard.nbytes))
                will_read_ranges(descriptor, ranges)
            finally:
                os.close(descriptor)

    def holds(self, shard: Shard) -> bool:
        """Return whether the shard's file is there, with the content that `shard` describes."""
        try:
            self.from_file(shard, lambda _: None)
        except ShardChangedError:
            return False
        return True

    def from_file(self, shard: Shard, read: Callable[[int], T]) -> T:
        """Call `read` with a descriptor of the shard's file, checking the file before and after."""
        try:
            descriptor = self._open(shard)
            try:
                self._verify(shard, descriptor)
                result = read(descriptor)
                self._verify(shard, descriptor)
                return result
            finally:
                os.close(descriptor)
        except OSError as error:
            if error.errno in (errno.ENOENT, errno.ENOTDIR):
                raise shard_lost(shard, "is missing") from None
            raise NotReadyError(
                f"The shard {shard.name} cannot be read: {error.strerror}. "
                "Check its permissions and its volume."
            ) from None

    def _open(self, shard: Shard) -> int:
        # Without O_NONBLOCK, a named pipe in the shard's place would block for ever.
        return os.open(f"{self.path}/{shard.name}", os.O_RDONLY | os.O_NONBLOCK)

    def _verify(self, shard: Shard, descriptor: int) -> None:
        status = os.fstat(descriptor)
        stamp = stamp_of(status)
        if self._verified.get(shard) == stamp:
            return
        length = shard.nbytes
        if not stat.S_ISREG(status.st_mode) or status.st_size < shard.start + length:
            raise shard_lost(shard, "is shorter than it was")
        if sampled_digest(descriptor, shard.start, length) != shard.digest:
            raise shard_lost(shard, "has changed")
        if len(self._verified) >= _REMEMBERED:
            self._verified.clear()
        self._verified[shard] = stamp


@functools.lru_cache(maxsize=4)
def folder_at(path: str) -> ShardFolder:
    """Return the one `ShardFolder` of a path, so that rounds and streams share what it has verified."""
    return ShardFolder(path)


def shard_lost(shard: Shard, what: str) -> ShardChangedError:
    return ShardChangedError(
        f"The shard {shard.name} {what}, and the current round reads it. Put it back, "
        "or load the stream's state under another run (or none), and with no snapshot=, to go on "
        "without it."
    )

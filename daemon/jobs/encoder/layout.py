"""The encoder file's layout, which docs/formats.md specifies and clients/c reads too.

After the header come the fields of `EncoderFile`, in the order of their declarations. An `int` is
a uint32. An array is its count as a uint32, its items, and zeros up to a multiple of 4 bytes.
"""

import struct
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, fields, is_dataclass
from enum import IntEnum, IntFlag
from typing import Any, get_args

import numpy as np
from numpy.typing import NDArray

MAGIC, VERSION = b"SFEN", 1
MAX_STEPS = 16
NO_ID = 0xFFFF_FFFF
BITS = 21
"""Of an id or a code point."""
MASK = (1 << BITS) - 1
_HEADER = struct.Struct("<4sII")

U16 = NDArray[np.uint16]
U32 = NDArray[np.uint32]
U64 = NDArray[np.uint64]
_DTYPES: dict[Any, np.dtype[Any]] = {
    bytes: np.dtype("u1"),
    U16: np.dtype("<u2"),
    U32: np.dtype("<u4"),
    U64: np.dtype("<u8"),
}


class CannotHoldError(Exception):
    """The tokenizer has something that the file cannot hold. The message names it."""


class NewerFileError(ValueError):
    """The file is of a later version of the format."""


def triple(first: int, second: int, third: int) -> int:
    return (first << BITS | second) << BITS | third


def pack_byte_pairs(is_member: NDArray[np.bool_]) -> bytes:
    """A set of pairs of bytes, from `is_member[first, second]`."""
    return np.packbits(is_member.T, bitorder="little").tobytes()


@dataclass(frozen=True)
class Classes:
    """A byte for each code point, in blocks of 256 that pages may share."""

    index: U16
    """Each page's block. Later pages have the last one's."""
    blocks: bytes

    @classmethod
    def of(cls, by_code_point: NDArray[Any]) -> "Classes":
        numbers: dict[bytes, int] = {}
        pages = by_code_point.astype(np.uint8).reshape(-1, 256)
        index = [numbers.setdefault(page.tobytes(), len(numbers)) for page in pages]
        while len(index) > 1 and index[-1] == index[-2]:
            index.pop()
        return cls(np.array(index, np.uint16), b"".join(numbers))


@dataclass(frozen=True)
class Pattern:
    """A regular expression as a DFA. A state is the offset in bytes of its row of moves."""

    reads_bytes: int
    width: int
    """Of a row: a column for each class, and one for the end of the piece."""
    classes: Classes
    moves: U16


DEAD, MATCHED = 0, 1


@dataclass(frozen=True)
class Added:
    starts: bytes
    """The pairs of bytes that a token can begin with."""
    nodes: U64
    """A trie: a byte, the first child from bit 8, and the id and its `AddedFlag`s from bit 32."""
    classes: Classes


class AddedFlag(IntFlag):
    TOKEN = 1 << 24
    SPECIAL = 1 << 25
    PASSED_OVER = 1 << 26
    SINGLE_WORD = 1 << 27
    STRIPS_LEFT = 1 << 28
    STRIPS_RIGHT = 1 << 29


SPACE, WORD = 1, 2
"""The bits of a class of `Added`."""


@dataclass(frozen=True)
class Normalize:
    growth: int
    """No text becomes more than this many times as long."""
    classes: Classes
    parts: U64
    """Sorted triples: a character, a place in its decomposition, and the part there."""
    pairs: U64
    """Sorted triples: two characters, and what they compose to."""


STABLE, UNSTABLE = 0, 255
"""The classes of `Normalize` for starters. A mark has its place in the canonical order."""


@dataclass(frozen=True)
class Prepend:
    when: int
    text: bytes


class When(IntEnum):
    ALWAYS = 0
    IF_LACKING = 1
    IF_LACKING_AT_START = 2


@dataclass(frozen=True)
class Replace:
    pattern: Pattern
    text: bytes


@dataclass(frozen=True)
class Split:
    """A span is a match (1), or what lies between two (0)."""

    pattern: Pattern
    keeps: int
    """Bit `span`: whether it is kept."""
    joins: int
    """Bit `2 * previous + span`: whether the two are in one piece."""


Step = Added | Normalize | Prepend | Replace | Split
_KINDS: dict[int, Any] = dict(enumerate(get_args(Step), 1))
_KIND_OF = {step: kind for kind, step in _KINDS.items()}


@dataclass(frozen=True)
class HashTable:
    pilots: U16
    slots: U64


@dataclass(frozen=True)
class Model:
    byte_level: int
    unknown: int
    fuses_unknown: int
    byte_ids: U32
    joins: bytes
    """The pairs of bytes that a piece must not be cut between."""
    words: HashTable
    """An offset in `strings`, then the id from bit 32, `WHOLE_ONLY`, and the length from bit 54."""
    merges: HashTable
    """Triples: rank, left and right."""
    merged: U32
    """By rank."""


WHOLE_ONLY, LENGTH_SHIFT, LONGEST_WORD = 1 << 53, 54, 1023
NO_MERGE = (1 << 64) - 1


@dataclass(frozen=True)
class EncoderFile:
    about: bytes
    """JSON, which encoding and decoding do not need."""
    strings: bytes
    tokens: U32
    """By id, where its bytes begin in `strings`, with two flags. One more closes the last."""
    first_tokens: U32
    """The same for a token that begins a text, or empty if that makes no difference."""
    strip: int
    """How many spaces at most to take off the start of a decoded text."""
    bos: int
    eos: int
    model: Model
    steps: tuple[Step, ...]

    def pack(self) -> bytes:
        body = b"".join(_packed(self, EncoderFile))
        return _HEADER.pack(MAGIC, VERSION, zlib.crc32(body)) + body

    @classmethod
    def unpack(cls, data: bytes) -> "EncoderFile":
        """Raises ValueError unless `data` is exactly one file. What its arrays hold is trusted."""
        if len(data) < _HEADER.size or data[:4] != MAGIC:
            raise ValueError("its header is cut short, or of another kind of file")
        _, version, checksum = _HEADER.unpack_from(data)
        if version > VERSION:
            raise NewerFileError(f"its format is version {version}, and this reads {VERSION}")
        if version != VERSION or zlib.crc32(data[_HEADER.size :]) != checksum:
            raise ValueError("it does not match its checksum")
        parser = _Parser(data)
        file: EncoderFile = parser.read(cls)
        if parser.at != len(data):
            raise ValueError(f"{len(data) - parser.at:,} bytes follow its last field")
        return file


TOKEN_OFFSET, TOKEN_IS_SPECIAL, TOKEN_IS_MISSING = (1 << 30) - 1, 1 << 30, 1 << 31


def _packed(value: Any, kind: Any) -> Iterator[bytes]:
    if kind is int:
        yield int(value).to_bytes(4, "little")
    elif kind in _DTYPES:
        items = value if kind is bytes else value.astype(_DTYPES[kind]).tobytes()
        yield from (*_packed(len(value), int), items, bytes(-len(items) % 4))
    elif is_dataclass(kind):
        for field in fields(kind):
            yield from _packed(getattr(value, field.name), field.type)
    else:
        yield from _packed(len(value), int)
        for step in value:
            yield from (*_packed(_KIND_OF[type(step)], int), *_packed(step, type(step)))


class _Parser:
    def __init__(self, data: bytes) -> None:
        self._data, self.at = data, _HEADER.size

    def read(self, kind: Any) -> Any:
        if kind is int:
            return int.from_bytes(self._take(4), "little")
        if kind in _DTYPES:
            items = self._take(self.read(int) * _DTYPES[kind].itemsize)
            self._take(-len(items) % 4)
            return items if kind is bytes else np.frombuffer(items, _DTYPES[kind])
        if isinstance(kind, type):
            return kind(*(self.read(field.type) for field in fields(kind)))
        return tuple(self._step() for _ in range(self.read(int)))

    def _step(self) -> Any:
        if (kind := self.read(int)) not in _KINDS:
            raise ValueError(f"it has a step of the unknown kind {kind}")
        return self.read(_KINDS[kind])

    def _take(self, size: int) -> bytes:
        start, self.at = self.at, self.at + size
        if self.at > len(self._data):
            raise ValueError("a field runs past its end")
        return self._data[start : self.at]

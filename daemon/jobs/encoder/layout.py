"""The encoder file's layout, which docs/4-reference/encoder-file.md specifies and clients/c reads too.

After the header come the fields of `EncoderFile`, in the order of their declarations. An `int` is
a uint32. An array is its count as a uint32, its items, and zeros up to a multiple of 4 bytes.
"""

import struct
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, fields, is_dataclass
from enum import IntEnum, IntFlag
from typing import Any, get_args

import numpy as np
from numpy.typing import NDArray

MAGIC, VERSION = b"SFEN", 1
MAX_STEPS = 16
NO_ID = 0xFFFF_FFFF
BITS = 21
"""The width of an id or a code point."""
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
    """Pack three numbers into one uint64, as the specification's triple."""
    return (first << BITS | second) << BITS | third


def pack_byte_pairs(is_member: NDArray[np.bool_]) -> bytes:
    """Return the pair set that holds each pair of bytes for which `is_member[first, second]` is set."""
    return np.packbits(is_member.T, bitorder="little").tobytes()


@dataclass(frozen=True)
class Classes:
    """A class for each code point, one byte each. They are stored in blocks of 256, none of them twice."""

    index: U16
    """The block of each 256 code points. The last entry also serves all later code points."""
    blocks: bytes

    @classmethod
    def of(cls, by_code_point: NDArray[Any]) -> "Classes":
        numbers: dict[bytes, int] = {}
        blocks = by_code_point.astype(np.uint8).reshape(-1, 256)
        index = [numbers.setdefault(block.tobytes(), len(numbers)) for block in blocks]
        while len(index) > 1 and index[-1] == index[-2]:
            index.pop()
        return cls(np.array(index, np.uint16), b"".join(numbers))


@dataclass(frozen=True)
class Pattern:
    """A regular expression as a DFA. A state is the offset in bytes of its row of moves."""

    reads_bytes: int
    width: int
    """The number of columns in a row: one for each class, and one for the end of the piece."""
    classes: Classes
    moves: U16


DEAD, MATCHED = 0, 1
"""The state in which matching stops, and the bit of a move that reports a match."""


@dataclass(frozen=True)
class Added:
    """The step that finds added tokens."""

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
"""The bits of a character's class in an `Added` step."""


@dataclass(frozen=True)
class Normalize:
    """The step that brings a piece to NFC or NFKC."""

    growth: int
    """The largest factor by which a text's bytes can grow."""
    classes: Classes
    parts: U64
    """Sorted triples: a character, an index into its decomposition, and the part there."""
    pairs: U64
    """Sorted triples: two characters, and what they compose to."""


STABLE, UNSTABLE = 0, 255
"""The two classes of starters in a `Normalize` step. A mark's class is its rank in the canonical order."""


@dataclass(frozen=True)
class Prepend:
    """The step that puts `text` before a piece."""

    when: int
    text: bytes


class When(IntEnum):
    """The condition of a `Prepend`. `IF_LACKING_AT_START` holds only before the first added token."""

    ALWAYS = 0
    IF_LACKING = 1
    IF_LACKING_AT_START = 2


@dataclass(frozen=True)
class Replace:
    """The step that puts `text` in place of each match."""

    pattern: Pattern
    text: bytes


@dataclass(frozen=True)
class Split:
    """The step that cuts a piece into spans. A span is a match (1), or the text between two (0)."""

    pattern: Pattern
    keeps: int
    """Bit `span` says whether such a span is kept."""
    joins: int
    """Bit `2 * previous + span` says whether a span is in one piece with the span before it."""


EncoderStep = Added | Normalize | Prepend | Replace | Split
_KINDS: dict[int, Any] = dict(enumerate(get_args(EncoderStep), 1))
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
    """The id of each byte: its own in a byte-level model, and else that of its fallback token."""
    joins: bytes
    """The pairs of bytes that a piece must not be cut between."""
    words: HashTable
    """The texts that encode to a single id.

    A slot has an offset in `strings`, the id from bit 32, `WHOLE_ONLY`, and the length from bit 54.
    """
    merges: HashTable
    """The merges. A slot is the triple of a rank, a left id and a right id."""
    merged: U32
    """The id that each merge makes, by rank."""


WHOLE_ONLY, LENGTH_SHIFT, LONGEST_WORD = 1 << 53, 54, 1023
NO_MERGE = (1 << 64) - 1


@dataclass(frozen=True)
class EncoderFile:
    about: bytes
    """JSON, which encoding and decoding do not need."""
    strings: bytes
    tokens: U32
    """Where each id's bytes begin in `strings`, with two flags. One more entry ends the last id's."""
    first_tokens: U32
    """The `tokens` for an id that begins a text. It is empty if that makes no difference."""
    strip: int
    """How many spaces at most to take off the start of a decoded text."""
    bos: int
    eos: int
    model: Model
    steps: tuple[EncoderStep, ...]

    def pack(self) -> bytes:
        body = b"".join(_packed(self, EncoderFile))
        return _HEADER.pack(MAGIC, VERSION, zlib.crc32(body)) + body

    @classmethod
    def unpack(cls, data: bytes) -> "EncoderFile":
        """Parse a file. Raises ValueError unless `data` is exactly one. What its arrays hold is trusted."""
        if len(data) < _HEADER.size or data[:4] != MAGIC:
            raise ValueError("its header is cut short, or of another kind of file")
        _, version, checksum = _HEADER.unpack_from(data)
        if version > VERSION:
            raise NewerFileError(f"its format is version {version}, and this reads {VERSION}")
        if version != VERSION or zlib.crc32(data[_HEADER.size :]) != checksum:
            raise ValueError("it does not match its checksum")
        parser = _FileParser(data)
        file: EncoderFile = parser.read(cls)
        if parser.at != len(data):
            raise ValueError(f"{len(data) - parser.at:,} bytes follow its last field")
        return file


TOKEN_OFFSET, TOKEN_IS_SPECIAL, TOKEN_IS_MISSING = (1 << 30) - 1, 1 << 30, 1 << 31


def _packed(value: Any, kind: Any) -> Iterator[bytes]:
    """Yield the bytes of a field whose declared type is `kind`."""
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


class _FileParser:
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


class StringPool:
    """Collects the file's `strings`: the bytes of tokens and of words, shared wherever they are equal."""

    def __init__(self) -> None:
        self.data = bytearray()
        self._offsets: dict[bytes, int] = {}

    def add_all(self, strings: Iterable[bytes]) -> list[int]:
        """Append the strings one after another. Return where each begins, and where the last ends."""
        return [*map(self._append, strings), len(self.data)]

    def offset_of(self, string: bytes) -> int:
        """Return where the string begins, after appending it if it is not there."""
        return self._offsets[string] if string in self._offsets else self._append(string)

    def _append(self, string: bytes) -> int:
        offset = self._offsets[string] = len(self.data)
        self.data += string
        if len(self.data) > TOKEN_OFFSET:
            raise CannotHoldError("its vocabulary, which passes 1 GiB")
        return offset

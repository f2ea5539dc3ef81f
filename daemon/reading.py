"""Reading users' files: their digests, their text, and whether they changed meanwhile."""

import io
import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import xxhash

from shardfeed.daemon.problems import InputChangedError, PathLike
from shardfeed.protocol.files import Stamp, stamp_at

_CHUNK = 1 << 18


def digest_of_file(path: PathLike, advance: Callable[[int], None] | None = None) -> str:
    digest, buffer = xxhash.xxh3_128(), memoryview(bytearray(_CHUNK))
    with open(path, "rb", buffering=0) as file:
        while length := file.readinto(buffer):
            digest.update(buffer[:length])
            if advance:
                advance(length)
    return digest.hexdigest()


@contextmanager
def unchanged(stamps: Mapping[Path, Stamp | None]) -> Iterator[None]:
    """Raise InputChangedError, in place of any result or error, unless the files stay as stamped."""

    def check() -> None:
        if any(stamp_at(path) != stamp for path, stamp in stamps.items()):
            raise InputChangedError from None

    check()
    try:
        yield
    finally:
        check()


def open_text(
    stream: io.BufferedReader, errors: str, newline: str | None = None
) -> io.TextIOWrapper:
    """A user's file as text. It may be UTF-8, UTF-16 or UTF-32, with or without a byte-order mark."""
    return io.TextIOWrapper(stream, json.detect_encoding(stream.peek(4)[:4]), errors, newline)

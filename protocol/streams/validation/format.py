"""How a version of val.bin is stored: a manifest, and one piece for each source (`piece.py`).

The manifest is JSON, and becomes val.json once its version is added on top. Its layout cannot change,
because its digest is the version, which stored states and pins name.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from json.encoder import encode_basestring_ascii
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardfeed.protocol import llmc

VAL_JSON_FORMAT = 1


class Source(NamedTuple):
    name: str
    start: int
    end: int
    documents: int
    piece: str


class Encoding(NamedTuple):
    layout: str
    dtype: str
    separator: int

    @property
    def width(self) -> int:
        return np.dtype(self.dtype).itemsize

    def read(self, tokens: bytes) -> NDArray[np.unsignedinteger]:
        return np.frombuffer(tokens, np.dtype(self.dtype).newbyteorder("<"))

    def header(self, tokens: int) -> bytes:
        return llmc.header(self.dtype, tokens) if self.layout == "llmc" else b""


@dataclass(frozen=True)
class Manifest:
    encoding: Encoding
    sha256: str
    sources: Sequence[Source]

    @property
    def tokens(self) -> int:
        return self.sources[-1].end

    @property
    def header(self) -> bytes:
        return self.encoding.header(self.tokens)

    def dump(self) -> bytes:
        """Return the manifest as JSON with one source on each line. The version is these bytes' digest."""
        fields = {
            "format": VAL_JSON_FORMAT,
            "sha256": self.sha256,
            **self.encoding._asdict(),
            "header_bytes": len(self.header),
            "tokens": self.tokens,
            "documents": sum([source.documents for source in self.sources]),
        }
        top = "".join(f'  "{key}": {json.dumps(value)},\n' for key, value in fields.items())
        lines = [
            f'    {{"name": {encode_basestring_ascii(name)}, "start": {start}, "end": {end}, '
            f'"documents": {documents}, "piece": "{piece}"}}'
            for name, start, end, documents, piece in self.sources
        ]
        return ("{\n" + top + '  "sources": [\n' + ",\n".join(lines) + "\n  ]\n}\n").encode()

    @classmethod
    def parse(cls, text: bytes) -> "Manifest":
        plain = json.loads(text)
        encoding = Encoding(*(plain[key] for key in Encoding._fields))
        sources = [Source(*(entry[key] for key in Source._fields)) for entry in plain["sources"]]
        return cls(encoding, plain["sha256"], sources)


def val_json(version: str, dumped: bytes) -> bytes:
    return b'{\n  "version": "%s",' % version.encode() + dumped[1:]

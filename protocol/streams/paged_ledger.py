"""The packed form in which a cursor holds its ledger, whatever the kind of stream.

A ledger may list 200,000 shards, so a client passes it on without unpacking it. Each field is packed
as msgpack and cut into pages, which are named by their digests. Comparing digests then tells which
fields have changed: caches use that, and so do `StateWriter` and `wire/pages.py`.
"""

import hashlib
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self

from shardfeed.protocol.records import pack, unpack

MAX_LEDGER_BYTES = 128 << 20
_PAGE_BYTES = 1 << 16


@dataclass(frozen=True, eq=False)
class Page:
    data: bytes
    digest: str

    @classmethod
    def of(cls, data: bytes) -> Self:
        return cls(data, hashlib.sha256(data).hexdigest()[:32])


class PagedLedger(Mapping[str, Any]):
    """An immutable map from names to plain values. Each read of a field unpacks a new copy."""

    def __init__(self, fields: Mapping[str, tuple[Page, ...]]) -> None:
        self.fields = fields

    @classmethod
    def of(cls, plain: Mapping[str, Any]) -> Self:
        return cls({name: _cut(pack(value)) for name, value in plain.items()})

    @property
    def pages(self) -> dict[str, Page]:
        return {page.digest: page for pages in self.fields.values() for page in pages}

    @property
    def nbytes(self) -> int:
        return sum([len(page.data) for pages in self.fields.values() for page in pages])

    def key(self, *names: str) -> Hashable:
        """Return a cache key that is equal for ledgers that agree in these fields, by default all."""
        return tuple(
            (name, *[page.digest for page in self.fields.get(name, ())])
            for name in names or sorted(self.fields)
        )

    def only(self, *names: str) -> "PagedLedger":
        return PagedLedger({name: self.fields[name] for name in names})

    def __or__(self, other: "PagedLedger") -> "PagedLedger":
        return PagedLedger({**self.fields, **other.fields})

    def __getitem__(self, name: str) -> Any:
        data = b"".join([page.data for page in self.fields[name]])
        return unpack(data, f"The ledger's field {name!r:.60} is not msgpack.")

    def __contains__(self, name: object) -> bool:
        return name in self.fields

    def __iter__(self) -> Iterator[str]:
        return iter(self.fields)

    def __len__(self) -> int:
        return len(self.fields)

    def __repr__(self) -> str:
        return f"PagedLedger({dict(self)!r})"


def _cut(data: bytes) -> tuple[Page, ...]:
    return tuple(Page.of(data[at : at + _PAGE_BYTES]) for at in range(0, len(data), _PAGE_BYTES))

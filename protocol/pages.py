"""A ledger as pages, so that a peer is sent only the parts of it that it lacks.

Each field is packed on its own, and cut into pages that are named by their digests. From one round
to the next most fields keep their bytes, and a shard that lands changes a column's first and last
pages. A field is unpacked only when it is read.
"""

import hashlib
from collections.abc import Container, Hashable, Iterator, Mapping, MutableMapping
from dataclasses import dataclass
from typing import Any, Self

from shardfeed.protocol.errors import ProtocolError
from shardfeed.protocol.messages import pack, unpack

MAX_LEDGER_BYTES = 128 << 20
_PAGE_BYTES = 1 << 16

Outline = dict[str, list[str | bytes]]
"""Each field's pages: the bytes of those that travel, and the digests of the others."""


@dataclass(frozen=True, eq=False)
class Page:
    data: bytes
    digest: str

    @classmethod
    def of(cls, data: bytes) -> Self:
        return cls(data, hashlib.sha256(data).hexdigest()[:32])


class PagesMissingError(ProtocolError):
    def __init__(self, missing: list[str], found: list[Page]) -> None:
        super().__init__("The ledger names pages that were never sent.")
        self.missing, self.found = missing, found


class PagedLedger(Mapping[str, Any]):
    """It never changes, and each read of a field gives a new copy."""

    def __init__(self, fields: Mapping[str, tuple[Page, ...]]) -> None:
        self._fields = fields

    @classmethod
    def of(cls, plain: Mapping[str, Any]) -> Self:
        return cls({name: _cut(pack(value)) for name, value in plain.items()})

    @classmethod
    def from_outline(cls, outline: object, known: Mapping[str, Page]) -> Self:
        fields, missing, size = {}, [], 0
        for name, entries in _checked(outline).items():
            pages = []
            for entry in entries:
                if page := Page.of(entry) if isinstance(entry, bytes) else known.get(entry):
                    pages.append(page)
                    size += len(page.data)
                else:
                    missing.append(str(entry))
            fields[name] = tuple(pages)
        if size > MAX_LEDGER_BYTES:
            raise ProtocolError(f"The ledger passes the limit of {MAX_LEDGER_BYTES >> 20} MiB.")
        if missing:
            raise PagesMissingError(missing, list(cls(fields).pages.values()))
        return cls(fields)

    def outline(self, left_out: Container[str]) -> Outline:
        return {
            name: [page.digest if page.digest in left_out else page.data for page in pages]
            for name, pages in self._fields.items()
        }

    def kept_in(self, pages: MutableMapping[str, Page]) -> "PagedLedger":
        """The same ledger, made of the pages that are there. Those that were not are added."""
        return PagedLedger(
            {
                name: tuple(pages.setdefault(page.digest, page) for page in own)
                for name, own in self._fields.items()
            }
        )

    @property
    def pages(self) -> dict[str, Page]:
        return {page.digest: page for pages in self._fields.values() for page in pages}

    @property
    def nbytes(self) -> int:
        return sum([len(page.data) for pages in self._fields.values() for page in pages])

    def key(self, *names: str) -> Hashable:
        """Equal for ledgers that agree in these fields, or in all if none is given."""
        return tuple(
            (name, *[page.digest for page in self._fields.get(name, ())])
            for name in names or sorted(self._fields)
        )

    def only(self, *names: str) -> "PagedLedger":
        return PagedLedger({name: self._fields[name] for name in names})

    def __or__(self, other: "PagedLedger") -> "PagedLedger":
        return PagedLedger({**self._fields, **other._fields})

    def __getitem__(self, name: str) -> Any:
        data = b"".join([page.data for page in self._fields[name]])
        return unpack(data, f"The ledger's field {name!r:.60} is not msgpack.")

    def __contains__(self, name: object) -> bool:
        return name in self._fields

    def __iter__(self) -> Iterator[str]:
        return iter(self._fields)

    def __len__(self) -> int:
        return len(self._fields)

    def __repr__(self) -> str:
        return f"PagedLedger({dict(self)!r})"


def _cut(data: bytes) -> tuple[Page, ...]:
    return tuple(Page.of(data[at : at + _PAGE_BYTES]) for at in range(0, len(data), _PAGE_BYTES))


def _checked(outline: object) -> Outline:
    if not isinstance(outline, dict) or not all(
        type(name) is str and type(pages) is list and {str, bytes}.issuperset(map(type, pages))
        for name, pages in outline.items()
    ):
        raise ProtocolError("The ledger's outline must give a list of pages for each field.")
    return outline

"""Sending a cursor with only those pages of its ledger that the other side lacks.

From one round to the next most of a ledger's pages stay the same. So the ledger travels as an
outline, which has the bytes of the new pages and only the digests of the others. A simple client
may send and receive whole ledgers instead.
"""

from collections.abc import Container, Mapping, MutableMapping
from typing import Any

from shardfeed.protocol.errors import ProtocolError
from shardfeed.protocol.streams.cursor import Cursor
from shardfeed.protocol.streams.paged_ledger import MAX_LEDGER_BYTES, Page, PagedLedger

Outline = dict[str, list[str | bytes]]
"""For each field of a ledger, its pages: the bytes of those that are sent, and the others' digests."""


class PagesMissingError(ProtocolError):
    """An outline names pages that this side does not have. `found` are the rest of its pages."""

    def __init__(self, missing: list[str], found: list[Page]) -> None:
        super().__init__("The ledger names pages that were never sent.")
        self.missing, self.found = missing, found


def write_cursor(cursor: Cursor, left_out: Container[str] | None = None) -> dict[str, Any]:
    """Return the cursor with its whole ledger, or with an outline that lacks the pages `left_out`.

    An outline is wrapped in a list, which tells it from a whole ledger.
    """
    ledger: object = cursor.ledger
    if cursor.ledger is not None:
        ledger = dict(cursor.ledger) if left_out is None else [outline_of(cursor.ledger, left_out)]
    return {**cursor._asdict(), "ledger": ledger}


def read_cursor(plain: dict[str, Any], known: Mapping[str, Page]) -> Cursor:
    """Read what `write_cursor` gave. `known` has the pages that an outline may leave out."""
    match plain.get("ledger"):
        case [outline]:
            cursor = Cursor.from_plain({**plain, "ledger": None})
            return cursor._replace(ledger=ledger_from_outline(outline, known))
        case _:
            return Cursor.from_plain(plain)


def pages_of(cursor: Cursor) -> dict[str, Page]:
    """Return the pages of the cursor's ledger, by their digests."""
    return cursor.ledger.pages if cursor.ledger else {}


def with_pages_from(pool: MutableMapping[str, Page], cursor: Cursor) -> Cursor:
    """Return an equal cursor whose ledger is made of the pool's pages, adding those that it lacks.

    A feeder's pool holds its pages weakly, so they stay in it for as long as this cursor is kept.
    """
    if not cursor.ledger:
        return cursor
    fields = {
        name: tuple(pool.setdefault(page.digest, page) for page in pages)
        for name, pages in cursor.ledger.fields.items()
    }
    return cursor._replace(ledger=PagedLedger(fields))


def outline_of(ledger: PagedLedger, left_out: Container[str]) -> Outline:
    return {
        name: [page.digest if page.digest in left_out else page.data for page in pages]
        for name, pages in ledger.fields.items()
    }


def ledger_from_outline(outline: object, known: Mapping[str, Page]) -> PagedLedger:
    fields, missing = {}, []
    for name, entries in _checked(outline).items():
        pages = []
        for entry in entries:
            if page := Page.of(entry) if isinstance(entry, bytes) else known.get(entry):
                pages.append(page)
            else:
                missing.append(str(entry))
        fields[name] = tuple(pages)
    ledger = PagedLedger(fields)
    if ledger.nbytes > MAX_LEDGER_BYTES:
        raise ProtocolError(f"The ledger passes the limit of {MAX_LEDGER_BYTES >> 20} MiB.")
    if missing:
        raise PagesMissingError(missing, list(ledger.pages.values()))
    return ledger


def _checked(outline: object) -> Outline:
    if not isinstance(outline, dict) or not all(
        type(name) is str and type(pages) is list and {str, bytes}.issuperset(map(type, pages))
        for name, pages in outline.items()
    ):
        raise ProtocolError("The ledger's outline must give a list of pages for each field.")
    return outline

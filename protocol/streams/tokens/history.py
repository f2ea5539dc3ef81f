"""How many rows a job was dealt from each shard, apart from those that its ledger still counts.

Only `progress` needs this, so a ledger passes it from round to round without unpacking it.
"""

from collections import Counter
from collections.abc import Iterable

from shardfeed.protocol import messages
from shardfeed.protocol.errors import ProtocolError
from shardfeed.protocol.pages import PagedLedger
from shardfeed.protocol.streams.tokens.table import column

_NAMES, _ROWS = "history_name", "history_rows"


class History:
    """Rows by the shard's name. A count is negative where the ledger's own is too high."""

    def __init__(self, ledger: PagedLedger | None = None) -> None:
        has_fields = ledger is not None and _NAMES in ledger and _ROWS in ledger
        self.paged = ledger.only(_NAMES, _ROWS) if ledger and has_fields else PagedLedger({})

    def rows(self) -> Counter[str]:
        if not self.paged:
            return Counter()
        names, rows = column(self.paged, _NAMES, str), messages.field(self.paged, _ROWS, list)
        if len(names) != len(rows) or set(map(type, rows)) - {int}:
            raise ProtocolError("The ledger's history is impossible.")
        return Counter(dict(zip(names, rows, strict=True)))

    def plus(self, names: Iterable[str], rows: Iterable[int]) -> "History":
        added = [(name, count) for name, count in zip(names, rows, strict=True) if count]
        if not added:
            return self
        counts = self.rows()
        for name, count in added:
            counts[name] += count
        return History(PagedLedger.of({_NAMES: list(counts), _ROWS: list(counts.values())}))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, History) and self.paged.key() == other.paged.key()

    def __hash__(self) -> int:
        return hash(self.paged.key())

"""Users' text on its way into a message, a terminal or a metric label."""

from collections.abc import Collection
from itertools import islice


def printable(text: str) -> str:
    """`text` with control characters, and bytes that were not UTF-8, written as escapes.

    Call it where text is shown, and not where a message is put together.
    """
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def listed(items: Collection[object], most: int = 5) -> str:
    """The first few items, and how many were left out."""
    names = [str(item) for item in islice(items, most)]
    more = f" and {len(items) - most:,} more" if len(items) > most else ""
    return ", ".join(names) + more

"""Users' text on its way into a message, a terminal or a metric label."""

from collections.abc import Iterable


def printable(text: str) -> str:
    """`text` with control characters, and bytes that were not UTF-8, written as escapes."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def listed(items: Iterable[object], most: int = 5) -> str:
    """The first few items, and how many were left out."""
    names = [printable(str(item)) for item in items]
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more

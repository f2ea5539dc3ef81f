"""Users' text on its way into a message, a terminal or a metric label."""

from collections import Counter
from collections.abc import Collection
from itertools import islice
from urllib.parse import quote


def printable(text: str) -> str:
    """`text` with control characters, and bytes that were not UTF-8, written as escapes.

    Call it where text is shown, and not where a message is put together.
    """
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def distinct_labels(names: Collection[str]) -> dict[str, str]:
    """A printable label for each of these file names, with no two alike.

    A tab is shown just as a backslash and a `t` are. Where two names meet so, the one that was
    escaped is followed by a slash, which no file name has, and by its bytes as in a URL.
    """
    labels = {name: printable(name) for name in names}
    uses = Counter(labels.values())
    for name, label in labels.items():
        if uses[label] > 1 and label != name:
            labels[name] = f"{label}/{quote(name, errors='surrogateescape')}"
    return labels


def listed(items: Collection[object], most: int = 5) -> str:
    """The first few items, and how many were left out."""
    names = [str(item) for item in islice(items, most)]
    more = f" and {len(items) - most:,} more" if len(items) > most else ""
    return ", ".join(names) + more

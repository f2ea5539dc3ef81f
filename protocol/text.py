"""Making users' text safe to show in a message, a terminal or a metric label."""

from collections import Counter
from collections.abc import Collection
from itertools import islice
from urllib.parse import quote


def printable(text: str) -> str:
    """Return `text` with escapes in place of control characters and of bytes that were not UTF-8.

    Call this where text is shown, and not where a message is put together.
    """
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def distinct_labels(names: Collection[str]) -> dict[str, str]:
    """Return a printable label for each of these file names, with no two labels alike.

    `printable` shows a tab just as it shows a backslash and a `t`. Where two names collide like that,
    the one that was escaped is followed by a slash, which no file name has, and by its bytes as in a URL.
    """
    labels = {name: printable(name) for name in names}
    uses = Counter(labels.values())
    for name, label in labels.items():
        if uses[label] > 1 and label != name:
            labels[name] = f"{label}/{quote(name, errors='surrogateescape')}"
    return labels


def listed(items: Collection[object], most: int = 5) -> str:
    """Join the first few items with commas, and say how many were left out."""
    names = [str(item) for item in islice(items, most)]
    more = f" and {len(items) - most:,} more" if len(items) > most else ""
    return ", ".join(names) + more


def counted(number: int, noun: str) -> str:
    """Return a count with its noun, such as "1 file" or "2,000 files"."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"

"""The names of a set's three files. The watcher imports this module, so it must stay light."""

import re

_FILE = re.compile(r"([^./][^/]*)_tokenize\.txt|cal_([^./][^/]*)_[qd]\.npz")


def set_files(name: str) -> tuple[str, str, str]:
    """Return the file names of the tokens, the query embeddings and the document embeddings."""
    return f"{name}_tokenize.txt", f"cal_{name}_q.npz", f"cal_{name}_d.npz"


def set_of(file: str) -> str | None:
    """Return the name of the set that a file belongs to, or None."""
    match = _FILE.fullmatch(file)
    return (match[1] or match[2]) if match else None


def is_set_file(file: str) -> bool:
    return set_of(file) is not None

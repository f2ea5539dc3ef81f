from typing import NamedTuple


class Head(NamedTuple):
    """A shard's first documents, in the store."""

    piece: str
    documents: int
    dtype: str
    separator: int

"""The digest of each shard's beginning, which is kept after the shard has gone."""

from collections.abc import Iterable
from dataclasses import dataclass

from shardfeed.daemon.store.catalog import Catalog
from shardfeed.protocol.streams.tokens.ledger import MAX_SHARDS

_MOST_PREFIXES = 2 * MAX_SHARDS


@dataclass(frozen=True)
class Prefix:
    digest: str
    surveyed: float
    """The time of the survey, on the wall clock. The oldest prefixes are dropped first."""


class Prefixes:
    """The digest of each shard's first bytes, by the digest of the whole. It outlives the shard.

    With it, a token stream finds a shard that has grown under a new name without trying every pair.
    """

    def __init__(self, catalog: Catalog) -> None:
        self._by_shard = catalog.table("prefixes", Prefix)

    def add(self, shard_digest: str, prefix: Prefix) -> None:
        self._by_shard[shard_digest] = prefix
        if len(self._by_shard) > _MOST_PREFIXES:
            by_age = sorted(self._by_shard, key=lambda key: self._by_shard[key].surveyed)
            for key in by_age[: _MOST_PREFIXES // 10]:
                del self._by_shard[key]

    def of(self, shard_digests: Iterable[str]) -> dict[str, str]:
        """Return the prefix's digest for each of these shards that is remembered."""
        return {key: found.digest for key in shard_digests if (found := self._by_shard.get(key))}

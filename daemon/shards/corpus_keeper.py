"""The supervisor's side of the corpus: store the list of readable shards whenever it changes."""

import time
from typing import Any, NamedTuple

from shardfeed.daemon.building.job import Job
from shardfeed.protocol.objects import version_of
from shardfeed.protocol.streams.tokens.corpus import pack_corpus
from shardfeed.protocol.streams.tokens.shard import Shard

_SETBACK_KEY = "/corpus"  # no shard has this name


class CorpusRecord(NamedTuple):
    key: str
    shards: int
    tokens: int
    built: float


class CorpusKeeper:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._records = job.shop.catalog.table("corpus", CorpusRecord)
        self._stored: list[Shard] = []

    @property
    def record(self) -> CorpusRecord | None:
        return self._records.get("current")

    def update(self, shards: list[Shard]) -> None:
        inventory, before = self._job.shop.inventory, self.record
        if not shards:
            self._records.pop("current", None)
        elif not (shards == self._stored and before and before.key in inventory):
            try:
                key = inventory.store.put("corpus", pack_corpus(shards))
            except OSError as failure:
                self._job.judge(_SETBACK_KEY, None, inventory.store.state_dir, failure)
                return
            inventory.register(key)
            built = before.built if before and before.key == key else time.time()
            tokens = sum([shard.tokens for shard in shards])
            self._records["current"] = CorpusRecord(key, len(shards), tokens, built)
        self._stored = shards
        if before:
            inventory.touch([before.key])

    def summary(self) -> dict[str, Any]:
        key, shards, tokens, _ = self.record or ("", 0, 0, 0)
        return {"snapshot": version_of(key) or None, "shards": shards, "tokens": tokens}

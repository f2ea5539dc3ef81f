"""The shards job: survey the shards that changed, then update val.bin and the corpus from them."""

import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from shardfeed.daemon.building.builder import Outcome, Task
from shardfeed.daemon.building.job import BuilderCrashError, Job, Steps, Version, Workshop
from shardfeed.daemon.problems import Problem, error
from shardfeed.daemon.shards.corpus_keeper import CorpusKeeper
from shardfeed.daemon.shards.names import Look, files_of, looks_of
from shardfeed.daemon.shards.survey import Order, Recipe, Survey, no_longer_held, survey_shards
from shardfeed.daemon.val.head import Head
from shardfeed.daemon.val.keeper import ValKeeper
from shardfeed.daemon.watching.scan import Area, Listing
from shardfeed.protocol.streams.tokens.ledger import MAX_SHARDS
from shardfeed.protocol.streams.tokens.names import is_shard_file
from shardfeed.protocol.streams.tokens.shard import Shard

_SHARDS_A_TASK = 512
_LONGEST_RECHECK_SECONDS = 3600


class ShardRecord(NamedTuple):
    look: Look | None = None
    """The files as last surveyed. None forces a new survey."""
    recipe: tuple[Any, ...] = ()
    shard: Shard | None = None
    """None while token streams cannot read it."""
    head: Head | None = None
    """The last good head."""
    problems: tuple[Problem, ...] = ()
    unfinished: bool = False

    @classmethod
    def saved(
        cls, look: Any, recipe: Any, shard: Any, head: Any, found: Any, *rest: Any
    ) -> "ShardRecord":
        problems = tuple(Problem(*fields) for fields in found)
        return cls(look, recipe, shard and Shard(*shard), head and Head(*head), problems, *rest)


class ShardsJob(Job):
    name = "val"
    keeps_builder = True

    def __init__(self, shop: Workshop) -> None:
        super().__init__(shop)
        self.val, self.corpus = ValKeeper(self), CorpusKeeper(self)
        self._records = shop.catalog.table("shards", ShardRecord.saved)
        self._rewritten: set[str] = set()
        self._too_many: Problem | None = None
        self._recheck_at, self._recheck_after = 0.0, 0.0

    @property
    def folder(self) -> Path:
        return self.shop.config.resolve(self.shop.config.shards.dir)

    @property
    def has_shards(self) -> bool:
        return any(record.shard or record.problems for record in self._records.rows.values())

    def area(self) -> Area:
        config = self.shop.config
        outputs = tuple(config.outputs.values())
        return Area(self.name, self.folder, is_shard_file, outputs, True, config.state_dir)

    def deliver(self, listing: Listing) -> None:
        self._rewritten |= listing.rewritten
        super().deliver(listing)

    def reconfigured(self) -> None:
        super().reconfigured()
        self.val.reconfigured()

    def reconcile(self) -> Steps:
        assert self.listing is not None
        listing, records = self.listing, self._records.rows
        looks = looks_of(listing.files)
        self._too_many = self._count_problem(len(looks))
        if self._too_many:
            return
        self._forget_looks()
        # No shard at all may be an unmounted volume, so then nothing is forgotten.
        for name in records.keys() - looks.keys() if looks else ():
            if name not in listing.unsettled and not listing.hides(name):
                del self._records[name]
        names = looks.keys() | records.keys()
        matched = self.val.choose(names)

        orders, in_doubt = self._orders(listing, looks, matched)
        for first in range(0, len(orders), _SHARDS_A_TASK):
            yield from self._survey(orders[first : first + _SHARDS_A_TASK])
        yield from self.val.update(self._heads() if looks else {})
        if looks:
            yield from self._withdraw([*in_doubt, *(records.keys() - looks.keys())])
            self.corpus.update([record.shard for record in records.values() if record.shard])
        if any(record.unfinished for record in records.values()):
            self.wake(self._recheck_at)

    def _count_problem(self, shards: int) -> Problem | None:
        cause = f"it holds {shards:,} shards, and the limit is {MAX_SHARDS:,}"
        return (
            error(self.folder, cause, "Merge some, or use two roots")
            if shards > MAX_SHARDS
            else None
        )

    def _forget_looks(self) -> None:
        """Force a new survey where the bytes may have changed under the same stamp."""
        stale, self._rewritten = self._rewritten & self._records.rows.keys(), set()
        if (now := time.monotonic()) >= self._recheck_at:
            unfinished = {name for name, record in self._records.rows.items() if record.unfinished}
            stale |= unfinished
            # Less and less often, since a shard may end in zeros for good.
            wait = 2 * self._recheck_after if unfinished else 0
            least = self.shop.config.watch.rescan_seconds * (1 + len(unfinished) // 100)
            self._recheck_after = max(least, min(wait, _LONGEST_RECHECK_SECONDS))
            self._recheck_at = now + self._recheck_after
        for name in stale:
            self._records[name] = self._records[name]._replace(look=None)

    def _orders(
        self, listing: Listing, looks: dict[str, Look], matched: frozenset[str]
    ) -> tuple[list[Order], list[str]]:
        """The shards to survey now, and those that changed but must wait."""
        config, stored = self.shop.config, self.shop.inventory.entries.rows
        shards = config.shards
        before = shards.separator_position == "before"
        for_tokens = Recipe(shards.dtype, shards.separator, before, shards.allow_zero_tail, 0)
        for_val = for_tokens._replace(documents=config.val.docs_per_source)
        orders, waiting, records = [], [], self._records.rows
        for name, look in looks.items():
            record, recipe = records.get(name), for_val if name in matched else for_tokens
            if record and record.head and record.head.piece not in stored:
                record = self._records[name] = record._replace(look=None, head=None)
            if record and record.look == look and record.recipe == recipe:
                continue
            if listing.unsettled.isdisjoint(files_of(name)) and self.may_try(name, look):
                orders.append(Order(name, look, recipe))
            else:
                waiting.append(name)
        return sorted(orders), waiting

    def _survey(self, orders: list[Order]) -> Steps:
        outcomes, failure = yield Task(
            survey_shards, self.folder, self.shop.inventory.store, orders
        )
        if failure:
            culprit = failure.item if isinstance(failure, BuilderCrashError) else ""
            blamed = [order for order in orders if order.name == culprit] or orders
            for order in blamed:
                self._record(order, Outcome(None, failure))
            if innocent := [order for order in orders if order not in blamed]:
                yield from self._survey(innocent)
            return
        for order, outcome in zip(orders, outcomes, strict=True):
            self._record(order, outcome)

    def _record(self, order: Order, outcome: Outcome) -> None:
        name, look, recipe = order
        before = self._records.get(name, ShardRecord())
        rejection = self.judge(name, look, self.folder / name, outcome.failure)
        survey: Survey | None = outcome.value
        if survey:
            if survey.head:
                self.shop.inventory.register(survey.head.piece)
            head = survey.head or (before.head if survey.unfinished else None)
            after = ShardRecord(
                look, recipe, survey.shard, head, survey.warnings, survey.unfinished
            )
            self._records[name] = after
        elif rejection:
            self._records[name] = ShardRecord(look, recipe, None, before.head, (rejection,))
        else:
            self.wake()  # the next pass checks whether token streams can still read it

    def _heads(self) -> dict[str, Head]:
        """A last good head that was cut under another dtype or separator would corrupt val.bin."""
        shards = self.shop.config.shards
        encoding = shards.dtype, shards.separator
        return {
            name: head
            for name, record in self._records.rows.items()
            if (head := record.head) and head[2:] == encoding
        }

    def _withdraw(self, names: list[str]) -> Steps:
        """Keep new rounds away from a shard that is being rewritten, before it has settled."""
        records = self._records
        shards = [shard for name in names if name in records and (shard := records[name].shard)]
        if shards:
            lost, _ = yield Task(no_longer_held, self.folder, shards)
            for name in lost or ():
                records[name] = records[name]._replace(look=None, shard=None)

    def standing_problems(self) -> Iterator[Problem]:
        if self._too_many:
            yield self._too_many
        present = self.listing.files if self.listing else {}
        for name, record in self._records.rows.items():
            if record.problems and name in present:
                yield from record.problems
        yield from self.val.problems()

    def versions(self) -> Iterator[Version]:
        return self.val.versions()

    def objects(self) -> Iterator[str]:
        yield from (record.head.piece for record in self._records.rows.values() if record.head)
        yield from self.val.objects()
        if self.corpus.record:
            yield self.corpus.record.key

    def summary(self) -> dict[str, Any]:
        return self.val.summary()

"""The supervisor's side of val.bin: decide when to assemble it, and remember what is in service."""

import difflib
import time
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

from shardfeed.daemon.building.builder import Task
from shardfeed.daemon.building.job import Job, Steps, Version, stamp_after
from shardfeed.daemon.problems import Problem, warning
from shardfeed.daemon.val import sources
from shardfeed.daemon.val.assemble import Assembled, assemble, restore
from shardfeed.daemon.val.head import Head
from shardfeed.protocol.objects import version_of
from shardfeed.protocol.stamp import Stamp, stamp_at
from shardfeed.protocol.streams.validation.manifest import Encoding
from shardfeed.protocol.text import listed

_MANY_SOURCES = 64
_SETBACK_KEY = "/val.bin"  # no shard has this name


class ValRecord(NamedTuple):
    key: str
    joined_pieces: tuple[str, ...]
    sources: int
    documents: int
    tokens: int
    built: float
    stamps: tuple[Stamp, ...]


class ValKeeper:
    def __init__(self, job: Job) -> None:
        self._job, self._shop = job, job.shop
        self._records = job.shop.catalog.table("val", ValRecord)
        self._names: Collection[str] | None = None
        self._selection = sources.Selection([], frozenset(), [])
        self._plan: sources.Plan = []
        self._has_planned = False
        self._published: object = None
        self._refusal: Problem | None = None

    @property
    def record(self) -> ValRecord | None:
        return self._records.get("current")

    def reconfigured(self) -> None:
        self._names = self._published = None

    def choose(self, names: Collection[str]) -> frozenset[str]:
        """The shards among `names` that `[val]` matches."""
        if names != self._names:
            val = self._shop.config.val
            self._names = names
            self._selection = sources.select(names, val.sources, val.exclude, val.group_by)
        return self._selection.shards

    def update(self, heads: Mapping[str, Head]) -> Steps:
        """Publish these heads. With none, keep the last version, and put its files back if need be."""
        config, store, record = self._shop.config, self._shop.inventory.store, self.record
        self._plan = sources.plan(self._selection, heads, config.val.docs_per_source)
        self._has_planned = True
        encoding = Encoding(config.val.format, config.shards.dtype, config.shards.separator)
        outputs = self._shop.output("val.bin"), self._shop.output("val.json")
        wanted = encoding, self._plan
        stored = record is not None and all(key in self._shop.inventory for key in self.objects())
        in_place = record and record.stamps == tuple(stamp_at(output.path) for output in outputs)
        if self._plan and not (
            wanted == self._published and (self._refusal or (stored and in_place))
        ):
            task = Task(assemble, store, outputs, encoding, self._plan)
        elif record and stored and not in_place:
            task = Task(restore, store, outputs, record.key)
        else:
            return
        if not self._job.may_try(_SETBACK_KEY, wanted):
            return
        assembled, failure = yield task
        self._refusal = self._job.judge(_SETBACK_KEY, wanted, outputs[0].path, failure)
        self._published = None if failure and not self._refusal else wanted
        if assembled:
            self._record(assembled)

    def _record(self, assembled: Assembled) -> None:
        inventory, before = self._shop.inventory, self.record
        for key in (assembled.key, *assembled.joined_pieces):
            inventory.register(key)
        if before:
            inventory.touch([before.key])
        paths = (self._shop.config.outputs[name] for name in ("val.bin", "val.json"))
        built = before.built if before and before.key == assembled.key else time.time()
        stamps = tuple(map(stamp_after, assembled.outputs, paths))
        self._records["current"] = ValRecord(*assembled[:5], built, stamps)

    def objects(self) -> tuple[str, ...]:
        return (self.record.key, *self.record.joined_pieces) if self.record else ()

    def versions(self) -> Iterator[Version]:
        if record := self.record:
            yield Version("val", "val.bin", version_of(record.key), record.built)

    def summary(self) -> dict[str, Any]:
        if (record := self.record) is None:
            return {}
        return {"sources": record.sources, "documents": record.documents, "tokens": record.tokens}

    def listed_sources(self) -> list[dict[str, Any]]:
        return [
            {"name": name, "documents": sum([part[2] for part in parts])}
            for name, parts in self._plan
        ]

    def problems(self) -> Iterator[Problem]:
        config = self._shop.config
        if self._refusal:
            yield self._refusal
        for entry in self._selection.missing if self._names else ():
            yield self._missing(entry)
        if len(self._plan) > _MANY_SOURCES:
            cause = f"it has more than {_MANY_SOURCES} sources, and grows with every shard"
            remedy = "Set val.group_by, so that the shards of one corpus are one source"
            yield warning(config.outputs["val.bin"], cause, remedy)
        if self.record and self._has_planned and not self._plan:
            cause = "no shard gives it a document now, so it stays as it was"
            remedy = f"Check that {config.shards.dir} is mounted and holds what val.sources names"
            yield warning(config.outputs["val.bin"], cause, remedy)
        holders: dict[str, list[str]] = {}
        for name, parts in self._plan:
            for part in parts:
                holders.setdefault(part[0], []).append(name)
        for names in (names for names in holders.values() if len(names) > 1):
            cause = f"{listed(names)} begin with the same documents, so it holds them twice or more"
            remedy = "Remove the copy, or list it in val.exclude"
            yield warning(config.outputs["val.bin"], cause, remedy)

    def _missing(self, entry: str) -> Problem:
        config = self._shop.config
        remedy = "It joins val.bin when it lands"
        if self._names and len(self._names) * len(self._selection.missing) < 2000:
            base = entry.removeprefix(f"{config.shards.dir}/")
            for nearest in difflib.get_close_matches(base, self._names, n=1, cutoff=0.9):
                remedy += f"; the nearest shard is {nearest}"
        return warning(
            config.file, f"no shard in {config.shards.dir} matches {entry}", remedy, "val.sources"
        )

"""The BPE job: export the table when the tokenizer's content changes, and keep its file in place."""

import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from shardfeed.daemon.bpe.export import Exported, Recipe, export_table, publish_table
from shardfeed.daemon.bpe.source import is_tokenizer_file
from shardfeed.daemon.building.builder import Task
from shardfeed.daemon.building.job import Job, Steps, Version, Workshop, stamp_after
from shardfeed.daemon.config.schema import HUB_PREFIX
from shardfeed.daemon.problems import Problem, warning
from shardfeed.daemon.watching.scan import Area, Listing
from shardfeed.protocol.objects import version_of
from shardfeed.protocol.stamp import Stamp, stamp_at

OUTPUT = "tokenizer.bpe.bin"


class BpeRecord(NamedTuple):
    look: Any = None
    """The recipe and the tokenizer's files, as last examined."""
    rejection: Problem | None = None
    exported: Exported | None = None
    built: float = 0.0
    stamp: Stamp | None = None
    """Of the output, when it last held the exported table."""

    @classmethod
    def saved(cls, look: Any, rejection: Any, fields: Any, *rest: Any) -> "BpeRecord":
        exported = fields and Exported(*fields)
        if exported:
            warnings = tuple(Problem(*problem) for problem in exported.warnings)
            exported = exported._replace(recipe=Recipe(*exported.recipe), warnings=warnings)
        return cls(look, rejection and Problem(*rejection), exported, *rest)


class BpeJob(Job):
    name = "bpe"

    def __init__(self, shop: Workshop, has_shards: Callable[[], bool]) -> None:
        super().__init__(shop)
        self._records = shop.catalog.table("bpe", BpeRecord.saved)
        self._has_shards = has_shards
        self._asked_hub = False

    @property
    def record(self) -> BpeRecord:
        return self._records.get("current", BpeRecord())

    @property
    def location(self) -> Path | str:
        """A path, or the name of a repository on the hub."""
        source = self.shop.config.bpe.source
        if source.startswith(HUB_PREFIX):
            return source.removeprefix(HUB_PREFIX)
        return self.shop.config.resolve(source)

    def area(self) -> Area:
        location, outputs = self.location, tuple(self.shop.config.outputs.values())
        if isinstance(location, str):
            return Area(self.name, None, is_tokenizer_file, outputs)
        if location.suffix.lower() == ".json":
            return Area(self.name, location.parent, location.name.__eq__, outputs)
        return Area(self.name, location, is_tokenizer_file, outputs)

    def reconfigured(self) -> None:
        super().reconfigured()
        self._asked_hub = False

    def deliver(self, listing: Listing) -> None:
        if listing.rewritten:
            self._update(look=None)
        super().deliver(listing)

    def reconcile(self) -> Steps:
        assert self.listing is not None
        listing, bpe = self.listing, self.shop.config.bpe
        recipe = Recipe(bpe.source, tuple(bpe.special_tokens), bpe.entries)
        look = recipe, tuple(sorted(listing.files.items()))
        if (exported := self.record.exported) and exported.key not in self.shop.inventory:
            self._records["current"] = BpeRecord()
        on_hub = isinstance(self.location, str)
        stale = look != self.record.look or (on_hub and not self._asked_hub)
        readable = (on_hub or listing.files) and not (listing.unsettled or listing.unreadable)
        if stale and readable and self.may_try("source", look):
            yield from self._export(recipe, look)
        exported, output = self.record.exported, self.shop.output(OUTPUT)
        in_place = self.record.stamp is not None and stamp_at(output.path) == self.record.stamp
        if exported and not in_place and self.may_try(OUTPUT, exported.key):
            store = self.shop.inventory.store
            published, failure = yield Task(publish_table, store, exported.key, output)
            self.judge(OUTPUT, exported.key, output.path, failure)
            if published:
                self._update(stamp=stamp_after(published, output.path))

    def _export(self, recipe: Recipe, look: Any) -> Steps:
        inventory, before, folder = self.shop.inventory, self.record.exported, self.area().folder
        stamps = {folder / name: stamp for name, stamp in look[1]} if folder else {}
        task = Task(export_table, inventory.store, recipe, self.location, stamps, before)
        exported, failure = yield task
        rejection = self.judge("source", look, recipe.source, failure)
        if exported or rejection:
            self._asked_hub = True
            self._update(look=look, rejection=rejection, exported=exported or before)
        if exported:
            inventory.register(exported.key)
            if not before or before.key != exported.key:
                inventory.touch([before.key] if before else [])
                self._update(built=time.time(), stamp=None)

    def _update(self, **changes: Any) -> None:
        self._records["current"] = self.record._replace(**changes)

    def standing_problems(self) -> Iterator[Problem]:
        config, (_, rejection, exported, *_) = self.shop.config, self.record
        absent = isinstance(self.location, Path) and self.listing and not self.listing.files
        if rejection and not absent:
            yield rejection
        if not exported:
            return
        yield from exported.warnings
        if absent:
            cause = "there is no tokenizer here now, so the table stays as it was"
            yield warning(self.location, cause, "Put it back, or change bpe.source")
        separator = config.shards.separator
        if (
            self._has_shards()
            and separator < exported.tokens
            and separator not in exported.added_ids
        ):
            yield warning(
                config.file,
                f"{separator} is an ordinary token of {config.bpe.source}, so text can hold it",
                "If the shards were made with this tokenizer, use its end-of-text id",
                "shards.separator",
            )

    def versions(self) -> Iterator[Version]:
        if (exported := self.record.exported) and self.record.stamp:
            yield Version("bpe", OUTPUT, version_of(exported.key), self.record.built)

    def objects(self) -> list[str]:
        return [exported.key] if (exported := self.record.exported) else []

    def summary(self) -> dict[str, Any]:
        exported = self.record.exported
        return {"tokens": exported.tokens, "merges": exported.merges} if exported else {}

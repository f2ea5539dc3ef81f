"""The calibration job: compile each set whose files changed, once all three have landed."""

import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from shardfeed.daemon.building.builder import Task
from shardfeed.daemon.building.job import Job, Steps, Version, Workshop
from shardfeed.daemon.calibration.compile import Compiled, Recipe, compile_set
from shardfeed.daemon.calibration.names import files_of, is_set_file, set_of
from shardfeed.daemon.problems import Problem, warning
from shardfeed.daemon.watching.scan import Area, Listing
from shardfeed.protocol.objects import version_of
from shardfeed.protocol.stamp import Stamp, stamp_at

Look = tuple[Recipe, tuple[Stamp, ...]]


class SetRecord(NamedTuple):
    look: Look | None = None
    """The recipe and the three files, as last examined."""
    rejection: Problem | None = None
    compiled: Compiled | None = None
    """The last good snapshot."""
    stamps: tuple[Stamp | None, ...] = ()
    """Of the files that it was compiled from."""
    left_behind: tuple[str, ...] = ()
    """The files that did not change when the others did."""
    built: float = 0.0

    @classmethod
    def saved(cls, look: Any, rejection: Any, fields: Any, *rest: Any) -> "SetRecord":
        compiled = fields and Compiled._make([*fields[:3], tuple(Problem(*p) for p in fields[3])])
        return cls(look, rejection and Problem(*rejection), compiled, *rest)


class CalibrationJob(Job):
    name = "calibration"

    def __init__(self, shop: Workshop) -> None:
        super().__init__(shop)
        self.records = shop.catalog.table("sets", SetRecord.saved)
        self._changed_at: dict[str, tuple[object, float]] = {}
        self._waiting: dict[str, tuple[str, ...]] = {}
        """The sets that wait for some of their files, and which."""
        self._overdue: set[str] = set()
        self._building: str | None = None

    @property
    def folder(self) -> Path:
        return self.shop.config.resolve(self.shop.config.calibration.dir)

    @property
    def names(self) -> list[str]:
        files = self.listing.files if self.listing else {}
        return sorted({*self.records, *filter(None, map(set_of, files))})

    def area(self) -> Area:
        return Area(self.name, self.folder, is_set_file)

    def deliver(self, listing: Listing) -> None:
        for file in listing.rewritten:
            if (name := set_of(file)) and (record := self.records.get(name)):
                pairs = zip(files_of(name), record.stamps, strict=False)
                stamps = tuple(None if own == file else stamp for own, stamp in pairs)
                self.records[name] = record._replace(look=None, stamps=stamps)
        super().deliver(listing)

    def reconcile(self) -> Steps:
        names = self.names
        self._waiting = {name: files for name, files in self._waiting.items() if name in names}
        self._changed_at = {name: seen for name, seen in self._changed_at.items() if name in names}
        # Small sets first, so that a large one holds up as little as possible.
        for name in sorted(names, key=lambda name: sum(s[0] for s in self._stamps(name) if s)):
            self._forget_if_lost(name)
            if look := self._wanted(name):
                yield from self._compile(name, look)

    def _stamps(self, name: str) -> tuple[Stamp | None, ...]:
        return tuple(
            self.listing.files.get(file) if self.listing else None for file in files_of(name)
        )

    def _forget_if_lost(self, name: str) -> None:
        """Forget a snapshot that is damaged, and a set whose files have long been gone."""
        if (record := self.records.get(name)) is None:
            return
        entry = record.compiled and self.shop.inventory.entries.get(record.compiled.key)
        if record.compiled and not entry:
            self.records[name] = record._replace(look=None, compiled=None)
        if not any(self._stamps(name)) and self.listing and not self.listing.unreadable:
            config = self.shop.config
            kept = max(
                config.server.retention_days * 86_400, config.calibration.partial_wait_seconds
            )
            since = max(entry.used if entry else 0, self._since(name, None, time.time()))
            if not entry or (left := since + kept - time.time()) < 0:
                del self.records[name]
            else:
                self.wake(time.monotonic() + left)

    def _since(self, name: str, state: object, now: float) -> float:
        """When the set's files were first seen in this state."""
        seen = self._changed_at.get(name)
        if seen is None or seen[0] != state:
            seen = self._changed_at[name] = state, now
        return seen[1]

    def _wanted(self, name: str) -> Look | None:
        """The look to compile now, if there is one."""
        assert self.listing is not None
        settings, record = self.shop.config.calibration, self.records.get(name, SetRecord())
        prefixes = tuple(settings.query_prefix), tuple(settings.doc_prefix)
        recipe = Recipe(settings.dim, *prefixes, settings.bos, settings.eos, settings.pad)
        files, stamps = files_of(name), self._stamps(name)
        look = recipe, tuple(stamp for stamp in stamps if stamp)
        self._waiting.pop(name, None)
        self._overdue.discard(name)
        if look == record.look:
            self._changed_at.pop(name, None)
            return None
        missing = tuple(file for file, stamp in zip(files, stamps, strict=True) if not stamp)
        since = self._since(name, stamps if any(stamps) else None, time.time())
        left = since + settings.partial_wait_seconds - time.time() if self.shop.serving else 0
        awaited = missing or (self._left_behind(name, record, stamps) if left > 0 else ())
        if awaited:
            self._waiting[name] = awaited
            if left > 0:
                self.wake(time.monotonic() + left)
            else:
                self._overdue.add(name)
            return None
        ready = self.listing.unsettled.isdisjoint(files) and self.may_try(name, look)
        return look if ready else None

    def _left_behind(
        self, name: str, record: SetRecord, stamps: tuple[Stamp | None, ...]
    ) -> tuple[str, ...]:
        """The files that have not changed along with the others since the last good snapshot."""
        if not record.stamps or stamps == record.stamps:
            return ()
        pairs = zip(files_of(name), stamps, record.stamps, strict=True)
        same = tuple(file for file, now, before in pairs if now == before)
        # Files that arrive late complete the earlier change. They do not begin a new one.
        if set(record.left_behind) - set(same):
            return tuple(file for file in record.left_behind if file in same)
        return same

    def _compile(self, name: str, look: Look) -> Steps:
        inventory, (recipe, stamps) = self.shop.inventory, look
        self._building = name
        try:
            task = Task(compile_set, inventory.store, self.folder, name, stamps, recipe)
            compiled, failure = yield task
        finally:
            self._building = None
        before = self.records.get(name, SetRecord())
        if rejection := self.judge(name, look, self.folder / files_of(name)[0], failure):
            self.records[name] = before._replace(look=look, rejection=rejection)
        if not compiled:
            return
        inventory.register(compiled.key)
        inventory.touch([before.compiled.key] if before.compiled else [])
        left_behind, built = self._left_behind(name, before, stamps), time.time()
        if before.compiled and before.compiled.key == compiled.key:
            # Nothing new was published. Touching a file that was left behind vouches for it.
            left_behind = tuple(file for file in before.left_behind if file in left_behind)
            built = before.built
        if stamps == before.stamps:
            left_behind = before.left_behind
        self.records[name] = SetRecord(look, None, compiled, stamps, left_behind, built)

    def refusal(self, name: str) -> Problem | None:
        """Why a set has no snapshot, unless its files have changed since or it is being built."""
        record, on_disk = self.records.get(name), self.on_disk(name)
        if record and record.rejection and record.look and record.look[1] == on_disk:
            return None if name == self._building else record.rejection
        return self.setback_of(name) if on_disk == self._stamps(name) else None

    def is_pending(self, name: str) -> bool:
        """Whether the set's files are all there, and have yet to be compiled as they are now."""
        (look, _, compiled, *_), on_disk = self.records.get(name, SetRecord()), self.on_disk(name)
        lost = compiled is not None and compiled.key not in self.shop.inventory
        return all(on_disk) and (lost or name == self._building or not look or look[1] != on_disk)

    def on_disk(self, name: str) -> tuple[Stamp | None, ...]:
        """The set's files right now, which the watcher may not have reported yet."""
        return tuple(stamp_at(self.folder / f) if is_set_file(f) else None for f in files_of(name))

    def waiting_for(self, name: str) -> tuple[str, ...]:
        return self._waiting.get(name, ())

    def standing_problems(self) -> Iterator[Problem]:
        for name in self.names:
            record, text = self.records.get(name, SetRecord()), self.folder / files_of(name)[0]
            if record.rejection and all(self._stamps(name)):
                yield record.rejection
            if record.compiled:
                yield from record.compiled.warnings
            if record.left_behind:
                yield warning(
                    text,
                    f"set {name} was published though {' and '.join(record.left_behind)} did not "
                    "change with the rest, so its tokens and embeddings may not belong together",
                    "Replace what is old, or touch it if it is right",
                )
            if name in self._overdue:
                serving = "; its last snapshot stays in service" if record.compiled else ""
                cause = f"set {name} lacks {' and '.join(self._waiting[name])}{serving}"
                yield warning(text, cause, "It is built when all three files are there")

    def versions(self) -> Iterator[Version]:
        for name, record in sorted(self.records.rows.items()):
            if record.compiled:
                yield Version("calibration", name, version_of(record.compiled.key), record.built)

    def objects(self) -> list[str]:
        return [record.compiled.key for record in self.records.values() if record.compiled]

    def listed_sets(self) -> Iterator[dict[str, Any]]:
        for name in self.names:
            record = self.records.get(name, SetRecord())
            compiled = record.compiled
            if name == self._building:
                state = "building"
            elif name not in self._waiting and (record.rejection or self.setback_of(name)):
                state = "rejected"
            else:
                state = "ready" if compiled and name not in self._waiting else "waiting"
            yield {
                "name": name,
                "state": state,
                "snapshot": compiled and version_of(compiled.key),
                "samples": compiled and compiled.samples,
                "width": compiled and compiled.width,
                "waiting_for": list(self.waiting_for(name)),
            }

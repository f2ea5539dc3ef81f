"""The job that has each text file tokenized once it has landed, and keeps the results."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shardfeed.daemon.build.builds import SOLE, Builds, Tasks
from shardfeed.daemon.build.job import Job, JobContext
from shardfeed.daemon.build.target import Fingerprint
from shardfeed.daemon.build.task import Task
from shardfeed.daemon.build.writers import OpenFiles
from shardfeed.daemon.config.schema import Config
from shardfeed.daemon.jobs.text.names import shard_of, text_of, text_spec, unread_files
from shardfeed.daemon.jobs.text.receipt import find_stale_shards, stale_shards_error
from shardfeed.daemon.jobs.text.recipe import (
    separator_error,
    shards_named_for_texts,
    text_folder,
    text_settings,
    wanted_texts,
)
from shardfeed.daemon.jobs.text.task import Recipe, Tokenized, tokenize_file
from shardfeed.daemon.jobs.tokenizer.job import KnownTokenizer, TokenizerJob
from shardfeed.daemon.problems import Problem, error, missing_folder
from shardfeed.daemon.watching.listing import Listing, WatchSpec
from shardfeed.protocol.errors import NotReadyError
from shardfeed.protocol.objects import digest_of


@dataclass(frozen=True)
class _StaleShards:
    """The shards that were made from text with another tokenizer than the root's."""

    names: tuple[str, ...]


class TextJob(Job):
    name = "text"
    has_many_tasks = True

    def __init__(self, context: JobContext) -> None:
        super().__init__(context)
        self._files = self.builds.targets("texts", Tokenized, lambda _: ())
        self._stale = self.builds.targets("stale_shards", _StaleShards, lambda _: ())
        self._tokenizer, self._open = KnownTokenizer(self), OpenFiles(self)
        self._shards: Listing | None = None
        """The listing of the shards folder."""
        self._outdated: dict[str, None] = {}
        """The texts that have not been tokenized or rejected as they now are."""
        self._bytes_done = self._bytes_in_all = 0

    @classmethod
    def inputs(cls, config: Config) -> WatchSpec | None:
        return text_spec(folder) if (folder := text_folder(config)) else None

    @classmethod
    def settings(cls, config: Config) -> object:
        shards = config.shards
        return (
            config.text,
            text_settings(config),
            shards.is_set("separator"),
            shards.dir,
            shards.exclude,
        )

    def follows(self, other: Job) -> bool:
        return isinstance(other, TokenizerJob)

    def is_paused(self, builds: Builds) -> bool:
        return self.is_hung or (self._shards is not None and self._shards.hung is not None)

    @property
    def is_off(self) -> bool:
        return not (self._texts.files or self._stale_names)

    @property
    def has_results(self) -> bool:
        return any(True for _ in self.records_with_results()) and not self._outdated

    @property
    def settling(self) -> int:
        return len(self._texts.unsettled.union(self._open.names))

    def observe(self, listing: Listing) -> None:
        for name in listing.rewritten:
            self._files.invalidate(name)
        super().observe(listing)

    def reconcile(self) -> Tasks:
        if self._shards is None:
            return
        config, listing, folder = self.context.config, self._texts, self._folder
        names, common = wanted_texts(config, listing.files), self._common_settings()
        fingerprints = {name: Fingerprint(((name, listing.files[name]),), common) for name in names}
        for name in self._files.records.keys() - fingerprints.keys() - listing.unsettled:
            if not listing.hides(name):
                self._files.forget(name)
        self._outdated = dict.fromkeys(self._not_current(fingerprints))
        if not (names or self._stale_names or shards_named_for_texts(config, self._shards.files)):
            return
        yield from self._check_tokenizer()
        self._outdated = dict.fromkeys(self._not_current(fingerprints))
        settled = [name for name in self._outdated if name not in listing.unsettled]
        due = [name for name in settled if self._files.needs_build(name, fingerprints[name])]
        yield from self._open.check(folder, due if self._recipe() else [])
        due = [name for name in due if name not in self._open.names]
        self._bytes_done, self._bytes_in_all = 0, sum([listing.files[name].size for name in due])
        for name in due:
            yield from self._check_tokenizer()  # it may have changed during the last file
            if (recipe := self._recipe()) is None or self.is_paused(self.builds):
                return
            stamp, progress = listing.files[name], (self._bytes_done, self._bytes_in_all)
            if self._texts.files.get(name) == stamp:
                task = Task(tokenize_file, recipe, name, stamp, *progress)
                yield from self.builds.run(
                    self._files, name, fingerprints[name], task, folder / name
                )
            if self._files.is_current(name, fingerprints[name]):
                del self._outdated[name]
            self._bytes_done += stamp.size

    def explain_progress(self) -> NotReadyError | None:
        if not (self.is_running and self._outdated):
            return None
        done = min(self._bytes_in_all, max(self._bytes_done, self.report().done))
        return self.waiting_error("The daemon is tokenizing the text", done, self._bytes_in_all)

    def own_problems(self) -> Iterator[Problem]:
        config = self.context.config
        if (
            self.listing
            and self.listing.is_missing
            and config.text.is_set("dir")
            and config.text.dir
        ):
            yield missing_folder(config.file, "text.dir", self._folder)
        if obstacle := self._obstacle():
            yield obstacle
        yield from (problem for _, problem in self._rejections())
        yield from unread_files(self._folder, self._texts)
        yield from self._open.problems()

    def summary(self) -> dict[str, Any]:
        results = [one.result for one in self._files.records.values() if one.result]
        return {
            "files": len(results),
            "documents": sum([result.documents for result in results]),
            "tokens": sum([result.tokens for result in results]),
            "skipped": sum([result.skipped for result in results]),
            "pending": len(self._outdated),
        }

    # The shards job calls the methods of this group.

    def observe_shards(self, listing: Listing) -> None:
        """Take a listing of the shards folder. A shard that has gone is made again."""
        before, self._shards = self._shards, listing
        if before is None:
            results = ((name, one.result) for name, one in self._files.records.items())
            suspects = {
                name
                for name, result in results
                if not (result and listing.files.keys() >= set(result.files))
            }
        elif listing.files is before.files and listing.hung == before.hung:
            return
        else:
            gone = before.files.keys() - listing.files.keys()
            suspects = self._files.records.keys() & set(filter(None, map(text_of, gone)))
        for name in suspects:
            record = self._files.records[name]
            if not (
                self._files.is_building(name)
                or listing.hung
                or (before is None and record.rejection)
            ):
                self._files.invalidate(name)
        if self._stale_names:
            self._stale.invalidate(SOLE)
        if before is None or suspects or self._stale_names or listing.hung != before.hung:
            self.wake()

    def shards_to_come(self) -> Collection[str]:
        """Return the shard's name of each text that is there, excluded or not."""
        return list(map(shard_of, self._texts.files))

    def landing_shards(self) -> set[str]:
        return {shard_of(name) for name in (*self._outdated, *self._texts.unsettled)}

    def problems_by_shard(self) -> Iterator[tuple[str, Problem]]:
        """Yield each shard that is missing or outdated, with the error that waiting will not cure."""
        for name, cause in self._texts.unreadable.items():
            problem = error(self._folder / name, cause, "Make it readable")
            yield (
                shard_of(name) if text_spec(self._folder).wants(name) else f"{name or '.'}/",
                problem,
            )
        if obstacle := self._obstacle():
            blocked = (*map(shard_of, self._outdated), *self._stale_names)
            yield from ((name, obstacle) for name in blocked)
        for name, problem in self._rejections():
            yield shard_of(name), problem
        for name, retry in self._files.retries.items():
            if retry.problem and name not in self._texts.unsettled:
                yield shard_of(name), retry.problem

    @property
    def _texts(self) -> Listing:
        return self.listing if self.listing and self.context.config.text.dir else Listing()

    @property
    def _folder(self) -> Path:
        return text_folder(self.context.config) or self.context.config.root

    @property
    def _stale_names(self) -> tuple[str, ...]:
        stale = self._stale.last_good(SOLE)
        return stale.names if stale and self.context.config.text.dir else ()

    def _rejections(self) -> Iterator[tuple[str, Problem]]:
        for name, record in self._files.records.items():
            if record.rejection and name not in self._outdated and name in self._texts.files:
                yield name, record.rejection

    def _obstacle(self) -> Problem | None:
        """Return what keeps all text from being tokenized, if that matters now."""
        config = self.context.config
        if self._stale_names:
            return stale_shards_error(config.bpe.source, self._stale_names, self._texts.files)
        return (separator_error(config) or self._tokenizer.problem) if self._outdated else None

    def _not_current(self, fingerprints: dict[str, Fingerprint]) -> list[str]:
        return [name for name, own in fingerprints.items() if not self._files.is_current(name, own)]

    def _common_settings(self) -> str:
        """Return what each file's fingerprint has besides its stamp. The tokenizer is checked apart."""
        config, gates = self.context.config, self._texts.gates | self._tokenizer.gates
        audiences = digest_of(repr(sorted(map(repr, gates))).encode())
        return repr((config.text.column, config.shards.dtype, config.shards.dir, audiences))

    def _stale_fingerprint(self) -> Fingerprint:
        shards = self.context.config.shards
        return Fingerprint(
            settings=repr((self._tokenizer.identity, shards.separator, shards.dir, shards.exclude))
        )

    def _check_tokenizer(self) -> Tasks:
        """Find the tokenizer's identity, and whether the shards that are there were made with it."""
        config = self.context.config
        if separator_error(config) or not config.text.dir:
            return
        is_new = yield from self._tokenizer.update()
        identity, fingerprint = self._tokenizer.identity, self._stale_fingerprint()
        if identity and self._tokenizer.is_sound and self._stale.needs_build(SOLE, fingerprint):
            assert self._shards is not None
            folder = config.resolve(config.shards.dir)
            shards = shards_named_for_texts(config, self._shards.files)
            task = Task(find_stale_shards, folder, shards, identity, config.shards.separator)
            yield from self.builds.run(self._stale, SOLE, fingerprint, task, folder, _StaleShards)
            is_new = True
        if is_new:  # another tokenizer may take a file that the last one rejected
            for name in [name for name, one in self._files.records.items() if one.rejection]:
                self._files.invalidate(name)
                self.wake()

    def _recipe(self) -> Recipe | None:
        """Return what to tokenize with, or None if no shard may be made now."""
        config, tokenizer = self.context.config, self._tokenizer
        is_checked = self._stale.is_current(SOLE, self._stale_fingerprint())
        if not (tokenizer.identity and tokenizer.is_sound and is_checked) or self._obstacle():
            return None
        folders = self._folder, config.resolve(config.shards.dir)
        settings = text_settings(config)
        return Recipe(*folders, settings, tokenizer.request, tokenizer.identity, tokenizer.gates)

"""The job that has each surveyed shard indexed, and keeps the results."""

from collections.abc import Callable, Collection, Generator, Iterable, Iterator
from typing import Any

from shardfeed.daemon.build.builds import Tasks
from shardfeed.daemon.build.job import Job, JobContext
from shardfeed.daemon.build.target import Fingerprint
from shardfeed.daemon.build.task import Outcome, Task
from shardfeed.daemon.config.schema import Config
from shardfeed.daemon.corpus.index_file import INDEX_FORMAT, INDEX_KIND
from shardfeed.daemon.jobs.shards.folder import owners_of
from shardfeed.daemon.jobs.shards.index.task import (
    Indexed,
    IndexRequest,
    index_shard,
    is_still_readable,
)
from shardfeed.daemon.jobs.shards.survey_stage import shards_folder
from shardfeed.daemon.problems import Problem
from shardfeed.daemon.store.objects import ObjectKind
from shardfeed.daemon.watching.listing import Listing
from shardfeed.protocol.errors import NotReadyError
from shardfeed.protocol.streams.tokens.shard import Shard

_QUICK_BYTES, _QUICK_SHARDS = 8 << 20, 32
"""The most that the shards job's own builder indexes. That takes less time than to start another."""
_SHARDS_A_SECOND = 10_000
"""A corpus is published at most once in the time that this rate gives it, to bound what that costs."""
_LEAST_SECONDS_APART = 0.5


class IndexJob(Job):
    name = "index"
    stores = (ObjectKind(INDEX_KIND, "index of a shard"),)
    has_many_tasks = True

    def __init__(self, context: JobContext) -> None:
        super().__init__(context)
        self._targets = self.builds.targets("indexes", Indexed, lambda indexed: (indexed.key,))
        self.on_change: Callable[[float], None] = lambda _: None
        """Called with the time by which the corpus should be published again."""
        self._shards = Listing()
        """The listing of the shards folder."""
        self._readable: Collection[str] = ()
        self._outdated: dict[str, IndexRequest] = {}
        """The readable shards that have not been indexed or rejected as they now are."""
        self._queue: dict[str, IndexRequest] = {}
        """Those of them whose files can be read now."""
        self._by_inode: dict[int, Indexed] = {}
        """The earlier indexes of the queue's files."""
        self._bytes_done = self._bytes_left = 0
        """The bytes that were indexed since the queue was last empty, and those that are still in it."""

    @classmethod
    def settings(cls, config: Config) -> object:
        return config.shards

    @property
    def is_off(self) -> bool:
        return not self.context.config.shards.index

    @property
    def is_hung(self) -> bool:
        return self._shards.hung is not None

    @property
    def has_results(self) -> bool:
        return bool(self._targets.records)

    def reconcile(self) -> Tasks:
        while not self.is_hung and (names := list(filter(self._is_due, self._queue))):
            for name in names:
                if not self.is_hung and self._is_due(name):
                    yield from self._index(name)
                    apart = _LEAST_SECONDS_APART + len(self._targets.records) / _SHARDS_A_SECOND
                    self.on_change(self.context.clock() + apart)
            self.on_change(0)

    def notice_losses(self) -> None:
        super().notice_losses()
        self.on_change(0)

    def own_problems(self) -> Iterator[Problem]:
        for name, record in self._targets.records.items():
            if record.rejection and name not in self._outdated:
                yield record.rejection

    def summary(self) -> dict[str, Any]:
        results = [one for name in self._readable if (one := self.result(name))]
        documents = sum([result.documents for result in results])
        return {"shards": len(results), "documents": documents, "pending": len(self._outdated)}

    # The shards job calls the methods of this group.

    def observe_shards(self, listing: Listing) -> None:
        self._shards = listing
        for name in owners_of(listing.rewritten, listing.files):
            self._targets.invalidate(name)

    def follow(self, requests: Iterable[IndexRequest]) -> None:
        """Take these as the readable shards, and queue those that need to be indexed."""
        records, files = self._targets.records, self._shards.files
        wanted = {} if self.is_off else {request.shard.name: request for request in requests}
        self._readable = set(wanted)
        self._outdated = {
            name: request
            for name, request in wanted.items()
            if not self._targets.is_current(name, _fingerprint(request))
        }
        if not self._queue:
            self._bytes_done = 0
        self._queue = {
            name: request
            for name, request in self._outdated.items()
            if is_still_readable(request.files, files.get(name))
            and all(files.get(other) == stamp for other, stamp in request.files[1:])
        }
        self._bytes_left = sum([request.shard.nbytes for request in self._queue.values()])
        if self._queue:
            results = (one.result for one in records.values() if one.result and not one.lost)
            self._by_inode = {result.files[0][1].inode: result for result in results}
        self._forget(records.keys() - wanted.keys())

    def index_if_quick(self) -> Generator[Task, Outcome, bool]:
        """Yield the queue's tasks if they are small, and return whether there were any.

        Otherwise wake this job, to do them itself.
        """
        is_small = self._bytes_left <= _QUICK_BYTES and len(self._queue) <= _QUICK_SHARDS
        names = list(self._queue) if is_small and not self.is_running else []
        try:
            for name in names:
                if not self.is_hung and self._is_due(name):
                    yield from self._index(name)
        finally:
            if not self.is_running:
                self._targets.abandon_attempts()
            if self._queue:
                self.wake()
        return bool(names)

    @property
    def has_work(self) -> bool:
        """Whether any shard's index is expected to be made."""
        return any(self.is_coming(request.shard) for request in self._queue.values())

    def result(self, name: str) -> Indexed | None:
        """Return the index of a shard as it is now, if it has one."""
        record = self._targets.records.get(name)
        if record is None or record.rejection or name in self._outdated:
            return None
        return record.result

    def masked(self) -> set[str]:
        """Return the shards whose loss masks were last found to leave something out."""
        records = self._targets.records.items()
        return {name for name, one in records if one.result and one.result.is_masked}

    def problem_of(self, name: str) -> Problem | None:
        """Return why the shard has no index, if waiting is not expected to help."""
        if name in self._outdated:
            retry = self._targets.retries.get(name)
            return retry.problem if retry else None
        record = self._targets.records.get(name)
        return record.rejection if record else None

    def is_coming(self, shard: Shard) -> bool:
        """Return whether the shard's index is expected to be made, as things stand."""
        return shard.name in self._queue and self.problem_of(shard.name) is None

    def explain_wait(self) -> NotReadyError:
        """Return the error that tells a trainer how far the indexing is."""
        total = self._bytes_done + self._bytes_left
        done = min(total, max(self._bytes_done, self.report().done))
        return NotReadyError(
            f"The daemon is indexing the shards, and has read {done / 1e9:,.1f} of "
            f"{total / 1e9:,.1f} GB ({done / total if total else 1:.0%}).",
            progress=done,
            share=done / (total or 1),
        )

    def _is_due(self, name: str) -> bool:
        if name not in self._queue or self._targets.is_building(name):
            return False
        return self._targets.needs_build(name, _fingerprint(self._queue[name]))

    def _index(self, name: str) -> Tasks:
        request, folder = self._queue[name], shards_folder(self.context.config)
        earlier, fingerprint = self._by_inode.get(request.files[0][1].inode), _fingerprint(request)
        if earlier and earlier.key not in self.context.inventory:
            earlier = None
        progress = self._bytes_done, self._bytes_done + self._bytes_left
        task = Task(index_shard, folder, self.context.inventory.store, request, earlier, *progress)
        yield from self.builds.run(self._targets, name, fingerprint, task, folder / name)
        # The shard may have been surveyed again meanwhile.
        if (now := self._queue.get(name)) and self._targets.is_current(name, _fingerprint(now)):
            del self._queue[name], self._outdated[name]
            self._bytes_done += now.shard.nbytes
            self._bytes_left -= now.shard.nbytes

    def _forget(self, gone: set[str]) -> None:
        """Forget these shards, unless their files are still here and may need their indexes again."""
        if not gone:
            return
        records, files = self._targets.records, self._shards.files
        unindexed = () if self.is_off else files.keys() - (records.keys() - gone)
        inodes = {files[name].inode for name in unindexed}
        for name in gone:
            result = records[name].result
            if records[name].rejection or not (result and result.files[0][1].inode in inodes):
                self.context.inventory.touch([result.key] if result else [])
                self._targets.forget(name)


def _fingerprint(request: IndexRequest) -> Fingerprint:
    # A shard that is filled through a memory map can change its digest and keep its stamp.
    shard, files, (token, is_before) = request
    return Fingerprint(files, f"{INDEX_FORMAT} {shard.dtype} {shard.digest} {token} {is_before}")

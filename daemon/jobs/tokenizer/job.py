"""The job that watches the root's tokenizer, and the stage by which another job knows that tokenizer."""

from collections.abc import Generator, Iterable, Iterator
from pathlib import Path

from shardfeed.daemon.build.builds import SOLE, Tasks
from shardfeed.daemon.build.job import Job, JobContext
from shardfeed.daemon.build.target import Fingerprint
from shardfeed.daemon.build.task import Outcome, Task
from shardfeed.daemon.config.schema import HUB_PREFIX, Config
from shardfeed.daemon.jobs.tokenizer.root_tokenizer import Identity, TokenizerRequest, identify
from shardfeed.daemon.jobs.tokenizer.source import LONE_FILES, is_tokenizer_file
from shardfeed.daemon.problems import Problem, error, hung_volume
from shardfeed.daemon.watching.gates import Gate
from shardfeed.daemon.watching.listing import Listing, WatchSpec
from shardfeed.protocol.files import Stamp


class TokenizerJob(Job):
    """This job builds nothing. Each job that follows it loads the tokenizer in its own builder."""

    name = "tokenizer"
    in_status = False

    def __init__(self, context: JobContext) -> None:
        super().__init__(context)
        self._reloaded_at = context.wall_clock()
        self._rewrites = 0

    @classmethod
    def inputs(cls, config: Config) -> WatchSpec | None:
        return tokenizer_spec(config)

    @classmethod
    def settings(cls, config: Config) -> object:
        return tokenizer_request(config)

    def reconcile(self) -> Tasks:
        yield from ()

    def observe(self, listing: Listing) -> None:
        self._rewrites += bool(listing.rewritten)
        super().observe(listing)

    def reloaded(self) -> None:
        super().reloaded()
        self._reloaded_at = self.context.wall_clock()

    def problems(self) -> Iterator[Problem]:
        """Yield nothing, since the BPE job reports what is wrong with these files."""
        yield from ()

    @property
    def files(self) -> Listing | None:
        """The tokenizer's files, or None until they have been listed. One on the hub has none."""
        return self.listing if tokenizer_spec(self.context.config) else Listing()

    def request(self) -> tuple[TokenizerRequest, Fingerprint]:
        """Return what a builder needs to load the tokenizer as it is now, and what stands for that."""
        config, files = self.context.config, sorted((self.files or Listing()).files.items())
        spec = tokenizer_spec(config)
        stamps = (
            [(spec.folder / name, stamp) for name, stamp in files] if spec and spec.folder else []
        )
        # Nothing tells of a change on the hub, so it is asked at each start and reload.
        version = self._rewrites if spec else self._reloaded_at
        settings = f"{config.bpe.source} {config.bpe.special_tokens} {version}"
        return tokenizer_request(config, stamps), Fingerprint(tuple(files), settings)


class KnownTokenizer:
    """The tokenizer's identity, as one job's builder last found it."""

    def __init__(self, job: Job) -> None:
        self._builds, self._watch = job.builds, job.context.job(TokenizerJob)
        self._targets = job.builds.targets(f"{job.name}_tokenizer", Identity, lambda _: ())
        # What is installed may have changed since a tokenizer was rejected.
        if (record := self._targets.records.get(SOLE)) and record.rejection:
            self._targets.invalidate(SOLE)

    def update(self) -> Generator[Task, Outcome, bool]:
        """Find the identity anew if the files have changed and settled. Return whether that succeeded."""
        request, fingerprint = self._watch.request()
        if self._is_landing or self._unreadable or not self._targets.needs_build(SOLE, fingerprint):
            return False
        task = Task(identify, request)
        yield from self._builds.run(self._targets, SOLE, fingerprint, task, request.source)
        return self.is_sound

    @property
    def request(self) -> TokenizerRequest:
        return self._watch.request()[0]

    @property
    def gates(self) -> frozenset[Gate]:
        return (self._watch.files or Listing()).gates

    @property
    def identity(self) -> Identity | None:
        """The identity of the last tokenizer that could be loaded."""
        return self._targets.last_good(SOLE)

    @property
    def is_sound(self) -> bool:
        """Whether `identity` is that of the files as they are now."""
        is_current = self._targets.is_current(SOLE, self._watch.request()[1])
        return is_current and not (self._is_landing or self.problem)

    @property
    def is_absent(self) -> bool:
        config, files = self._watch.context.config, self._watch.files
        is_empty = files is not None and not (files.files or files.unreadable or files.hung)
        return config.bpe.is_off or (tokenizer_spec(config) is not None and is_empty)

    @property
    def problem(self) -> Problem | None:
        """Why the tokenizer cannot be used now, if waiting is not expected to help."""
        if self._unreadable:
            return self._unreadable
        if self._targets.is_current(SOLE, self._watch.request()[1]):
            return self._targets.records[SOLE].rejection
        retry = self._targets.retries.get(SOLE)
        return retry.problem if retry else None

    @property
    def _is_landing(self) -> bool:
        files = self._watch.files
        return files is None or bool(files.unsettled)

    @property
    def _unreadable(self) -> Problem | None:
        files = self._watch.files or Listing()
        for name, cause in files.unreadable.items():
            return error(Path(self.request.location, name), cause, "Make it readable")
        return hung_volume(files.hung) if files.hung else None


def tokenizer_spec(config: Config) -> WatchSpec | None:
    location = source_location(config)
    if config.bpe.is_off or isinstance(location, str):
        return None
    if location.suffix.lower() in LONE_FILES:
        return WatchSpec(location.parent, location.name)
    return WatchSpec(location, is_tokenizer_file)


def tokenizer_request(
    config: Config, stamps: Iterable[tuple[Path, Stamp]] = ()
) -> TokenizerRequest:
    special_tokens = tuple(config.bpe.special_tokens)
    return TokenizerRequest(
        config.bpe.source, source_location(config), special_tokens, tuple(stamps)
    )


def source_location(config: Config) -> Path | str:
    """Return `bpe.source` as a path, or as the name of a repository on the hub."""
    source = config.bpe.source
    if source.startswith(HUB_PREFIX):
        return source.removeprefix(HUB_PREFIX)
    return config.resolve(source)

"""What a later release might add: a setting, a kind of stream and a job."""

from dataclasses import dataclass, replace

import numpy as np

from shardfeed.daemon.build.builds import SOLE
from shardfeed.daemon.build.outputs import OutputJob
from shardfeed.daemon.build.product import Product, Version
from shardfeed.daemon.build.target import Fingerprint
from shardfeed.daemon.build.task import Task
from shardfeed.daemon.feeder.segments.interface import Segment, Segments
from shardfeed.daemon.feeder.segments.kinds import SEGMENTS
from shardfeed.daemon.jobs.registry import JOBS
from shardfeed.daemon.store.objects import ObjectKind
from shardfeed.daemon.store.outputs import Output, read_object_chunk
from shardfeed.daemon.watching.listing import WatchSpec
from shardfeed.protocol.objects import read_object, version_of
from shardfeed.protocol.streams.cursor import Step
from shardfeed.protocol.streams.interface import StreamKind
from shardfeed.protocol.streams.kinds import KINDS
from shardfeed.protocol.streams.settings import Settings, within
from shardfeed.protocol.streams.tokens import kind as tokens
from shardfeed.protocol.streams.tokens.settings import TokenSettings


class ChangedReader:
    def __init__(self, reader, change):
        self._reader, self._change = reader, change
        self.sources, self.is_quick = reader.sources, reader.is_quick
        self.outlook = reader.outlook

    def steps(self, cursor, world, narrow=False):
        for step in self._reader.steps(cursor, world):
            yield step._replace(arrays={k: self._change(v) for k, v in step.arrays.items()})


# A setting: `shift` is added to every token.


@dataclass(frozen=True)
class ShiftedSettings(TokenSettings):
    shift: int = within(0, 100, default=0)


def open_shifted(settings, cursor, location, cache):
    reader = tokens.open_reader(settings, cursor, location, cache)
    return ChangedReader(reader, lambda array: array + settings.shift)


# A job: loud.txt is notes.txt in capitals.


@dataclass(frozen=True)
class Notes:
    key: str


def capitalise(progress, store, path):
    progress.begin_reading(path.name)
    return Notes(store.put("notes", path.read_bytes().upper()))


def publish(progress, store, key, output):
    return [output.publish([store.read(key)])]


class NotesJob(OutputJob, Product):
    name = "notes"
    stores = (ObjectKind("notes", "notes"),)

    def __init__(self, context):
        super().__init__(context)
        self._notes = self.builds.targets("notes", Notes, lambda notes: (notes.key,))

    @classmethod
    def inputs(cls, config):
        return WatchSpec(config.root, "notes.txt")

    @classmethod
    def outputs(cls, config):
        path = config.root / "loud.txt"
        return [Output("loud.txt", path, "notes", config.root, config.state_dir, read_object_chunk)]

    def make_outputs(self):
        config, store = self.context.config, self.context.inventory.store
        path = config.root / "notes.txt"
        if self.listing.files and not self.listing.unsettled:
            fingerprint = Fingerprint(tuple(self.listing.files.items()))
            task = Task(capitalise, store, path)
            yield from self.builds.run(self._notes, SOLE, fingerprint, task, path)
        if key := self.current(None):
            yield from self.keep_outputs(key, Task(publish, store, key, *self.outputs(config)))

    def current(self, name):
        notes = self._notes.last_good(SOLE)
        return notes and notes.key

    def versions(self):
        if key := self.current(None):
            built = self._notes.records[SOLE].built
            yield Version("notes", "loud.txt", version_of(key), built, title="loud.txt")


# A kind of stream: those capitals, a few at a time.


@dataclass(frozen=True)
class LetterSettings(Settings):
    kind = "letters"
    width: int = within(1, 100)


class LetterSegments(Segments):
    def start(self, cursor, snapshot, *, may_end_early=False):
        (stored,) = self.host.locate(snapshot)
        location = {"store": self.host.store_dir, "key": stored.key}
        return Segment(cursor._replace(snapshot=snapshot), location)


class LetterReader:
    sources, is_quick = (), True

    def __init__(self, settings, cursor, location, cache):
        self._width = settings.width
        self._letters = np.frombuffer(read_object(location["store"], location["key"]), np.uint8)

    def steps(self, cursor, world, narrow=False):
        for start in range(cursor.offset, len(self._letters), self._width):
            stop = start + self._width
            following = cursor.next_epoch() if stop >= len(self._letters) else None
            yield Step({"letters": self._letters[start:stop].copy()}, 1.0, 0, stop, following)

    def outlook(self, cursor):
        return None


LATER_KINDS = {
    "tokens": replace(tokens.KIND, settings=ShiftedSettings, open_reader=open_shifted),
    "letters": StreamKind(LetterSettings, "notes", LetterReader),
}


def install():
    KINDS.update(LATER_KINDS)
    SEGMENTS["letters"] = LetterSegments
    JOBS.append(NotesJob)

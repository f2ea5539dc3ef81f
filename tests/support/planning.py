"""A token stream with no daemon and no shard files: the real planners, on lists of shards."""

import json
import math
from collections import Counter
from pathlib import Path
from unittest import mock

from shardfeed.daemon.corpus.snapshot import Corpus, CorpusFacts
from shardfeed.daemon.feeder.resumable import Resumable
from shardfeed.daemon.feeder.segments.tokens import round_ledger
from shardfeed.daemon.feeder.segments.tokens.rounds import TokenSegments
from shardfeed.protocol.objects import StoredObject, digest_of
from shardfeed.protocol.streams.cursor import Cursor
from shardfeed.protocol.streams.documents import Separator
from shardfeed.protocol.streams.state import StateWriter, resume
from shardfeed.protocol.streams.tokens.kind import KIND
from shardfeed.protocol.streams.tokens.settings import TokenSettings
from shardfeed.protocol.streams.tokens.shard import Shard
from shardfeed.protocol.streams.world import World

SEQ_LEN = 4


def settings_of(mix, batch_size=1, refresh=16, **more):
    return TokenSettings(SEQ_LEN, batch_size, 0, refresh, mix, **more)


class _Host:
    shards_dir, shards_include = "nowhere", ()

    def __init__(self, folder):
        self.store_dir = str(folder)

    def store(self, data):
        Path(self.store_dir, "corpus").mkdir(exist_ok=True)
        Path(self.store_dir, "corpus", digest_of(data)).write_bytes(data)
        return digest_of(data)

    def locate(self, snapshot):
        return [StoredObject(f"corpus/{snapshot}", None)]

    def cached(self, key, make):
        return make()

    def resumable(self, key, begin):
        return Resumable(begin).run(until=math.inf)

    def facts(self):
        return CorpusFacts(Separator(4, is_before=False))


class _NoGrowth:
    """Stands in for `FileGrowth`. These shards have no files, so none is found to have grown."""

    def __init__(self, *_):
        pass

    def has_grown(self, before, now):
        return False

    def candidates(self, gone, new):
        return [()] * len(new)


class PlannedJob:
    """A training job on the planners.

    `windows` has each shard's size by its name, and may be changed as the job goes on.
    """

    def __init__(self, folder, windows, settings, world_size=1):
        self.windows, self.settings, self.world_size = dict(windows), settings, world_size
        self.cursor, self.rows, self.warnings = Cursor(), [], []
        self.digests = {}
        """A shard's digest is its name, unless this gives the name that it was renamed from."""
        self.held_out = Counter()
        """The tokens at each shard's head that validation takes, by the shard's name."""
        self.epoch_of_last_step = None
        self.round_ends = []
        """The number of rows that had been dealt at the end of each round."""
        self._host, self._reader = _Host(folder), None

    def resume(self, settings=None, world_size=None):
        """Save the state and load it again, under other settings or another number of ranks if given."""
        state = json.loads(json.dumps(StateWriter(self.settings, None).dump(self.cursor)))
        self.settings, saved = resume(state, settings or self.settings, ["batch_size", "mix"])
        self.cursor, self._reader = saved.cursor, None
        self.world_size = world_size or self.world_size

    def take(self, steps=1 << 30, epochs=1):
        """Take this many steps, or stop when `epochs` have ended. Return the rows as (shard, window)."""
        before = len(self.rows)
        while steps and self.cursor.epoch < epochs:
            step = self._open().skip(self.cursor, self.world_size, 1)
            for rank in range(self.world_size * step.skipped):
                origins = self._reader.origins(self.cursor, World(rank, self.world_size))
                self.rows += [(name, offset // SEQ_LEN) for name, offset in origins]
            steps -= step.skipped
            self.epoch_of_last_step = self.cursor.epoch
            self.cursor = self.cursor._replace(step=self.cursor.step + 1, offset=step.offset)
            if step.following:
                self.cursor, self._reader = step.following, None
                self.round_ends.append(len(self.rows))
        return self.rows[before:]

    def progress(self):
        return self._open().progress(self.cursor)

    def _open(self):
        if self._reader is None:
            shards = [
                Shard(
                    name,
                    "<u2",
                    0,
                    windows * SEQ_LEN + 1,
                    self.digests.get(name, name),
                    self.held_out[name],
                )
                for name, windows in self.windows.items()
            ]
            snapshot = self.cursor.snapshot or self._host.store(Corpus(shards).dump())
            with mock.patch.object(round_ledger, "FileGrowth", _NoGrowth):
                segment = TokenSegments(self.settings, self._host).start(self.cursor, snapshot)
            self.cursor, location, warnings, _ = segment
            self.warnings += warnings
            self._reader = KIND.open_reader(self.settings, self.cursor, location, _Kept())
        return self._reader


class _Kept(dict):
    def __call__(self, key, make):
        if key not in self:
            self[key] = make()
        return self[key]

"""A training job on real files and the real feeder code, in the test's own process."""

import json
from collections import Counter

import numpy as np

from shardfeed import NotReadyError
from shardfeed.daemon.feeder.cache import RecentAnswers, WeakCache
from shardfeed.daemon.feeder.control import FeederConfig
from shardfeed.daemon.feeder.host import DaemonHost
from shardfeed.daemon.feeder.resolve import resolve
from shardfeed.daemon.feeder.segments.kinds import segments_of
from shardfeed.protocol.streams.cursor import Cursor
from shardfeed.protocol.streams.interface import uncached
from shardfeed.protocol.streams.kinds import KINDS
from shardfeed.protocol.streams.state import StateWriter, resume
from shardfeed.protocol.streams.tokens.settings import TokenSettings
from shardfeed.protocol.streams.world import World
from shardfeed.protocol.wire.requests import ResolveRequest
from tests.support.root import SEP


def tokens(seq_len=32, batch_size=2, refresh=1000, **more):
    return TokenSettings(seq_len, batch_size, 0, refresh, **more)


class LocalJob:
    """All the ranks of one stream. Each round is opened by a feeder that remembers nothing."""

    def __init__(self, jobs, settings, world_size=1, run=None, snapshot=None):
        self.jobs, self.settings, self.world_size = jobs, settings, world_size
        self.run, self.snapshot = run, snapshot
        self.cursor, self.warnings, self.snapshots = Cursor(), [], []
        self._ranks = None

    def resume(self, settings=None, world_size=None):
        """Save the state and load it again, under other settings or another number of ranks if given."""
        state = json.loads(json.dumps(StateWriter(self.settings, self.run).dump(self.cursor)))
        self.settings, saved = resume(state, settings or self.settings, ["batch_size", "mix"])
        self.cursor, self._ranks, self.world_size = (
            saved.cursor,
            None,
            world_size or self.world_size,
        )

    def take(self, steps=1 << 30, epochs=1):
        """Take this many steps, or stop when `epochs` have ended. Return each rank's `Step` of each."""
        taken = []
        while len(taken) < steps and self.cursor.epoch < epochs:
            step = [next(rank) for rank in self._open()]
            assert len({(one.offset, bool(one.following)) for one in step}) == 1
            if step[0].arrays:
                taken.append(step)
            self.cursor = self.cursor._replace(
                step=self.cursor.step + 1, block=step[0].block, offset=step[0].offset
            )
            if step[0].following:
                self.cursor, self._ranks = step[0].following, None
        return taken

    def _open(self):
        if self._ranks is None:
            host = self.new_host()
            while True:
                try:
                    segment = self._start(host)
                    break
                except (
                    NotReadyError
                ) as wait:  # the test runs the jobs, so only a feeder makes progress
                    if wait.progress is None or "indexing" in str(wait):
                        raise
            self.cursor = cursor = segment.cursor
            self.warnings += segment.warnings
            self.snapshots.append(cursor.snapshot)
            kind = KINDS[self.settings.kind]
            reader = kind.open_reader(self.settings, cursor, segment.location, uncached)
            worlds = [World(rank, self.world_size) for rank in range(self.world_size)]
            self._ranks = [reader.steps(cursor, world) for world in worlds]
        return self._ranks

    def new_host(self):
        config = self.jobs.context.config
        feeder = FeederConfig((), None, config.state_dir, config.root / "tokenized", ())
        shared = WeakCache(), RecentAnswers()
        return DaemonHost(feeder, self.jobs.service, *shared, self.settings, self.run)

    def _start(self, host):
        cursor = self.cursor
        world, is_first = World(0, self.world_size), cursor == Cursor()
        request = ResolveRequest(
            self.settings, world, cursor, self.run, None, is_first, self.snapshot
        )
        snapshot = cursor.snapshot or resolve(request, host).snapshot
        return segments_of(self.settings, host).start(cursor, snapshot)


def column(steps, name):
    return np.concatenate([rank.arrays[name] for step in steps for rank in step])


def ids_in(steps):
    return set(column(steps, "tokens").ravel().tolist()) - {SEP}


def targets_in(steps):
    """Count each target that is trained on, as a pair of its input and itself."""
    rows = column(steps, "tokens")
    pairs = np.stack([rows[:, :-1], rows[:, 1:]], axis=-1)
    counted = pairs[column(steps, "mask")] if "mask" in steps[0][0].arrays else pairs.reshape(-1, 2)
    return Counter(map(tuple, counted.tolist()))


def numbered(first, lengths):
    """Return documents of these lengths, in which no id comes twice. The ids count up from `first`."""
    ends = (first + np.cumsum(lengths)).tolist()
    return [list(range(end - length, end)) for end, length in zip(ends, lengths, strict=True)]


def targets_of(docs, is_trained=lambda token: True):
    """Count the targets of documents that each end in a separator, as `targets_in` does."""
    return Counter(
        (token, following)
        for doc in docs
        for token, following in zip(doc, [*doc[1:], SEP], strict=True)
        if is_trained(following)
    )

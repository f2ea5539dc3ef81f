"""The order in which an epoch draws its samples, and how it is split into sort windows. There is no I/O.

If the sets have weights, each set is a source. Otherwise all of them together are one source. A
source's draws are numbered: draw n is element n % size of the keyed permutation of pass n // size.
Each source has a queue of the draws that are still to come. When the settings change within an epoch,
the unserved draws of the current window go back to the front of their queues, and the rest of the
epoch is split anew.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardfeed.protocol.streams.calibration.settings import CalibrationSettings
from shardfeed.protocol.streams.shuffle import (
    Ints,
    coin_flips,
    derive_key,
    keys_of_passes,
    permutation,
    permute,
)
from shardfeed.protocol.streams.weights import interleaving, quotas, rows_until, whole_weights

_LEAST_WINDOW_BUDGETS = 4
"""No window is shrunk below this many times `batch_tokens` samples, or its batches would not fill."""
_NONE: Ints = np.empty(0, np.int64)


class Queue(NamedTuple):
    """The draws still to come: those in `first`, in rising order, and then all from `then` on."""

    first: Ints = _NONE
    then: int = 0

    def take(self, start: int, stop: int) -> Ints:
        shift = self.then - len(self.first)
        rest = np.arange(max(start, len(self.first)) + shift, stop + shift, dtype=np.int64)
        return np.concatenate([self.first[start:stop], rest]) if start < len(self.first) else rest

    def after(self, taken: int, returned: Ints) -> "Queue":
        first = np.concatenate([np.sort(returned), self.first[taken:]])
        return Queue(first, self.then + max(0, taken - len(self.first)))

    def count_below(self, draw: int) -> int:
        return int(np.searchsorted(self.first, draw)) + max(0, draw - self.then)


class Source(NamedTuple):
    name: str | None
    """The set's name, or None if this source is all sets together."""
    first_sample: int
    size: int
    queue: Queue
    draws: int
    """How many draws the rest of the epoch takes from this source."""


Queues = Mapping[tuple[str, int], Queue]
"""Each set's queue, keyed by the set's name and size."""


class Handover(NamedTuple):
    """What a part of an epoch leaves to the next. It is all that is needed of the parts before, too."""

    sizes: list[int]
    sources: list[Source]
    idle: Queues
    dealt: Counter[str]
    """How many samples of each set the epoch has served so far."""


class EpochOrder:
    """The rest of an epoch under one set of settings. Samples are numbered across the sets."""

    def __init__(self, settings: CalibrationSettings, epoch: int, sizes: Sequence[int]) -> None:
        self._settings, self._epoch, self._sizes = settings, epoch, list(sizes)
        self._dealt_earlier: Counter[str] = Counter()
        self._first_samples: list[int] = np.cumsum([0, *sizes]).tolist()
        self._seed_and_epoch = (0, 0) if settings.is_validation else (settings.seed, epoch)
        self._idle: Queues = {}
        """The queues of the sets that have left the stream in this epoch, and may come back."""
        whole = self._by_weight({}) if settings.weights else [self._together(Queue())]
        self._split(whole)

    def key(self, purpose: str, window: int | str = 0) -> int:
        return derive_key("calibration", purpose, *self._seed_and_epoch, window)

    def window(self, window_index: int) -> tuple[Ints, NDArray[np.bool_]]:
        """Return a sort window's samples, and which of them are queries."""
        drawn = list(map(self._drawn, self._sources, self._draws_in(window_index)))
        if len(drawn) == 1:
            return drawn[0]
        samples, is_query = map(np.concatenate, zip(*drawn, strict=True))
        order = self._interleaving(window_index)
        return samples[order], is_query[order]

    def dealt(self, window_index: int, undealt: Ints) -> Counter[str]:
        """Count each set's samples that were served up to the end of a window.

        `undealt` lists the indexes in that window that were not served.
        """
        counts = np.zeros(len(self._sizes), np.int64)
        for source_index, source in enumerate(self._sources):
            taken = self._edge(source_index, window_index + 1)
            if source.name is not None or len(counts) == 1:
                counts[source_index] = taken
            elif taken == source.size:
                counts += self._sizes
            else:
                for earlier in range(window_index + 1):
                    counts += self._count_by_set(self.window(earlier)[0])
        if len(undealt):
            counts -= self._count_by_set(self.window(window_index)[0][undealt])
        by_name: Counter[str] = Counter()
        for name, count in zip(self._settings.sets, counts.tolist(), strict=True):
            by_name[name] += count
        return by_name

    def dealt_in_all(self) -> Counter[str]:
        return self.dealt(self.windows - 1, _NONE)

    def hand_over(self, window_index: int, undealt: Ints) -> Handover:
        """Return what is left after a stop in this window, where the indexes `undealt` were not served."""
        dealt = self._dealt_earlier + self.dealt(window_index, undealt)
        return Handover(self._sizes, self._rest(window_index, undealt), self._idle, dealt)

    def follow(self, earlier: CalibrationSettings, handover: Handover) -> None:
        """Take over from a part that had the `earlier` settings."""
        before, sources = EpochOrder(earlier, self._epoch, handover.sizes), handover.sources
        self._idle, self._dealt_earlier = handover.idle, handover.dealt
        new = self._settings
        if (earlier.sets, earlier.weights) != (new.sets, new.weights):
            self._idle = queues = {**handover.idle, **before._by_set(sources)}
            sources = self._by_weight(queues) if new.weights else [self._merged(queues)]
        self._split(sources)

    def _split(self, sources: list[Source]) -> None:
        """Choose the number of windows.

        There are enough that none is larger than `sort_window`, and more if that keeps a set's
        passes apart.
        """
        self._sources, total = sources, sum([source.draws for source in sources])
        passes = max(-(-source.draws // (source.size or 1)) for source in sources)
        apart = min(passes, total // (_LEAST_WINDOW_BUDGETS * self._settings.batch_tokens))
        wanted = max(apart, -(-total // self._settings.sort_window))
        self.windows = min(wanted, max(source.draws for source in sources))  # so that none is empty

    def _edge(self, source_index: int, window_index: int) -> int:
        """Return how many of a source's draws the windows before this one hold."""
        windows = self.windows or 1
        return (
            self._sources[source_index].draws * window_index + source_index % windows
        ) // windows

    def _draws_in(self, window_index: int) -> list[Ints]:
        return [
            source.queue.take(
                self._edge(source_index, window_index), self._edge(source_index, window_index + 1)
            )
            for source_index, source in enumerate(self._sources)
        ]

    def _interleaving(self, window_index: int) -> Ints:
        """Return the order that mixes a window's sources.

        Sorting by length is stable, so samples of one length stay in this order.
        """
        indexes = range(len(self._sources))
        counts = [
            self._edge(source_index, window_index + 1) - self._edge(source_index, window_index)
            for source_index in indexes
        ]
        return interleaving(counts, self.key("sets", window_index))

    def _drawn(self, source: Source, draws: Ints) -> tuple[Ints, NDArray[np.bool_]]:
        if source.name is None:
            samples = permute(draws, source.size, self.key("order"))
            return samples, self._roles(samples, self.key("role"))
        passes, indexes = np.divmod(draws, source.size or 1)
        keys = keys_of_passes(self.key("order", source.name), passes)
        samples = permute(indexes, source.size or 1, keys) + source.first_sample
        return samples, self._roles(draws, self.key("role", source.name))

    def _roles(self, values: Ints, key: int) -> NDArray[np.bool_]:
        if self._settings.role == "random":
            return coin_flips(values, key)
        return np.full(len(values), self._settings.role == "query")

    def _count_by_set(self, samples: Ints) -> Ints:
        owners = np.searchsorted(self._first_samples, samples, side="right") - 1
        return np.bincount(owners, minlength=len(self._sizes))

    def _rest(self, window_index: int, undealt: Ints) -> list[Source]:
        """Return the sources as they are after a stop in this window, with `undealt` put back."""
        draws = self._draws_in(window_index)
        is_undealt = np.zeros(sum(map(len, draws)), bool)
        is_undealt[self._interleaving(window_index)[undealt] if len(draws) > 1 else undealt] = True
        masks = np.split(is_undealt, np.cumsum(list(map(len, draws)))[:-1])
        rest = []
        for source_index, source in enumerate(self._sources):
            taken, returned = (
                self._edge(source_index, window_index + 1),
                draws[source_index][masks[source_index]],
            )
            left = source.draws - taken + len(returned)
            rest.append(source._replace(queue=source.queue.after(taken, returned), draws=left))
        return rest

    def _sets(self) -> list[tuple[str, int, int]]:
        """Return each set's name, first sample and size."""
        return list(zip(self._settings.sets, self._first_samples, self._sizes, strict=False))

    def _by_weight(self, queues: Queues) -> list[Source]:
        """Return a source for each set. The epoch lasts until each set has finished its first pass."""
        weights, sets = whole_weights(self._settings.weights or ()), self._sets()
        own = [queues.get((name, size), Queue()) for name, _, size in sets]
        unread = [queue.count_below(size) for queue, size in zip(own, self._sizes, strict=True)]
        zeros = [0] * len(sets)
        due = rows_until(weights, zeros, unread)
        total = max(due.values(), default=0)
        draws = quotas(weights, zeros, total, {at: unread[at] for at in due if due[at] == total})
        return [
            Source(*one, queue, count) for one, queue, count in zip(sets, own, draws, strict=True)
        ]

    def _together(self, queue: Queue) -> Source:
        size = self._first_samples[-1]
        return Source(None, 0, size, queue, queue.count_below(size))

    def _by_set(self, sources: list[Source]) -> Queues:
        """Return a queue for each set, splitting the common queue if the sets had no weights."""
        if self._settings.weights:
            return {(str(source.name), source.size): source.queue for source in sources}
        (source,) = sources
        unread = permute(source.queue.take(0, source.draws), source.size, self.key("order"))
        queues = {}
        for name, first, size in self._sets():
            own = unread[(first <= unread) & (unread < first + size)] - first
            queues[name, size] = _queue_of(own, size, self.key("order", name))
        return queues

    def _merged(self, queues: Queues) -> Source:
        """Return one source with every set's unread samples, for a stream that has dropped its weights."""
        unread = []
        for name, first, size in self._sets():
            queue = queues.get((name, size), Queue())
            source = Source(name, first, size, queue, 0)
            own, _ = self._drawn(source, queue.take(0, queue.count_below(size)))
            if len(own):  # a window may hold several passes, and have dealt a later one's draw
                later = np.setdiff1d(np.arange(size, queue.then), queue.first)
                own = np.setdiff1d(own, self._drawn(source, later)[0])
            unread.append(own)
        total = self._first_samples[-1]
        return self._together(_queue_of(np.concatenate(unread), total, self.key("order")))


def _queue_of(samples: Ints, size: int, key: int) -> Queue:
    """Return the queue whose first pass has only these samples left."""
    is_left = np.zeros(size, bool)
    is_left[samples] = True
    return Queue(np.flatnonzero(is_left[permutation(size, key)]) if size else _NONE, size)

"""Which replica a rank reads from under `spread=True`. No I/O."""

import time
from collections import deque
from collections.abc import Callable, Container

_AVOID_SECONDS = 60
"""After a replica was lost. Each try of a silent one holds the whole job up."""


class Spread:
    def __init__(
        self, rank: int, replicas: int, clock: Callable[[], float] = time.monotonic
    ) -> None:
        turn, own = divmod(rank, replicas)
        others = deque(index for index in range(replicas) if index != own)
        others.rotate(turn)  # so that the ranks of a lost replica do not all go to one other
        self._order, self._clock = [own, *others], clock
        self._lost_at: dict[int, float] = {}

    def choose(self, failed: Container[int]) -> int | None:
        """The first in this rank's order that has not failed, and was not lost just now."""
        now = self._clock()
        avoided = {index for index, at in self._lost_at.items() if now - at < _AVOID_SECONDS}
        return next((one for one in self._order if one not in failed and one not in avoided), None)

    def lost(self, index: int) -> bool:
        """Whether that is news."""
        is_news = index not in self._lost_at
        self._lost_at[index] = self._clock()
        return is_news

    def answered(self, index: int) -> None:
        self._lost_at.pop(index, None)

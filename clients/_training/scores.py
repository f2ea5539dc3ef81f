"""An evaluation's losses, summed so that they can be joined over batches and ranks."""

from collections import Counter
from collections.abc import Iterable

from shardfeed.protocol.text import distinct_labels


class Scores:
    def __init__(self) -> None:
        self._losses: dict[str | None, float] = {}
        self._counts: Counter[str | None] = Counter()
        self.rows = 0
        """How many rows had something to score."""

    def add(self, source: str | None, loss: float, count: int) -> None:
        """`loss` is the sum over `count` targets or rows."""
        if count:
            self._losses[source] = self._losses.get(source, 0.0) + loss
            self._counts[source] += count

    @classmethod
    def joined(cls, ranks: Iterable["Scores"]) -> "Scores":
        whole = cls()
        for rank in ranks:
            whole.rows += rank.rows
            for source, loss in rank._losses.items():
                whole.add(source, loss, rank._counts[source])
        return whole

    def metrics(self, prefix: str) -> dict[str, float]:
        """Named as the Trainer names those of several evaluation sets."""
        labels = distinct_labels(sorted(filter(None, self._losses)))
        return {f"{prefix}_loss": sum(self._losses.values()) / self._counts.total()} | {
            f"{prefix}_{label}_loss": self._losses[source] / self._counts[source]
            for source, label in labels.items()
        }

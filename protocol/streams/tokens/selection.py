"""How many rows each source of a mixture gives to a round. Integers alone, and no I/O.

A round has one set of shares. So it ends early where a stage begins, where a source is dropped, and
where the epoch ends. Nothing here depends on the batch size or on the number of ranks.
"""

import bisect
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from shardfeed.protocol.streams.shares import quotas, rows_until, whole_weights
from shardfeed.protocol.streams.tokens.settings import TokenSettings

NO_STAGE = -1
_ENDLESS_ROWS = 1 << 50
"""A tiny weight can make an epoch longer than any run, and than a message's numbers."""


class Standing(NamedTuple):
    """Where the sources stand between two rounds. Each list has one entry for each source."""

    rows: int
    """Drawn by the whole job."""
    sizes: Sequence[int]
    """Its windows."""
    left: Sequence[int]
    """The windows that its current pass, or the epoch if nothing may repeat, has yet to draw."""
    repeats: Sequence[int]
    """How often it has begun another pass in this epoch. -1 if the current one does not count."""
    stage: int
    sharing: Sequence[bool]
    """Whether it has a share. `counts` starts over whenever this or the stage changes."""
    counts: Sequence[int]

    def after(self, drawn: Sequence[int]) -> "Standing":
        """A negative number gives rows back."""
        left, repeats = [], []
        for size, before, begun, more in zip(
            self.sizes, self.left, self.repeats, drawn, strict=True
        ):
            # A pass is begun by its first draw, so a shard may still join one that is at its end.
            ahead, behind = more - before, before - more - size
            passes = -(-ahead // size) if ahead > 0 else -behind // size if behind > 0 else 0
            left.append(before - more + passes * size)
            repeats.append(begun + passes)
        counts = [max(0, count + more) for count, more in zip(self.counts, drawn, strict=True)]
        return self._replace(rows=self.rows + sum(drawn), left=left, repeats=repeats, counts=counts)


class Selection(NamedTuple):
    start: Standing
    """As the round begins."""
    quotas: list[int]
    ends_epoch: bool


def weights_at(settings: TokenSettings, rows: int) -> tuple[int, list[int]]:
    """The stage of the job's next row, and each source's weight in it."""
    assert settings.mix is not None
    stage = bisect.bisect(settings.mix, rows * settings.seq_len, key=lambda one: one.tokens) - 1
    weights = dict(settings.mix[stage].weights)
    return stage, whole_weights([weights.get(key, 0) for key in settings.sources])


def select(settings: TokenSettings, standing: Standing, most_rows: int) -> Selection:
    assert settings.mix is not None
    stage, weights = weights_at(settings, standing.rows)
    usable = standing.left if settings.exhausted == "drop" else standing.sizes
    weights = [weight if windows else 0 for weight, windows in zip(weights, usable, strict=True)]
    start = _with_shares(standing, stage, weights)
    if not (is_last := stage + 1 == len(settings.mix)):
        next_stage = -(-settings.mix[stage + 1].tokens // settings.seq_len)
        most_rows = min(most_rows, next_stage - standing.rows)
    if settings.exhausted != "repeat":
        return _without_repeats(start, weights, most_rows, stops=settings.exhausted == "stop")
    if not is_last:
        return Selection(start, quotas(weights, start.counts, most_rows, {}), ends_epoch=False)
    if stage != standing.stage and not any(_unread(start)):
        # The epoch would end before the last stage had a row. So the current passes are finished.
        start = start._replace(repeats=[0 if left else -1 for left in start.left])
    return _until_read_through(start, weights, most_rows)


def rows_to_end(settings: TokenSettings, standing: Standing) -> Iterator[int]:
    """In parts, which add up to the rows that the epoch still draws if no shard comes or goes."""
    while True:
        selection = select(settings, standing, _ENDLESS_ROWS)
        if not any(selection.start.sharing):
            return
        yield (rows := sum(selection.quotas))
        if selection.ends_epoch or rows == _ENDLESS_ROWS:
            return
        standing = selection.start.after(selection.quotas)


def _with_shares(standing: Standing, stage: int, weights: list[int]) -> Standing:
    sharing = list(map(bool, weights))
    if (stage, sharing) == (standing.stage, standing.sharing):
        return standing
    return standing._replace(stage=stage, sharing=sharing, counts=[0] * len(weights))


def _unread(standing: Standing) -> list[int]:
    """The rows that each source with a share must still give, to have been read through."""
    sources = zip(standing.sharing, standing.sizes, standing.left, standing.repeats, strict=True)
    return [
        max(0, left - repeats * size) if shares else 0 for shares, size, left, repeats in sources
    ]


def _until_read_through(start: Standing, weights: list[int], most_rows: int) -> Selection:
    unread = _unread(start)
    due = rows_until(weights, start.counts, unread)
    end = max(due.values(), default=0)
    # The sources that end the epoch repeat nothing.
    most = {source: unread[source] for source in due if due[source] == end}
    drawn = quotas(weights, start.counts, min(most_rows, end), most)
    return Selection(start, drawn, all(drawn[source] >= unread[source] for source in due))


def _without_repeats(
    start: Standing, weights: list[int], most_rows: int, *, stops: bool
) -> Selection:
    left = {source: start.left[source] for source, weight in enumerate(weights) if weight}
    if not (left and all(left.values())):
        return Selection(start, [0] * len(weights), ends_epoch=True)
    rows = min(most_rows, *rows_until(weights, start.counts, start.left).values())
    drawn = quotas(weights, start.counts, rows, left)
    are_read = [drawn[source] == windows for source, windows in left.items()]
    return Selection(start, drawn, any(are_read) if stops else all(are_read))

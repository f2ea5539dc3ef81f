"""How many rows each source of a mixture gives to a round. There is no I/O here.

The sources' shares stay the same throughout a round. So a round ends early where a stage begins,
where a source is dropped, and where the epoch ends. Nothing here depends on the batch size or on the
number of ranks.
"""

import bisect
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from shardfeed.protocol.streams.tokens.settings import TokenSettings
from shardfeed.protocol.streams.weights import quotas, rows_until, whole_weights

NO_STAGE = -1
_ENDLESS_ROWS = 1 << 50
"""A cap on an epoch's length. A tiny weight could otherwise overflow the numbers in a message."""


class SourceCounts(NamedTuple):
    """A mixture's counts between two rounds. Each list has one entry for each source."""

    rows: int
    """The rows that the whole job has drawn."""
    sizes: Sequence[int]
    """The windows in each source."""
    left: Sequence[int]
    """The windows left in each source's current pass, or in the epoch if nothing may repeat."""
    repeats: Sequence[int]
    """How often each source has begun another pass in this epoch. It is -1 for a source whose current
    pass is left over from the last epoch, and does not count as this epoch's."""
    stage: int
    has_share: Sequence[bool]
    """Whether each source has both a weight and windows to give."""
    drawn: Sequence[int]
    """The rows that each source has given since `stage` or `has_share` last changed."""

    def after(self, more_rows: Sequence[int]) -> "SourceCounts":
        """Return the counts once each source has given more rows. A negative number gives rows back."""
        left, repeats = [], []
        for size, before, begun, more in zip(
            self.sizes, self.left, self.repeats, more_rows, strict=True
        ):
            # A pass is begun by its first draw, so a shard may still join one that is at its end.
            ahead, behind = more - before, before - more - size
            passes = -(-ahead // size) if ahead > 0 else -behind // size if behind > 0 else 0
            left.append(before - more + passes * size)
            repeats.append(begun + passes)
        drawn = [max(0, count + more) for count, more in zip(self.drawn, more_rows, strict=True)]
        rows = self.rows + sum(more_rows)
        return self._replace(rows=rows, left=left, repeats=repeats, drawn=drawn)


class RoundQuotas(NamedTuple):
    start: SourceCounts
    """The counts as the round begins."""
    quotas: list[int]
    ends_epoch: bool


def weights_at(settings: TokenSettings, rows: int) -> tuple[int, list[int]]:
    """Return the stage that holds after `rows` rows, and each source's weight in it."""
    assert settings.mix is not None
    stage = bisect.bisect(settings.mix, rows * settings.seq_len, key=lambda one: one.tokens) - 1
    weights = dict(settings.mix[stage].weights)
    return stage, whole_weights([weights.get(key, 0) for key in settings.sources])


def round_quotas(
    settings: TokenSettings, counts: SourceCounts, most_rows: int, pausing: Collection[int] = ()
) -> RoundQuotas:
    """Return the rows that each source gives to the next round, which has at most `most_rows`.

    The round ends no later than the current pass of any source in `pausing`.
    """
    assert settings.mix is not None
    stage, weights = weights_at(settings, counts.rows)
    usable = counts.left if settings.exhausted == "drop" else counts.sizes
    weights = [weight if windows else 0 for weight, windows in zip(weights, usable, strict=True)]
    start = _with_shares(counts, stage, weights)
    if not (is_last := stage + 1 == len(settings.mix)):
        next_stage = -(-settings.mix[stage + 1].tokens // settings.seq_len)
        most_rows = min(most_rows, next_stage - counts.rows)
    if settings.exhausted != "repeat":
        return _without_repeats(start, weights, most_rows, stops=settings.exhausted == "stop")
    wanted = [left if source in pausing else 0 for source, left in enumerate(start.left)]
    pauses = rows_until(weights, start.drawn, wanted)
    most_rows, most = min([most_rows, *pauses.values()]), {one: wanted[one] for one in pauses}
    if not is_last:
        return RoundQuotas(start, quotas(weights, start.drawn, most_rows, most), ends_epoch=False)
    if stage != counts.stage and not any(_unread(start)):
        # The epoch would end before the last stage had a row. So the current passes are finished.
        start = start._replace(repeats=[0 if left else -1 for left in start.left])
    return _until_read_through(start, weights, most_rows, most)


def rows_to_end(settings: TokenSettings, counts: SourceCounts) -> Iterator[int]:
    """Yield numbers that add up to the rows left in the epoch, if no shard comes or goes."""
    while True:
        round_ = round_quotas(settings, counts, _ENDLESS_ROWS)
        if not any(round_.start.has_share):
            return
        yield (rows := sum(round_.quotas))
        if round_.ends_epoch or rows == _ENDLESS_ROWS:
            return
        counts = round_.start.after(round_.quotas)


def _with_shares(counts: SourceCounts, stage: int, weights: list[int]) -> SourceCounts:
    has_share = list(map(bool, weights))
    if (stage, has_share) == (counts.stage, counts.has_share):
        return counts
    return counts._replace(stage=stage, has_share=has_share, drawn=[0] * len(weights))


def _unread(counts: SourceCounts) -> list[int]:
    """Return the rows that each source with a share must still give to be read through in this epoch."""
    sources = zip(counts.has_share, counts.sizes, counts.left, counts.repeats, strict=True)
    return [
        max(0, left - repeats * size) if has_share else 0
        for has_share, size, left, repeats in sources
    ]


def _until_read_through(
    start: SourceCounts, weights: list[int], most_rows: int, most: dict[int, int]
) -> RoundQuotas:
    unread = _unread(start)
    due = rows_until(weights, start.drawn, unread)
    end = max(due.values(), default=0)
    # The sources that end the epoch repeat nothing.
    most = {source: unread[source] for source in due if due[source] == end} | most
    drawn = quotas(weights, start.drawn, min(most_rows, end), most)
    return RoundQuotas(start, drawn, all(drawn[source] >= unread[source] for source in due))


def _without_repeats(
    start: SourceCounts, weights: list[int], most_rows: int, *, stops: bool
) -> RoundQuotas:
    left = {source: start.left[source] for source, weight in enumerate(weights) if weight}
    if not (left and all(left.values())):
        return RoundQuotas(start, [0] * len(weights), ends_epoch=True)
    rows = min(most_rows, *rows_until(weights, start.drawn, start.left).values())
    drawn = quotas(weights, start.drawn, rows, left)
    are_read = [drawn[source] == windows for source, windows in left.items()]
    return RoundQuotas(start, drawn, any(are_read) if stops else all(are_read))

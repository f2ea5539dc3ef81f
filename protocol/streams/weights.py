"""Dividing rows among sources by their weights, in integer arithmetic. There is no I/O here.

A source's n-th row is due at the point where its exact share of all rows so far reaches n. Each row
goes to the source whose next row is due first, but no source gets a whole row ahead of its share. So
each source stays within one row of its share, however small that is, and however the rows are cut
into rounds. This is Balinski and Young's quota method.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from shardfeed.protocol.checks import is_number
from shardfeed.protocol.errors import UsageError
from shardfeed.protocol.streams.shuffle import Ints, fractions

_FRACTION_BITS = 16


def checked_weights(what: str, weights: Mapping[str, Any]) -> tuple[float, ...]:
    """Return the weights as floats. `what` names the argument in error messages."""
    numbers = []
    for key, weight in weights.items():
        if not (is_number(weight) and 0 <= weight < 1e308):
            raise UsageError(
                f"In {what}, the weight of {key!r:.100} is {weight!r:.60}. Give a finite number "
                "from 0; only the ratios count."
            )
        numbers.append(float(weight))
    if not any(numbers):
        raise UsageError(
            f"In {what}, no weight is above 0: {dict(weights)!r:.200}. Give one source a weight."
        )
    return tuple(numbers)


def whole_weights(weights: Sequence[float]) -> list[int]:
    """Return integers that have exactly the same ratios as the weights."""
    ratios = [weight.as_integer_ratio() for weight in weights]
    scale = math.lcm(*[below for _, below in ratios])
    return [above * scale // below for above, below in ratios]


def rows_until(
    weights: Sequence[int], counts: Sequence[int], wanted: Sequence[int]
) -> dict[int, int]:
    """Return how many more rows must be drawn in all before each source has its `wanted` rows.

    `counts` are the rows that the sources have had so far. A source that has no weight, or wants no
    rows, is left out.
    """
    total, drawn = sum(weights), sum(counts)
    return {
        source: max(1, -(-(count + more) * total // weight) - drawn)
        for source, (weight, count, more) in enumerate(zip(weights, counts, wanted, strict=True))
        if weight and more
    }


def quotas(
    weights: Sequence[int], counts: Sequence[int], rows: int, most: Mapping[int, int]
) -> list[int]:
    """Return how many of the next `rows` each source gets, when the sources have had `counts`.

    `most` gives an upper bound for some sources. `rows` must not pass `rows_until` of any such bound.
    """
    result = [0] * len(weights)
    total, whole = sum(weights), sum(counts) + rows
    sources = [source for source, weight in enumerate(weights) if weight]

    def due(source: int, more: int) -> int:
        return -(-(counts[source] + result[source] + more) * total // weights[source])

    def is_ahead(source: int) -> bool:
        return (counts[source] + result[source]) * total >= weights[source] * whole

    for source in sources:
        owed = weights[source] * whole // total - counts[source]
        result[source] = min(max(0, owed), most.get(source, rows))
    # After a round that was cut short, the sources may be owed more than `rows`. The rows that are
    # due last are then taken back.
    for _ in range(sum(result) - rows):
        result[max(filter(result.__getitem__, sources), key=lambda one: due(one, 0))] -= 1
    free = [source for source in sources if result[source] < most.get(source, rows)]
    free.sort(key=lambda source: (is_ahead(source), due(source, 1)))
    for source in free[: rows - sum(result)]:
        result[source] += 1
    return result


def interleaving(counts: Sequence[int], key: int) -> Ints:
    """Return an order that spreads each of several runs evenly. The runs are laid end to end.

    The j-th of a run's q items comes at the time (j + a random fraction) / q. Without that fraction, a
    source would keep falling to the same rank.
    """
    lengths = np.array(counts, np.int64)
    total = int(lengths.sum())
    within = np.arange(total) - np.repeat(np.cumsum(lengths) - lengths, lengths)
    times = (within << _FRACTION_BITS) + fractions(total, _FRACTION_BITS, key)
    times = (times << total.bit_length()) // np.repeat(lengths, lengths)
    return np.argsort(times, kind="stable")


def apportion(left: Ints, total: int, drawn: int, key: int) -> Ints:
    """Split `drawn` into whole quotas in proportion to `left`, whose sum is `total`.

    Each quota is within one of its exact share, and equals that share on average over keys.
    """
    total = total or 1
    # The products pass 64 bits on a large corpus. Python's integers then take over.
    integer = np.int64 if total * (drawn + 1) < 1 << 63 else object
    edges = np.cumsum(np.concatenate([[0], left]).astype(integer))
    return np.array(np.diff((edges * drawn + key % total) // total), np.int64)

"""Sharing rows among sources by weight, in integers. No I/O.

A source's n-th row is **due** at the row of the whole where its exact share reaches n. Rows go to
what is due first, and never a whole row early. So each source stays within one row of its share,
however small that is, and however the rows are cut into rounds (Balinski and Young's quota method).
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from shardfeed.protocol.errors import UsageError
from shardfeed.protocol.settings import is_number
from shardfeed.protocol.streams.shuffle import Ints, fractions

_FRACTION_BITS = 16


def checked_weights(what: str, weights: Mapping[str, Any]) -> tuple[float, ...]:
    """`what` names the argument."""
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
    """Integers in exactly the same ratios."""
    ratios = [weight.as_integer_ratio() for weight in weights]
    scale = math.lcm(*[below for _, below in ratios])
    return [above * scale // below for above, below in ratios]


def rows_until(
    weights: Sequence[int], counts: Sequence[int], wanted: Sequence[int]
) -> dict[int, int]:
    """For each source that has weight and wants rows: after how many more its last is due."""
    total, drawn = sum(weights), sum(counts)
    return {
        source: max(1, -(-(count + more) * total // weight) - drawn)
        for source, (weight, count, more) in enumerate(zip(weights, counts, wanted, strict=True))
        if weight and more
    }


def quotas(
    weights: Sequence[int], counts: Sequence[int], rows: int, most: Mapping[int, int]
) -> list[int]:
    """How many of the next `rows` each source gets, when each has had `counts`.

    `most` bounds some sources. `rows` must not pass `rows_until` of any of those bounds.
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
    # Only after a round that was cut short can more be owed than there is.
    for _ in range(sum(result) - rows):
        result[max(filter(result.__getitem__, sources), key=lambda one: due(one, 0))] -= 1
    free = [source for source in sources if result[source] < most.get(source, rows)]
    free.sort(key=lambda source: (is_ahead(source), due(source, 1)))
    for source in free[: rows - sum(result)]:
        result[source] += 1
    return result


def interleaving(counts: Sequence[int], key: int) -> Ints:
    """An order for runs of these lengths, laid end to end, that spreads each run evenly.

    A run's j-th of q comes at the time (j + a random fraction) / q. Without that fraction, a source
    would keep falling to the same rank.
    """
    lengths = np.array(counts, np.int64)
    total = int(lengths.sum())
    within = np.arange(total) - np.repeat(np.cumsum(lengths) - lengths, lengths)
    times = (within << _FRACTION_BITS) + fractions(total, _FRACTION_BITS, key)
    times = (times << total.bit_length()) // np.repeat(lengths, lengths)
    return np.argsort(times, kind="stable")

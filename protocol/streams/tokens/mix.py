"""The `mix` setting: its stages, their weights, and which shards make up each source."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from shardfeed.protocol.errors import UsageError
from shardfeed.protocol.settings import is_number, short_name
from shardfeed.protocol.streams.shares import checked_weights
from shardfeed.protocol.streams.shuffle import Ints
from shardfeed.protocol.streams.tokens.matching import NameMatcher
from shardfeed.protocol.streams.tokens.names import MAX_NAME_LENGTH

MAX_SOURCES, MAX_STAGES, MAX_WEIGHTS = 1024, 1024, 65_536
EVERY_SHARD = "*"
_MAX_TOKENS = 1 << 62
_EXAMPLE = 'Write: mix={"web*": 3, "*": 1}, or mix=[(0, {"web*": 1}), (1e9, {"code*": 1})]'


class Stage(NamedTuple):
    tokens: int
    """The job's count of tokens at which it begins."""
    weights: tuple[tuple[str, float], ...]
    """Pairs, since the order of the keys matters, and a state's JSON is sorted."""


def checked_mix(mix: Any) -> tuple[Stage, ...]:
    """From a dict of weights, or from a list of stages."""
    given = [(0, mix)] if isinstance(mix, Mapping) else mix
    if not (_is_list_of_pairs(given) and given):
        raise UsageError(f"mix is {mix!r:.200}, which is neither weights nor stages. {_EXAMPLE}")
    _require_at_most(MAX_STAGES, len(given), "stages")
    stages: list[Stage] = []
    count = 0
    for tokens, weights in given:
        what = "mix" if isinstance(mix, Mapping) else f"the stage of mix at {tokens!r:.60}"
        stages.append(Stage(_checked_start(tokens, stages), _checked_pairs(what, weights)))
        _require_at_most(MAX_WEIGHTS, count := count + len(weights), "weights over its stages")
    _require_at_most(MAX_SOURCES, len(keys_of(stages)), "sources")
    return tuple(stages)


def keys_of(stages: Sequence[Stage]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(key for stage in stages for key, _ in stage.weights))


@functools.lru_cache(maxsize=8)
def sources_of(names: tuple[str, ...], keys: tuple[str, ...]) -> Ints:
    """Each shard's place in `keys`, or `len(keys)` if no key matches it."""
    sources = np.array(NameMatcher(set(names)).first_matches(names, keys), np.int64)
    sources.flags.writeable = False
    return sources


def _checked_start(tokens: Any, earlier: list[Stage]) -> int:
    if not (is_number(tokens) and 0 <= tokens < _MAX_TOKENS):
        raise UsageError(
            f"A stage of mix begins at {tokens!r:.60}, which is no count of tokens. {_EXAMPLE}"
        )
    start: int = math.ceil(tokens)
    if not earlier and start:
        raise UsageError(f"The first stage of mix begins at {start:,} tokens. Begin it at 0.")
    if earlier and start <= earlier[-1].tokens:
        raise UsageError(
            f"In mix, a stage at {start:,} tokens follows one at {earlier[-1].tokens:,}. Give each "
            "stage a larger count than the one before: they count from the job's start."
        )
    return start


def _checked_pairs(what: str, weights: Any) -> tuple[tuple[str, float], ...]:
    if not (isinstance(weights, Mapping) or _is_list_of_pairs(weights)):
        raise UsageError(f"In {what}, {weights!r:.100} is no dict of weights. {_EXAMPLE}")
    _require_at_most(MAX_SOURCES, len(weights), "sources")
    pairs = weights.items() if isinstance(weights, Mapping) else weights
    by_key = {short_name("A key of mix", key, MAX_NAME_LENGTH): weight for key, weight in pairs}
    return tuple(zip(by_key, checked_weights(what, by_key), strict=True))


def _is_list_of_pairs(value: object) -> bool:
    return isinstance(value, list | tuple) and all(
        isinstance(pair, list | tuple) and len(pair) == 2 for pair in value
    )


def _require_at_most(limit: int, count: int, what: str) -> None:
    if count > limit:
        raise UsageError(f"mix has {count:,} {what}; the limit is {limit:,}. Merge some.")

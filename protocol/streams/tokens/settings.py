"""The settings of a token stream, and which shards belong to each source of its `mix`."""

import functools
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import numpy as np

from shardfeed.protocol.checks import is_number, one_of, short_name
from shardfeed.protocol.errors import UsageError
from shardfeed.protocol.streams.settings import SEED_RANGE, WindowSettings, within
from shardfeed.protocol.streams.shuffle import Ints
from shardfeed.protocol.streams.tokens.names import MAX_SHARD_NAME_LENGTH, NameMatcher
from shardfeed.protocol.streams.tokens.shard import Shard
from shardfeed.protocol.streams.weights import checked_weights

MAX_SOURCES, MAX_STAGES, MAX_WEIGHTS = 1024, 1024, 65_536
MAX_REFRESH_WINDOWS = 1 << 36
EVERY_SHARD = "*"
_MAX_TOKENS = 1 << 62
_EXAMPLE = 'Write: mix={"web*": 3, "*": 1}, or mix=[(0, {"web*": 1}), (1e9, {"code*": 1})]'


class Stage(NamedTuple):
    """The weights that a mixture uses from a certain point on."""

    tokens: int
    """The stage begins when the whole job has been served this many tokens."""
    weights: tuple[tuple[str, float], ...]
    """Pairs of a key and a weight. A dict would lose the keys' order in a state's sorted JSON."""


@dataclass(frozen=True)
class TokenSettings(WindowSettings):
    """The arguments of `Client.tokens` that decide its batches."""

    kind = "tokens"
    changeable: ClassVar[Mapping[str, tuple[str, ...]]] = {
        "batch_size": ("batch_size",),
        "mix": ("mix", "exhausted"),
    }
    seed: int = within(*SEED_RANGE)
    refresh_windows: int = within(1, MAX_REFRESH_WINDOWS)
    mix: tuple[Stage, ...] | None = None
    exhausted: str = "repeat"

    def __post_init__(self) -> None:
        super().__post_init__()
        one_of("exhausted", self.exhausted, ("repeat", "drop", "stop"))
        if self.mix is None:  # without a mix, every rule gives the same batches
            object.__setattr__(self, "exhausted", "repeat")
        else:
            object.__setattr__(self, "mix", checked_mix(self.mix))

    @cached_property
    def sources(self) -> tuple[str, ...]:
        """The keys of `mix`, in the order in which they first appear."""
        return keys_of(self.mix or ())

    @property
    def may_repeat(self) -> bool:
        """Whether a source can be read more than once in an epoch."""
        return self.mix is not None and self.exhausted == "repeat"

    @property
    def fills_last_step(self) -> bool:
        """Whether an epoch's last rows get a step of their own, however few they are."""
        return self.pack and not self.may_repeat

    def steps_in(self, slots: int, stride: int) -> int:
        """Return the number of steps that an epoch's last `slots` rows make."""
        return -(-slots // stride) if self.fills_last_step else slots // stride

    def has_rows(self, shard: Shard) -> bool:
        """Return whether enough of the shard lies past its hold-out to make a row."""
        return not shard.is_held_out_whole if self.pack else shard.windows(self.seq_len) > 0


def checked_mix(mix: Any) -> tuple[Stage, ...]:
    """Return the stages of a `mix` that was given as a dict of weights, or as a list of stages."""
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
    """Return, for each shard's name, the index of its key, or `len(keys)` if no key matches it."""
    sources = np.array(NameMatcher(set(names)).first_matches(names, keys), np.int64)
    sources.flags.writeable = False
    return sources


def names_read(settings: TokenSettings, names: Collection[str]) -> set[str]:
    """Return the names that belong to a source with weight in some stage. With no mix, that is all."""
    if not (settings.mix and names):
        return set(names)
    weighted = {key for stage in settings.mix for key, weight in stage.weights if weight}
    is_read = [*(key in weighted for key in settings.sources), False]
    sources = sources_of(ordered := tuple(names), settings.sources).tolist()
    return {name for name, source in zip(ordered, sources, strict=True) if is_read[source]}


def shards_read(settings: TokenSettings, corpus: Sequence[Shard]) -> Sequence[Shard]:
    """Return the shards that a stream with these settings reads."""
    if not settings.mix:
        return corpus
    names = names_read(settings, tuple([shard.name for shard in corpus]))
    return [shard for shard in corpus if shard.name in names]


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
    by_key = {
        short_name("A key of mix", key, MAX_SHARD_NAME_LENGTH): weight for key, weight in pairs
    }
    return tuple(zip(by_key, checked_weights(what, by_key), strict=True))


def _is_list_of_pairs(value: object) -> bool:
    return isinstance(value, list | tuple) and all(
        isinstance(pair, list | tuple) and len(pair) == 2 for pair in value
    )


def _require_at_most(limit: int, count: int, what: str) -> None:
    if count > limit:
        raise UsageError(f"mix has {count:,} {what}; the limit is {limit:,}. Merge some.")

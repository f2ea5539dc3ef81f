"""The settings of a calibration stream."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from shardfeed.protocol.checks import is_number, one_of, short_name, whole_number
from shardfeed.protocol.errors import UsageError
from shardfeed.protocol.streams.settings import (
    MAX_BATCH_TOKENS,
    MAX_INPUTS,
    SEED_RANGE,
    Settings,
    within,
)
from shardfeed.protocol.streams.weights import checked_weights

MAX_SORT_WINDOW = 1 << 22
MAX_PREFIX_TOKENS = 1 << 16


@dataclass(frozen=True)
class CalibrationSettings(Settings):
    kind = "calibration"
    changeable: ClassVar[Mapping[str, tuple[str, ...]]] = {
        "batch_tokens": ("batch_tokens",),
        "mix": ("sets", "weights"),
    }
    sets: tuple[str, ...]
    batch_tokens: int = within(1, MAX_BATCH_TOKENS)
    seed: int = within(*SEED_RANGE)
    sort_window: int = within(1, MAX_SORT_WINDOW)
    pad_to_multiple: int = within(1, 1 << 16)
    weights: tuple[float, ...] | None = None
    """The weight of each set, or None if the sets are simply shuffled together."""
    dim: int | None = within(1, 1 << 31, default=None)
    query_prefix: tuple[int, ...] | None = None
    doc_prefix: tuple[int, ...] | None = None
    max_length: int | None = within(1, 1 << 31, default=None)
    role: str = "random"
    holdout: float = 0.0
    split: str = "train"

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.sets, list | tuple) or not 0 < len(self.sets) <= MAX_INPUTS:
            raise UsageError(
                f"Give one set's name, a list of 1 to {MAX_INPUTS} names, or a dict of their weights."
            )
        checked: dict[str, Any] = {"sets": tuple(short_name("A set's name", s) for s in self.sets)}
        if self.weights is not None:
            checked["weights"] = _checked_weights(checked["sets"], self.weights)
        for name in ("query_prefix", "doc_prefix"):
            if (prefix := getattr(self, name)) is not None:
                checked[name] = _checked_prefix(name, prefix)
        one_of("role", self.role, ("random", "query", "doc"))
        one_of("split", self.split, ("train", "val"))
        checked["holdout"] = _checked_holdout(self.holdout, self.split)
        for name, value in checked.items():
            object.__setattr__(self, name, value)

    @property
    def inputs(self) -> tuple[str, ...]:
        return self.sets

    @property
    def is_validation(self) -> bool:
        return self.split == "val"


def _checked_weights(sets: tuple[str, ...], weights: object) -> tuple[float, ...]:
    if not (isinstance(weights, list | tuple) and len(weights) == len(set(sets)) == len(sets)):
        raise UsageError("With weights, name each set once, and give each one weight.")
    return checked_weights("the dict of sets", dict(zip(sets, weights, strict=True)))


def _checked_prefix(name: str, prefix: Any) -> tuple[int, ...]:
    if isinstance(prefix, str | bytes | Mapping | set) or not hasattr(prefix, "__len__"):
        raise UsageError(f"{name} is {prefix!r:.60}. Give a list of token ids, such as [2, 6].")
    whole_number(f"The length of {name}", len(prefix), 0, MAX_PREFIX_TOKENS)
    return tuple(whole_number(f"An id in {name}", one, 0, (1 << 31) - 1) for one in prefix)


def _checked_holdout(holdout: Any, split: str) -> float:
    if not (is_number(holdout) and 0 <= holdout <= 1):
        raise UsageError(f"holdout is {holdout!r:.60}. Give a share from 0 to 1, such as 0.02.")
    if holdout == (0 if split == "val" else 1):
        raise UsageError(
            f'holdout is {holdout}, which leaves split="{split}" empty. Give both splits the same '
            "share, such as holdout=0.02."
        )
    return float(holdout)

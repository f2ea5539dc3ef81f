"""What decides a validation stream's batches."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from shardfeed.protocol.settings import WindowSettings

RUNS_PIN_KEY = {"kind": "validation"}
"""A run's losses must be comparable, so it keeps one version whatever its batches' shape."""


@dataclass(frozen=True)
class ValidationSettings(WindowSettings):
    kind = "validation"
    changeable: ClassVar[Mapping[str, tuple[str, ...]]] = {"batch_size": ("batch_size",)}

    @property
    def is_validation(self) -> bool:
        return True

    def pin_key(self) -> dict[str, Any]:
        return RUNS_PIN_KEY

"""The settings of a validation stream."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from shardfeed.protocol.streams.settings import WindowSettings

RUNS_PIN_KEY = {"kind": "validation"}
"""All of a run's validation streams share one pin, so that their losses can be compared."""


@dataclass(frozen=True)
class ValidationSettings(WindowSettings):
    kind = "validation"
    changeable: ClassVar[Mapping[str, tuple[str, ...]]] = {"batch_size": ("batch_size",)}

    @property
    def is_validation(self) -> bool:
        return True

    def pin_key(self) -> dict[str, Any]:
        return RUNS_PIN_KEY

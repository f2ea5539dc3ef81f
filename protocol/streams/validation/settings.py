"""What decides a validation stream's batches."""

from dataclasses import dataclass
from typing import Any

from shardfeed.protocol.settings import WindowSettings


@dataclass(frozen=True)
class ValidationSettings(WindowSettings):
    kind = "validation"

    def pin_key(self) -> dict[str, Any]:
        """A run's losses must be comparable, so it keeps one version whatever its batches' shape."""
        return {"kind": self.kind}

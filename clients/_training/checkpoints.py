"""The stream's position in a checkpoint of transformers."""

import json
from pathlib import Path
from typing import Any

from shardfeed.protocol.errors import StateError
from shardfeed.protocol.files import written_whole

STATE_FILE = "stream_state.json"


def write_state(checkpoint: Path, state: dict[str, Any]) -> None:
    checkpoint.mkdir(parents=True, exist_ok=True)
    with written_whole(checkpoint / STATE_FILE, durable=True) as file:
        file.write(json.dumps(state).encode())


def state_in(checkpoint: Path) -> dict[str, Any] | None:
    """None only if the checkpoint has taken no step, or is none at all, which the Trainer reports."""
    file, progress = checkpoint / STATE_FILE, checkpoint / "trainer_state.json"
    if file.exists():
        try:
            return dict(json.loads(file.read_bytes()))
        except (ValueError, TypeError) as failure:
            raise StateError(f"{file} is damaged ({failure}). Use an earlier checkpoint.") from None
    if progress.exists() and (steps := json.loads(progress.read_bytes())["global_step"]):
        raise StateError(
            f"{checkpoint} has taken {steps:,} steps, and has no {STATE_FILE}, so a resume would read "
            "the data from its start again. If that is meant, load only the weights and call train() "
            f"with no checkpoint. Write: model = type(model).from_pretrained({str(checkpoint)!r})"
        )
    return None

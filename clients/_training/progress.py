"""How far a `StreamTrainer` has come in its stream, and how a checkpoint records that."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from shardfeed.clients.batch import BatchInfo
from shardfeed.clients.log import warn
from shardfeed.clients.stream import Stream
from shardfeed.clients.torch import Loader
from shardfeed.protocol.errors import ShardfeedError, StateError
from shardfeed.protocol.files import written_whole

STATE_FILE = "stream_state.json"


class StreamProgress(TrainerCallback):  # type: ignore[misc]
    """Follows the stream's state, epoch and end for the Trainer, and counts the rows trained on.

    This must be the first callback, so that the others see the stream's epoch.
    """

    def __init__(self) -> None:
        self.state: dict[str, Any] | None = None
        """The stream's state as of the last optimizer step, while a training runs."""
        self.rows = 0
        """How many rows all ranks have trained on since `train` was called."""
        self._stream: Stream | None = None
        self._step: tuple[BatchInfo, int] | None = None
        self._epochs = _EpochCounter()
        self._epoch = 0
        self._evaluated_at = self._saved_at = 0

    @property
    def stream(self) -> Stream:
        assert self._stream is not None
        return self._stream

    def begin_step(self, last: BatchInfo, rows: int) -> None:
        """Record that a step's batches have been read. They hold `rows` rows, and end with `last`."""
        self._step = last, rows

    def on_train_begin(
        self, args: Any, state: Any, control: Any, *, train_dataloader: Loader, **_: Any
    ) -> None:
        self._stream, self.state = train_dataloader.stream, train_dataloader.state_dict()
        self._epochs, self._epoch, self.rows = _EpochCounter(), self.stream.epoch, 0
        self._evaluated_at = self._saved_at = state.global_step

    def on_optimizer_step(self, *_: Any, **__: Any) -> None:
        """Take the stream's state. `on_step_end` would be too late for a callback put ahead of this one."""
        self.state = self.stream.state_dict()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """Give the Trainer the stream's epoch, and trigger its "epoch" strategies when that turns."""
        assert self._step is not None
        last, rows = self._step
        self.rows += rows
        state.epoch = self._epochs.after(last, self.stream)
        has_turned, self._epoch = self.stream.epoch > self._epoch, self.stream.epoch
        # To the Trainer the whole training is one epoch, so it acts on the last epoch's end by itself.
        if has_turned and not self.stream.has_ended and state.global_step < state.max_steps:
            control.should_log |= args.logging_strategy == "epoch"
            control.should_evaluate |= (
                args.eval_strategy == "epoch" and args.eval_delay <= state.epoch
            )
            control.should_save |= args.save_strategy == "epoch"

    def on_evaluate(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._evaluated_at = state.global_step

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._saved_at = state.global_step

    def end_with_stream(self, args: Any, state: Any, control: Any) -> None:
        """Have the Trainer do at the stream's last step what it does at `max_steps`."""
        done = state.global_step
        state.epoch = float(self.stream.epoch)
        if args.eval_strategy == "steps" and self._evaluated_at < done >= args.eval_delay:
            control.should_evaluate = True
        if args.save_strategy == "steps" and (self._saved_at < done or control.should_evaluate):
            control.should_save = True
        warn(
            f"The stream has ended after {done:,} of the {args.max_steps:,} steps of max_steps, and so "
            "does the training. To go on, open it with more epochs, or with epochs=None."
        )

    def close(self) -> None:
        if self._stream:
            self._stream.close()
        self._stream = self.state = None


class _EpochCounter:
    """Counts a stream's epochs in fractions. It asks for an epoch's length once for each snapshot."""

    def __init__(self) -> None:
        self._asked_for: tuple[int, str] | None = None
        self._steps = 0

    def after(self, last: BatchInfo, stream: Stream) -> float:
        """Return the fractional epoch after `last`, which describes the last batch that `stream` gave."""
        if stream.epoch > last.epoch:
            return float(stream.epoch)
        done = last.step + 1
        if (last.epoch, last.snapshot) != self._asked_for or done >= self._steps:
            self._asked_for = last.epoch, last.snapshot
            self._steps = max(self._steps, 2 * done)
            with suppress(ShardfeedError):  # a figure for the log is no reason to stop a training
                self._steps = done + max(1, stream.steps_left())
        return last.epoch + done / self._steps


def write_stream_state(checkpoint: Path, state: dict[str, Any]) -> None:
    checkpoint.mkdir(parents=True, exist_ok=True)
    with written_whole(checkpoint / STATE_FILE, durable=True) as file:
        file.write(json.dumps(state).encode())


def read_stream_state(checkpoint: Path) -> dict[str, Any] | None:
    """Return the stream's state from a checkpoint, or raise if it has taken steps and has no state.

    Return None for a checkpoint that has taken no step. Also return None for a folder that is no
    checkpoint at all, which the Trainer then reports.
    """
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

"""How far a `StreamTrainer` has come in its stream: the position, the epoch, the rows and the end."""

from contextlib import suppress
from typing import Any

from transformers import TrainerCallback

from shardfeed.clients.batch import BatchInfo
from shardfeed.clients.log import warn
from shardfeed.clients.stream import Stream
from shardfeed.clients.torch import Loader
from shardfeed.protocol.errors import ShardfeedError


class Progress(TrainerCallback):  # type: ignore[misc]
    """It must be the first callback, so that the others see the stream's epoch."""

    def __init__(self) -> None:
        self.state: dict[str, Any] | None = None
        """The stream's state as of the last optimizer step, while a training runs."""
        self.rows = 0
        """How many rows all ranks have trained on since `train` was called."""
        self._stream: Stream | None = None
        self._step: tuple[BatchInfo, int] | None = None
        self._epochs = _Epochs()
        self._epoch = 0
        self._evaluated_at = self._saved_at = 0

    @property
    def stream(self) -> Stream:
        assert self._stream is not None
        return self._stream

    def begin_step(self, last: BatchInfo, rows: int) -> None:
        """The batches of a step have been read, up to `last`."""
        self._step = last, rows

    def on_train_begin(
        self, args: Any, state: Any, control: Any, *, train_dataloader: Loader, **_: Any
    ) -> None:
        self._stream, self.state = train_dataloader.stream, train_dataloader.state_dict()
        self._epochs, self._epoch, self.rows = _Epochs(), self.stream.epoch, 0
        self._evaluated_at = self._saved_at = state.global_step

    def on_optimizer_step(self, *_: Any, **__: Any) -> None:
        """Not `on_step_end`, so that the position is right even for a callback that is put ahead."""
        self.state = self.stream.state_dict()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        assert self._step is not None
        last, rows = self._step
        self.rows += rows
        state.epoch = self._epochs.after(last, self.stream)
        has_turned, self._epoch = self.stream.epoch > self._epoch, self.stream.epoch
        # The Trainer's only epoch is the whole training, whose end it marks by itself.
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


class _Epochs:
    """Counts a stream's epochs in fractions. It asks for an epoch's length once for each snapshot."""

    def __init__(self) -> None:
        self._asked_for: tuple[int, str] | None = None
        self._steps = 0

    def after(self, last: BatchInfo, stream: Stream) -> float:
        """`last` is of the last batch that `stream` gave."""
        if stream.epoch > last.epoch:
            return float(stream.epoch)
        done = last.step + 1
        if (last.epoch, last.snapshot) != self._asked_for or done >= self._steps:
            self._asked_for = last.epoch, last.snapshot
            self._steps = max(self._steps, 2 * done)
            with suppress(ShardfeedError):  # a figure for the log is no reason to stop a training
                self._steps = done + max(1, stream.steps_left())
        return last.epoch + done / self._steps

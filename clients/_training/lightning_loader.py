"""The batches of a training under Lightning, and the stream's state after those that were trained on."""

import inspect
import itertools
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint, Timer

from shardfeed.clients._training.lightning_batches import InfoKeeper
from shardfeed.clients.accumulation import weigh_step
from shardfeed.clients.batch import Batch
from shardfeed.clients.log import warn
from shardfeed.clients.torch import Loader
from shardfeed.protocol.errors import StateError, UsageError


@dataclass
class CheckpointState:
    """What the data module saves in a checkpoint. It shares this object with its `TrainingLoader`."""

    state: dict[str, Any] | None = None
    """The stream's state as of the last optimizer step."""
    is_loaded: bool = False
    """Whether `state` was loaded from a checkpoint, for the training that is about to start."""


@dataclass
class _PendingBatch:
    """A batch, and the rows of its step on all ranks. It stays empty until the training starts."""

    batch: Batch = field(default_factory=Batch)
    step_rows: int = 0


class TrainingLoader(Callback):
    """The training's loader, and the callback that tells it which of its batches were trained on.

    Lightning may read one batch ahead, and drops it when an epoch is cut short. It may even do so before
    it restores a checkpoint. So a batch is kept until its step has ended, and one that is asked for
    before the training starts is filled in only then.

    Just before Lightning moves a batch to the device, it asks for that batch or for the following one.
    That is the last moment to set a weight, and the first at which an epoch's accumulation is known.
    """

    def __init__(self, loader: Loader, saved: CheckpointState) -> None:
        self._loader, self.saved = loader, saved
        self._trainer: Trainer | None = None
        """The trainer, between the start and the end of a training."""
        self._pending: deque[_PendingBatch] = deque()
        """The batches that have been read, and whose `training_step` has not ended."""
        self._info_keeper = InfoKeeper(at_once=1)
        self._has_stopped = False
        self._val_every_n_epoch: int | None = None
        self._ended = 0
        """The number of batches whose `training_step` has ended."""
        self._accumulated = 0
        """The number of batches that have ended since the last optimizer step."""
        self._global_step = 0

    def __iter__(self) -> Iterator[Batch]:
        for number in itertools.count(self._ended):
            index = number - self._ended
            if index == len(self._pending):
                pending = self._read() if self._trainer else _PendingBatch()
                if pending:
                    self._pending.append(pending)
            if self._trainer and self._pending:
                if not self._accumulated:
                    self._prepare_step(self._trainer)
                self._info_keeper.keep(self._pending[0].batch)
            if index == len(self._pending):
                return
            yield self._pending[index].batch

    def _read(self) -> _PendingBatch | None:
        stream = self._loader.stream
        if (batch := next(stream, None)) is None:
            return None
        return _PendingBatch(self._loader.convert(batch), stream.step_rows(batch))

    def _prepare_step(self, trainer: Trainer) -> None:
        """Read and weigh the batches of the optimizer step that begins.

        Lightning divides by `accumulate_grad_batches` even where an epoch or the stream ends sooner.
        """
        accumulation = trainer.accumulate_grad_batches
        begun = trainer.fit_loop.epoch_loop.batch_progress.current.ready
        length = accumulation - begun % accumulation
        if not trainer.strategy.handles_gradient_accumulation:
            length = int(max(1, min(length, trainer.num_training_batches - begun)))
        while len(self._pending) < length and (pending := self._read()):
            self._pending.append(pending)
        step = list(itertools.islice(self._pending, length))
        rows, world_size = (
            sum(one.step_rows for one in step),
            self._loader.stream.options.world.size,
        )
        weigh_step([one.batch for one in step], rows, accumulation, world_size)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Put the stream at its start or at the saved state, and fill in any batch handed out early."""
        self._refuse_wrong_use(trainer, pl_module)
        saved = self.saved
        if saved.state and (saved.is_loaded or trainer.global_step):
            self._loader.load_state_dict(saved.state)
        else:
            self._loader.stream.start_again()
        saved.state, saved.is_loaded = self._loader.state_dict(), False
        self._trainer, self._accumulated, self._global_step = trainer, 0, trainer.global_step
        self._has_stopped, self._val_every_n_epoch = False, trainer.check_val_every_n_epoch
        for early in self._pending:
            early.batch.clear()
            if pending := self._read():
                early.batch.update(pending.batch)
                vars(early.batch).update(vars(pending.batch))
                early.step_rows = pending.step_rows
            else:
                self._stop(trainer)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        """Tell Lightning when a batch is the stream's last.

        Under `limit_train_batches` Lightning reads nothing ahead, so it would drop a short last step.
        """
        if self._loader.stream.has_ended and len(self._pending) == 1:
            trainer.fit_loop.epoch_loop.batch_progress.is_last_batch = True

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        batch = self._pending.popleft().batch
        self._ended += 1
        self._accumulated += 1
        # A module that steps a bare optimizer by itself leaves `global_step` at 0.
        is_uncounted = not (pl_module.automatic_optimization or trainer.global_step)
        if trainer.global_step != self._global_step or is_uncounted:
            self.saved.state = self._loader.state_dict(after=batch)
            self._accumulated, self._global_step = 0, trainer.global_step
        # Lightning validates after a last step only if it knows by now that it is the last.
        self._stop_if_stream_ended(trainer)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._stop_if_stream_ended(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Save the stream's last step, which a checkpoint every so many steps or epochs would miss."""
        for saver in trainer.checkpoint_callbacks if self._has_stopped else []:
            if isinstance(saver, ModelCheckpoint):
                _save_now(saver, trainer)

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        """Take the batches since the last optimizer step off Lightning's counts in the checkpoint.

        Their gradients are not saved, so after a resume those batches come again, and are counted again.
        """
        progress = checkpoint["loops"]["fit_loop"]["epoch_loop.batch_progress"]
        for counts in (progress["total"], progress["current"]):
            again = min(self._accumulated, counts["ready"])  # some may be of the epoch before
            for name in counts:
                counts[name] -= again

    def on_exception(self, trainer: Trainer, *_: Any) -> None:
        """End the training, since no `teardown` follows an exception.

        This callback stays in the trainer's list, for a checkpoint to be saved or for a new `fit`.
        """
        self._end_training(trainer)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._end_training(trainer)
        trainer.callbacks = [one for one in trainer.callbacks if one is not self]  # type: ignore[attr-defined]

    def _end_training(self, trainer: Trainer) -> None:
        self._loader.stream.close()
        self._pending.clear()
        if self._trainer:
            trainer.check_val_every_n_epoch = self._val_every_n_epoch
        self._trainer = None
        # A checkpoint's state was loaded for this training alone, even if that never started.
        if trainer.ckpt_path:
            self.saved.is_loaded = False

    def _refuse_wrong_use(self, trainer: Trainer, module: LightningModule) -> None:
        if trainer.ckpt_path and trainer.global_step and not self.saved.is_loaded:
            raise StateError(
                f"{trainer.ckpt_path} has taken {trainer.global_step:,} steps, and has no position "
                "for this data module, so a resume would read the data from its start again. If that "
                "is meant, load only the weights and call fit with no ckpt_path. Write: "
                f"module.load_state_dict(torch.load({str(trainer.ckpt_path)!r})['state_dict'])"
            )
        is_bounded = (
            trainer.max_steps > 0
            or isinstance(trainer.limit_train_batches, int)
            or any(isinstance(one, Timer) for one in trainer.callbacks)  # type: ignore[attr-defined]
        )
        if self._loader.stream.options.epochs is None and not is_bounded:
            raise UsageError(
                "The stream has epochs=None, so Lightning's first epoch would never end. "
                "Write: Trainer(max_steps=10_000)"
            )
        if "dataloader_iter" in inspect.signature(module.training_step).parameters:
            raise UsageError(
                "StreamDataModule cannot count the batches of a step that reads them itself. "
                "Write: def training_step(self, batch):"
            )

    def _stop_if_stream_ended(self, trainer: Trainer) -> None:
        if self._loader.stream.has_ended and not self._pending and not self._has_stopped:
            trainer.check_val_every_n_epoch = self._val_every_n_epoch and 1
            self._has_stopped = True
            self._stop(trainer)

    def _stop(self, trainer: Trainer) -> None:
        trainer.should_stop = True
        # Lightning would run empty epochs until it has met these, which may be never.
        trainer.fit_loop.min_epochs = trainer.fit_loop.epoch_loop.min_steps = None
        is_early = trainer.current_epoch + 1 < (trainer.max_epochs or 0)
        if trainer.global_step < trainer.max_steps or (is_early and trainer.max_steps < 0):
            warn(
                f"The stream has ended after {trainer.global_step:,} steps, and so does the training, "
                "before max_steps or max_epochs. To go on, open it with more epochs, or epochs=None."
            )


def _save_now(saver: ModelCheckpoint, trainer: Trainer) -> None:
    """Have a checkpoint callback save as it would at the end of its interval."""
    if saver._should_skip_saving_checkpoint(trainer):
        return
    metrics = saver._monitor_candidates(trainer)
    has_interval = saver._every_n_train_steps or saver.every_n_epochs or saver._train_time_interval
    if has_interval and (saver.monitor is None or saver.monitor in metrics):
        saver._save_topk_checkpoint(trainer, metrics)
    saver._save_last_checkpoint(trainer, metrics)

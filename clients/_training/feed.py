"""The batches of a training under Lightning, and the position after those that it has trained on."""

import inspect
import itertools
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint, Timer

from shardfeed.clients._training.lasting_info import LastingInfo
from shardfeed.clients.accumulation import weigh_step
from shardfeed.clients.batch import Batch
from shardfeed.clients.log import warn
from shardfeed.clients.torch import Loader
from shardfeed.protocol.errors import StateError, UsageError


@dataclass
class Position:
    state: dict[str, Any] | None = None
    """The stream's, as of the last optimizer step."""
    is_loaded: bool = False
    """From a checkpoint, for the training that is about to start."""


@dataclass
class _Held:
    batch: Batch = field(default_factory=Batch)
    step_rows: int = 0


class Feed(Callback):
    """The training's loader, and the callback that tells it which of its batches were trained on.

    Lightning may read one batch ahead, and drops it when an epoch is cut short. It may even do so before
    it restores a checkpoint. So a batch is kept until its step has ended, and one that is asked for
    before the training starts is filled in only then.

    Just before Lightning moves a batch to the device, it asks for that batch or for the following one.
    That is the last moment to set a weight, and the first at which an epoch's accumulation is known.
    """

    def __init__(self, loader: Loader, position: Position) -> None:
        self._loader, self.position = loader, position
        self._trainer: Trainer | None = None
        """The one that trains, between the start and the end of a training."""
        self._ahead: deque[_Held] = deque()
        self._lasting = LastingInfo(at_once=1)
        self._has_stopped = False
        self._val_every_n_epoch: int | None = None
        self._ended = self._accumulated = self._global_step = 0
        """How many batches' steps have ended, and how many of them since the last optimizer step."""

    def __iter__(self) -> Iterator[Batch]:
        for number in itertools.count(self._ended):
            place = number - self._ended
            if place == len(self._ahead) and (held := self._read() if self._trainer else _Held()):
                self._ahead.append(held)
            if self._trainer and self._ahead:
                if not self._accumulated:
                    self._prepare_step(self._trainer)
                self._lasting.keep(self._ahead[0].batch)
            if place == len(self._ahead):
                return
            yield self._ahead[place].batch

    def _read(self) -> _Held | None:
        stream = self._loader.stream
        batch = next(stream, None)
        return (
            None if batch is None else _Held(self._loader.convert(batch), stream.step_rows(batch))
        )

    def _prepare_step(self, trainer: Trainer) -> None:
        """Read and weigh the batches of the optimizer step that begins.

        Lightning divides by `accumulate_grad_batches` even where an epoch or the stream ends sooner.
        """
        accumulation = trainer.accumulate_grad_batches
        begun = trainer.fit_loop.epoch_loop.batch_progress.current.ready
        length = accumulation - begun % accumulation
        if not trainer.strategy.handles_gradient_accumulation:
            length = int(max(1, min(length, trainer.num_training_batches - begun)))
        while len(self._ahead) < length and (held := self._read()):
            self._ahead.append(held)
        step = list(itertools.islice(self._ahead, length))
        parts = accumulation * self._loader.stream.options.world.size
        weigh_step([one.batch for one in step], sum(one.step_rows for one in step), parts)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._check(trainer, pl_module)
        position = self.position
        if position.state and (position.is_loaded or trainer.global_step):
            self._loader.load_state_dict(position.state)
        else:
            self._loader.stream.start_again()
        position.state, position.is_loaded = self._loader.state_dict(), False
        self._trainer, self._accumulated, self._global_step = trainer, 0, trainer.global_step
        self._has_stopped, self._val_every_n_epoch = False, trainer.check_val_every_n_epoch
        for early in self._ahead:
            early.batch.clear()
            if held := self._read():
                early.batch.update(held.batch)
                vars(early.batch).update(vars(held.batch))
                early.step_rows = held.step_rows
            else:
                self._stop(trainer)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        """Under `limit_train_batches` Lightning reads nothing ahead, and would drop a short last step."""
        if self._loader.stream.has_ended and len(self._ahead) == 1:
            trainer.fit_loop.epoch_loop.batch_progress.is_last_batch = True

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        batch = self._ahead.popleft().batch
        self._ended += 1
        self._accumulated += 1
        # A module that steps a bare optimizer by itself leaves `global_step` at 0.
        is_uncounted = not (pl_module.automatic_optimization or trainer.global_step)
        if trainer.global_step != self._global_step or is_uncounted:
            self.position.state = self._loader.state_dict(after=batch)
            self._accumulated, self._global_step = 0, trainer.global_step
        self._stop_at_end(
            trainer
        )  # here, since Lightning validates a last step only if it knows now

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._stop_at_end(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Save the stream's last step, which a checkpoint every so many steps or epochs would miss."""
        for saver in trainer.checkpoint_callbacks if self._has_stopped else []:
            if isinstance(saver, ModelCheckpoint) and not saver._should_skip_saving_checkpoint(
                trainer
            ):
                metrics = saver._monitor_candidates(trainer)
                is_due = (
                    saver._every_n_train_steps or saver.every_n_epochs or saver._train_time_interval
                )
                if is_due and (saver.monitor is None or saver.monitor in metrics):
                    saver._save_topk_checkpoint(trainer, metrics)
                saver._save_last_checkpoint(trainer, metrics)

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        """Gradients are not saved. So the batches behind them come again, and count again."""
        progress = checkpoint["loops"]["fit_loop"]["epoch_loop.batch_progress"]
        for counts in (progress["total"], progress["current"]):
            again = min(self._accumulated, counts["ready"])  # some may be of the epoch before
            for name in counts:
                counts[name] -= again

    def on_exception(self, trainer: Trainer, *_: Any) -> None:
        """No `teardown` follows, and this stays among the callbacks, for a checkpoint or a new `fit`."""
        self._end(trainer)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._end(trainer)
        trainer.callbacks = [one for one in trainer.callbacks if one is not self]  # type: ignore[attr-defined]

    def _end(self, trainer: Trainer) -> None:
        self._loader.stream.close()
        self._ahead.clear()
        if self._trainer:
            trainer.check_val_every_n_epoch = self._val_every_n_epoch
        self._trainer = None
        if trainer.ckpt_path:  # it was loaded for this training, which may never have started
            self.position.is_loaded = False

    def _check(self, trainer: Trainer, module: LightningModule) -> None:
        if trainer.ckpt_path and trainer.global_step and not self.position.is_loaded:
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

    def _stop_at_end(self, trainer: Trainer) -> None:
        if self._loader.stream.has_ended and not self._ahead and not self._has_stopped:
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

"""Lightning: a data module that reads streams. Needs the `lightning` extra.

One of Lightning's epochs is the whole stream, or `limit_train_batches` of it.
"""

import functools
import inspect
import itertools
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from lightning.pytorch import Callback, LightningDataModule, LightningModule, Trainer
from lightning.pytorch.callbacks import Timer
from lightning.pytorch.tuner import lr_finder

from shardfeed.clients.batch import Batch
from shardfeed.clients.factory import Factory, StreamFactory
from shardfeed.clients.log import warn
from shardfeed.clients.torch import Loader
from shardfeed.protocol.errors import StateError, UsageError
from shardfeed.protocol.resuming import Allow, checked_allow
from shardfeed.protocol.settings import Share


@dataclass
class _Position:
    state: dict[str, Any] | None = None
    """The stream's, as of the last optimizer step."""
    is_loaded: bool = False
    """From a checkpoint, for the training that is about to start."""


class StreamDataModule(LightningDataModule):
    """`train` and `val` are called with `rank=` and `world_size=` to open streams.

    Each checkpoint holds the position after its last optimizer step, and a resume seeks there.
    `allow` names the settings of `train` that may differ from the checkpoint's.
    """

    def __init__(
        self,
        train: StreamFactory | None = None,
        val: StreamFactory | None = None,
        *,
        allow: Allow = (),
    ) -> None:
        super().__init__()
        self._train = None if train is None else Factory(train, "train", trains=True)
        self._val = None if val is None else Factory(val, "val", trains=False)
        if val is not None:  # Lightning expects a validation_step whenever this hook is overridden
            self.val_dataloader = self._val_dataloader  # type: ignore[method-assign]
        self._wrap = functools.partial(Loader, allow=checked_allow(allow))
        self._position = _Position()

    def train_dataloader(self) -> Any:
        if self._train is None:
            raise UsageError("To train, write: StreamDataModule(train, val)")
        if self.trainer is None or self.trainer.state.status != "running":
            return self._train.loader(self._share, self._wrap)
        if self._val:
            self._val_dataloader()  # so that a wrong one is refused before the first step
        callbacks = self.trainer.callbacks  # type: ignore[attr-defined]
        feeds = [one for one in callbacks if isinstance(one, _Feed)]
        feed = next((one for one in feeds if one.position is self._position), None)
        feed = feed or _Feed(self._train.loader(self._share, self._wrap), self._position)
        # First, so that whatever saves a checkpoint finds the position up to date. But the search
        # for a learning rate looks for its own callback there.
        others = [one for one in callbacks if one not in feeds]
        is_search = bool(others) and type(others[0]).__module__ == lr_finder.__name__
        others.insert(1 if is_search else 0, feed)
        self.trainer.callbacks = others  # type: ignore[attr-defined]
        return feed

    def _val_dataloader(self) -> Loader:
        assert self._val is not None
        return self._val.loader(self._share)

    def state_dict(self) -> dict[str, Any]:
        return {} if self._position.state is None else {"stream": self._position.state}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """A checkpoint that is only evaluated does not move a later training."""
        progress = self.trainer and self.trainer.state
        if not progress or progress.status != "running" or progress.fn == "fit":
            self._position.state = state_dict.get("stream")
            self._position.is_loaded = self._position.state is not None

    @property
    def _share(self) -> Share:
        ranks = self.trainer and self.trainer.distributed_sampler_kwargs
        return Share(ranks["rank"], ranks["num_replicas"]) if ranks else Share()


class _Feed(Callback):
    """The training's loader, and the callback that tells it which of its batches were trained on.

    Lightning reads one batch ahead, and drops it when an epoch is cut short. It may even do so before
    it restores a checkpoint. So a batch is kept until its step has ended, and one that is asked for
    before the training starts is filled in only then.
    """

    def __init__(self, loader: Loader, position: _Position) -> None:
        self._loader, self.position = loader, position
        self._is_training = False
        self._ahead: deque[Batch] = deque()
        self._ended = self._accumulated = self._global_step = 0
        """How many batches' steps have ended, and how many of them since the last optimizer step."""

    def __iter__(self) -> Iterator[Batch]:
        for number in itertools.count(self._ended):
            if number - self._ended == len(self._ahead):
                if (batch := self._read() if self._is_training else Batch()) is None:
                    return
                self._ahead.append(batch)
            yield self._ahead[number - self._ended]

    def _read(self) -> Batch | None:
        batch = next(self._loader.stream, None)
        return batch and self._loader.convert(batch)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._check(trainer, pl_module)
        position = self.position
        if position.state and (position.is_loaded or trainer.global_step):
            self._loader.load_state_dict(position.state)
        else:
            self._loader.stream.start_again()
        position.state, position.is_loaded = self._loader.state_dict(), False
        self._is_training, self._accumulated, self._global_step = True, 0, trainer.global_step
        for early in self._ahead:
            early.clear()
            if batch := self._read():
                early.update(batch)
                vars(early).update(vars(batch))
            else:
                self._stop(trainer)

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        batch = self._ahead.popleft()
        self._ended += 1
        self._accumulated += 1
        # A module that steps a bare optimizer by itself leaves `global_step` at 0.
        is_uncounted = not (pl_module.automatic_optimization or trainer.global_step)
        if trainer.global_step != self._global_step or is_uncounted:
            self.position.state = self._loader.state_dict(after=batch)
            self._accumulated, self._global_step = 0, trainer.global_step

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._loader.stream.has_ended and not self._ahead:
            self._stop(trainer)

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
        self._is_training = False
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

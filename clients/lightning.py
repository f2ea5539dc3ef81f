"""Lightning: a data module that reads streams. Needs the `lightning` extra.

One of Lightning's epochs is the whole stream, or `limit_train_batches` of it.
"""

import functools
from collections.abc import Mapping
from typing import Any

from lightning.pytorch import LightningDataModule
from lightning.pytorch.tuner import lr_finder

from shardfeed.clients._training.factory import (
    EvaluationStreams,
    LoaderFactory,
    StreamFactory,
    checked_names,
)
from shardfeed.clients._training.lightning_batches import InfoKeeper, InfoKeepingLoader
from shardfeed.clients._training.lightning_loader import CheckpointState, TrainingLoader
from shardfeed.clients.launch import require_joined
from shardfeed.clients.torch import Loader
from shardfeed.protocol.errors import UsageError
from shardfeed.protocol.streams.state import Allow, checked_allow
from shardfeed.protocol.streams.world import World


class StreamDataModule(LightningDataModule):
    """A data module that reads streams.

    `train` and `val` are called with `rank=` and `world_size=` to open the streams.
    `val` may be a dict of such functions, which `validation_step` tells apart by `dataloader_idx`.
    Each checkpoint holds the position after its last optimizer step, and a resume seeks there.
    `allow` names the settings of `train` that may differ from the checkpoint's.
    """

    def __init__(
        self,
        train: StreamFactory | None = None,
        val: EvaluationStreams | None = None,
        *,
        allow: Allow = (),
    ) -> None:
        super().__init__()
        self._train = None if train is None else LoaderFactory(train, "train", trains=True)
        self._val: LoaderFactory | dict[str, LoaderFactory] | None = None
        if isinstance(val, Mapping):
            named = checked_names(val, "val").items()
            self._val = {name: LoaderFactory(one, "val", trains=False) for name, one in named}
        elif val is not None:
            self._val = LoaderFactory(val, "val", trains=False)
        if val is not None:  # Lightning expects a validation_step whenever this hook is overridden
            self.val_dataloader = self._val_dataloader  # type: ignore[method-assign]
        self._wrap = functools.partial(Loader, allow=checked_allow(allow))
        self._saved = CheckpointState()

    def train_dataloader(self) -> Any:
        """Return the training's loader. During a `fit`, also add it to the trainer's callbacks."""
        if self._train is None:
            raise UsageError("To train, write: StreamDataModule(train, val)")
        if self.trainer is None or self.trainer.state.status != "running":
            return self._train.loader(self._world, self._wrap)
        if self.trainer.overfit_batches:  # type: ignore[attr-defined]
            raise UsageError(
                "overfit_batches needs the same batches in each epoch, and a stream goes on to new "
                "ones. Leave it out, and in place of the data module write: "
                "DataLoader(list(itertools.islice(Loader(stream), 2)), batch_size=None)"
            )
        remedy = "Start them with torchrun or srun, and set its devices= and num_nodes= to match"
        require_joined(self.trainer.world_size, "Lightning's Trainer", remedy)
        if self._val:
            self._val_dataloader()  # this refuses a wrong stream before the first step
        callbacks = self.trainer.callbacks  # type: ignore[attr-defined]
        loaders = [one for one in callbacks if isinstance(one, TrainingLoader)]
        loader = next((one for one in loaders if one.saved is self._saved), None)
        loader = loader or TrainingLoader(self._train.loader(self._world, self._wrap), self._saved)
        # The loader goes first among the callbacks, so that whatever saves a checkpoint finds the state
        # up to date. But a search for the learning rate needs its own callback to be the first.
        others = [one for one in callbacks if one not in loaders]
        is_search = bool(others) and type(others[0]).__module__ == lr_finder.__name__
        others.insert(1 if is_search else 0, loader)
        self.trainer.callbacks = others  # type: ignore[attr-defined]
        return loader

    def _val_dataloader(self) -> Loader | dict[str, Loader]:
        assert self._val is not None
        wrap = functools.partial(InfoKeepingLoader, self._val_info_keeper)
        if isinstance(self._val, LoaderFactory):
            return self._val.loader(self._world, wrap)
        return {name: one.loader(self._world, wrap) for name, one in self._val.items()}

    @functools.cached_property
    def _val_info_keeper(self) -> InfoKeeper:
        """A keeper for two batches, since Lightning reads one ahead in some validations, unannounced."""
        return InfoKeeper(at_once=2)

    def state_dict(self) -> dict[str, Any]:
        return {} if self._saved.state is None else {"stream": self._saved.state}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take the state for the next training, unless the checkpoint is only being evaluated."""
        progress = self.trainer and self.trainer.state
        if not progress or progress.status != "running" or progress.fn == "fit":
            self._saved.state = state_dict.get("stream")
            self._saved.is_loaded = self._saved.state is not None

    @property
    def _world(self) -> World:
        ranks = self.trainer and self.trainer.distributed_sampler_kwargs
        return World(ranks["rank"], ranks["num_replicas"]) if ranks else World()

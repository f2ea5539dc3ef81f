"""torch: any stream as tensors. Needs the `torch` extra."""

import inspect
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.utils.data import IterableDataset, get_worker_info

from shardfeed.clients.batch import Batch
from shardfeed.clients.log import warn
from shardfeed.clients.stream import Stream
from shardfeed.protocol.errors import UsageError
from shardfeed.protocol.resuming import Allow, checked_allow

_INT64_KEYS = "tokens", "tokenized", "position_ids"
_NO_WORKERS = (
    "A StreamDataset cannot go to worker processes: each would repeat the same batches. "
    "Use num_workers=0; the daemon already does the workers' job."
)
_ACCELERATE_SHARDERS = "DataLoaderDispatcher.", "IterableDatasetShard."
_LIGHTNING_READERS = (
    "lightning.pytorch.utilities.combined_loader",
    "pytorch_lightning.utilities.combined_loader",
    "lightning.fabric.wrappers",
    "lightning_fabric.wrappers",
)


class Loader:
    """A stream's batches as dicts of tensors, with token ids as int64 and `weight` as a key.

    It is neither a `DataLoader` nor a `Dataset`, so that no framework shards it again. Over a
    validation stream, every loop is the same whole pass. `allow` is for `load_state_dict`, which
    frameworks call with the state alone.
    """

    def __init__(
        self, stream: Stream, device: torch.device | str | int | None = None, allow: Allow = ()
    ) -> None:
        if not isinstance(stream, Stream):
            raise UsageError(
                f"Loader takes a stream, not {stream!r:.80}. Write: Loader(client.tokens(1024, 8))"
            )
        self.stream, self._allow = stream, checked_allow(allow)
        self.device = None if device is None else torch.device(device)
        self.starts_again = stream.settings.is_validation
        """Whether each loop goes back to the stream's start."""

    def __iter__(self) -> Iterator[Batch]:
        if self.starts_again:
            self.stream.start_again()
        return map(self.convert, self.stream)

    def state_dict(self, after: Batch | None = None) -> dict[str, Any]:
        return self.stream.state_dict(after)

    def load_state_dict(self, state: Mapping[str, Any], allow: Allow = ()) -> None:
        self.stream.load_state_dict(state, (*self._allow, *checked_allow(allow)))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.stream!r}, device={self.device!r})"

    def convert(self, batch: Batch) -> Batch:
        tensors = _as_tensors(batch)
        tensors["weight"] = torch.tensor(batch.info.weight, dtype=torch.float32, device="cpu")
        for name, tensor in tensors.items():
            moved = self._on_device(tensor)
            tensors[name] = moved.long() if name in _INT64_KEYS else moved
        return tensors

    def _on_device(self, tensor: torch.Tensor) -> torch.Tensor:
        if self.device is None:
            return tensor
        if self.device.type == "cuda":
            # torch keeps the pinned block from other use until the copy is done.
            return tensor.pin_memory().to(self.device, non_blocking=True)
        return tensor.to(self.device)


class StreamDataset(IterableDataset[Batch]):
    """Yields the stream's batches as tensors that share the arrays' memory.

    Use it in `DataLoader(dataset, batch_size=None)` or in a `StatefulDataLoader`. Under accelerate,
    transformers or Lightning, use `Loader` or an adapter instead.
    """

    _has_warned = False

    def __init__(self, stream: Stream) -> None:
        self.stream = stream

    def __iter__(self) -> Iterator[Batch]:
        if get_worker_info() is not None:
            raise UsageError(_NO_WORKERS)
        if isinstance(self.stream, Stream):
            self._check_framework()
            if self.stream.settings.is_validation and self.stream.has_ended:
                self.stream.start_again()
        return map(_as_tensors, self.stream)

    def __reduce__(self) -> Any:
        raise UsageError(_NO_WORKERS)

    def state_dict(self) -> dict[str, Any]:
        return self.stream.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.stream.load_state_dict(state)

    def _check_framework(self) -> None:
        framework = _reading_framework()
        if framework == "accelerate" and self.stream.options.share.world_size > 1:
            processes = sys.modules["accelerate.state"].PartialState().num_processes
            if processes > 1:
                raise UsageError(
                    f"accelerate would split this rank's batches among {processes} processes again, "
                    "and the rest would be lost. In place of the DataLoader, write Loader(stream), "
                    "from shardfeed.clients.torch; with transformers' Trainer, use StreamTrainer."
                )
        if framework and not self._has_warned:
            self._has_warned = True
            adapter = "StreamTrainer" if framework == "accelerate" else "StreamDataModule"
            warn(
                f"{framework} is reading a StreamDataset. It drops batch.info, and may read ahead, "
                "so that a resume skips a step, and a validation pass that is cut short does not "
                f"start again. Use Loader(stream) or {adapter} instead."
            )


def _reading_framework() -> str | None:
    """The one whose loader is calling. Neither tells a dataset that it has wrapped it."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        module, function = frame.f_globals.get("__name__"), frame.f_code.co_qualname
        if module == "accelerate.data_loader" and function.startswith(_ACCELERATE_SHARDERS):
            return "accelerate"
        if module in _LIGHTNING_READERS:
            return "Lightning"
    return None


def _as_tensors(batch: Batch) -> Batch:
    return batch.holding({name: torch.from_numpy(array) for name, array in batch.items()})

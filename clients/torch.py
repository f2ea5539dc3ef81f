"""torch: any stream as tensors. Needs the `torch` extra."""

import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch.utils.data import IterableDataset, get_worker_info

from shardfeed.clients.accumulation import weigh_step
from shardfeed.clients.batch import Batch
from shardfeed.clients.callers import (
    LIGHTNING_READER,
    USE_DATA_MODULE,
    calling_modules,
    raise_at_first_batch,
)
from shardfeed.clients.stream import Stream
from shardfeed.protocol.checks import whole_number
from shardfeed.protocol.errors import UsageError
from shardfeed.protocol.streams.state import Allow, checked_allow

_INT64_KEYS = "tokens", "tokenized", "position_ids"
_MOST_ACCUMULATED = 1 << 20
_NO_WORKERS = (
    "A StreamDataset cannot go to worker processes: each would repeat the same batches. "
    "Use num_workers=0; the daemon already does the workers' job."
)
_ACCELERATE_READER, _FABRIC_READER = "accelerate.data_loader", "lightning.wrappers"
_LIGHTNING_FIT = "lightning.loops.fit_loop"
_NO_ACCELERATE = (
    "accelerate cannot read a StreamDataset. It reads ahead, so a resume would skip a batch, and it "
    "splits each rank's batches again. In place of the DataLoader, write Loader(stream), from "
    "shardfeed.clients.torch; with transformers' Trainer, use StreamTrainer."
)
_NO_LIGHTNING = (
    "Lightning cannot read a StreamDataset. It reads ahead, so a resume would skip a batch, and a "
    f"validation would miss the batches of the sanity check. {USE_DATA_MODULE}"
)
_NO_FABRIC = (
    "Lightning Fabric cannot read a StreamDataset: it drops batch.info, and a validation that is cut "
    "short would not start again. In place of setup_dataloaders, write Loader(stream, fabric.device), "
    "from shardfeed.clients.torch."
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
        self.device = _checked_device(device)
        self.starts_again = stream.settings.is_validation
        """Whether each loop goes back to the stream's start."""

    def __iter__(self) -> Iterator[Batch]:
        if self.starts_again:
            self.stream.start_again()
        elif {LIGHTNING_READER, _LIGHTNING_FIT} <= calling_modules():
            return raise_at_first_batch(
                "Lightning's fit cannot read this Loader. It reads ahead, so a resume would skip a "
                f"batch. {USE_DATA_MODULE}"
            )
        return map(self.convert, self.stream)

    def steps(self, accumulation: int) -> Iterator[list[Batch]]:
        """Yield a list of `accumulation` batches for each optimizer step. The last list may be shorter.

        The average of their weighted mean losses, over the list and the ranks, is the step's true mean.
        """
        accumulation = whole_number("accumulation", accumulation, 1, _MOST_ACCUMULATED)
        if self.stream.settings.is_validation:
            raise UsageError(
                "steps is for training, and this is a validation stream. Write: for batch in loader:"
            )
        return iter(functools.partial(self._next_step, iter(self), accumulation), [])

    def _next_step(self, source: Iterator[Batch], accumulation: int) -> list[Batch]:
        """Read and weigh one optimizer step's batches. On any error, put the stream back where it was."""
        start, batches = self.state_dict(), []
        try:
            for batch in itertools.islice(source, accumulation):
                batches.append(batch)
            rows = sum(map(self.stream.step_rows, batches))
        except BaseException:
            if batches:  # they were never handed out, so they must come again
                self.stream.load_state_dict(start)
            raise
        weigh_step(batches, rows, len(batches), self.stream.options.world.size)
        return batches

    def state_dict(self, after: Batch | None = None) -> dict[str, Any]:
        return self.stream.state_dict(after)

    def load_state_dict(self, state: Mapping[str, Any], allow: Allow = ()) -> None:
        self.stream.load_state_dict(state, (*self._allow, *checked_allow(allow)))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.stream!r}, device={self.device!r})"

    def convert(self, batch: Batch) -> Batch:
        """Return one of the stream's batches as tensors on the device, with its `weight` as a key."""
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
    transformers or Lightning it raises: use `Loader` or an adapter there.
    """

    def __init__(self, stream: Stream) -> None:
        if isinstance(stream, Loader | str) or not isinstance(stream, Iterable):
            raise UsageError(
                f"StreamDataset takes a stream, not {stream!r:.80}. "
                "Write: StreamDataset(client.tokens(1024, 8))"
            )
        self.stream = stream

    def __iter__(self) -> Iterator[Batch]:
        if get_worker_info() is not None:
            raise UsageError(_NO_WORKERS)
        modules = calling_modules()
        # Raise at once for accelerate, since only its first process asks for a batch.
        if _ACCELERATE_READER in modules:
            raise UsageError(_NO_ACCELERATE)
        if LIGHTNING_READER in modules:
            return raise_at_first_batch(_NO_LIGHTNING)
        if _FABRIC_READER in modules:
            raise UsageError(_NO_FABRIC)
        stream = self.stream
        if isinstance(stream, Stream) and stream.settings.is_validation and stream.has_ended:
            stream.start_again()
        return map(_as_tensors, stream)

    def __reduce__(self) -> Any:
        raise UsageError(_NO_WORKERS)

    def state_dict(self) -> dict[str, Any]:
        return self.stream.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.stream.load_state_dict(state)


def _checked_device(device: Any) -> torch.device | None:
    try:
        return None if device is None else torch.device(device)
    except (RuntimeError, TypeError) as failure:
        raise UsageError(
            f"device is {device!r:.60}, which torch does not take ({failure!s:.200}). "
            'Write: Loader(stream, "cuda:0")'
        ) from None


def _as_tensors(batch: Batch) -> Batch:
    return batch.holding({name: torch.from_numpy(array) for name, array in batch.items()})

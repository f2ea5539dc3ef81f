"""torch: any stream as an `IterableDataset`. Needs the `torch` extra."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.utils.data import IterableDataset, get_worker_info

from shardfeed.clients.batch import Batch
from shardfeed.clients.stream import Stream
from shardfeed.protocol.errors import UsageError

_NO_WORKERS = (
    "A StreamDataset cannot go to worker processes: each would repeat the same batches. "
    "Use num_workers=0; the daemon already does the workers' job."
)


class StreamDataset(IterableDataset[Batch]):
    """Yields the stream's batches as tensors that share the arrays' memory.

    Use it in `DataLoader(dataset, batch_size=None)` or in a `StatefulDataLoader`.
    """

    def __init__(self, stream: Stream) -> None:
        self.stream = stream

    def __iter__(self) -> Iterator[Batch]:
        if get_worker_info() is not None:
            raise UsageError(_NO_WORKERS)
        return map(_as_tensors, self.stream)

    def __reduce__(self) -> Any:
        raise UsageError(_NO_WORKERS)

    def state_dict(self) -> dict[str, Any]:
        return self.stream.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.stream.load_state_dict(state)


def _as_tensors(batch: Batch) -> Batch:
    return Batch.of({name: torch.from_numpy(array) for name, array in batch.items()}, batch.info)

"""mlx: a drop-in `get_cali_stream`, and batches as `mx.array`s. Needs the `mlx` extra."""

import importlib
import inspect
import secrets
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from shardfeed.clients.batch import Batch
from shardfeed.clients.client import Client
from shardfeed.clients.stream import Stream
from shardfeed.protocol.errors import StreamExhaustedError, UsageError
from shardfeed.protocol.streams.state import Allow, checked_allow, read_state

_CLIENT_KEYWORDS = (
    "target",
    "timeout",
    "server_key",
    "secret_key",
    "shortcut",
    "spread",
    "autostart",
)
_iterators: weakref.WeakKeyDictionary[Any, "_EpochIterator"] = weakref.WeakKeyDictionary()
"""The iterator behind each mlx-data stream that `get_cali_stream` has returned."""


def get_cali_stream(
    version: str | Sequence[str] | Mapping[str, float] = "v6",
    batch_size: int = 10_000,
    *,
    seed: int | None = None,
    state: Mapping[str, Any] | None = None,
    allow: Allow = (),
    **more: Any,
) -> Any:
    """Return an `mlx.data` stream over one epoch of the named sets. Each `reset()` takes the next epoch.

    `batch_size` counts tokens. `state` comes from `cali_stream_state`, and `allow` is as for
    `load_state_dict`, where the budget is "batch_tokens". Other keywords go to `Client` and to
    `Client.calibration`.
    """
    data, allow = _require("mlx.data"), checked_allow(allow)
    if seed is None:
        seed = _default_seed(state, more.get("world_size"))
    client = Client(**{key: more.pop(key) for key in _CLIENT_KEYWORDS if key in more})
    more.setdefault("epochs", None)
    stream = client.calibration(version, batch_size, seed=seed, **more)
    if state is not None:
        stream.load_state_dict(state, allow)
    iterator = _EpochIterator(stream)
    result = data.stream_python_iterable(iterator)
    _iterators[result] = iterator
    return result


def cali_stream_state(stream: Any) -> dict[str, Any]:
    """Return the position and seed of a stream from `get_cali_stream`, to pass as its `state=`."""
    try:
        iterator = _iterators[stream]
    except (KeyError, TypeError):
        raise UsageError(
            "Pass the stream that get_cali_stream returned, not one that was derived from it."
        ) from None
    return iterator.state_dict()


def to_mlx(batch: Mapping[str, Any]) -> Batch:
    """Return a batch with its arrays as `mx.array`s. The batch keeps its `info`, if it has one."""
    core = _require("mlx.core")
    if not isinstance(batch, Mapping):
        raise UsageError(f"to_mlx takes one batch, not {batch!r:.80}. Write: to_mlx(next(stream))")
    arrays = {name: core.array(array) for name, array in batch.items()}
    return batch.holding(arrays) if isinstance(batch, Batch) else Batch(arrays)


class _EpochIterator:
    """Iterates over one epoch at a time. mlx-data calls it to begin one, at first and at each `reset()`."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._last_epoch_read: int | None = None
        self._is_read_ahead = False

    def state_dict(self) -> dict[str, Any]:
        if self._is_read_ahead:
            raise UsageError(
                "mlx-data's prefetch or buffered has read this stream ahead of the training, so a "
                "resume from its state would skip samples. Leave that call out, and loop over the "
                "stream that get_cali_stream returned: it prefetches by itself."
            )
        return self._stream.state_dict()

    def __call__(self) -> Iterator[dict[str, Any]]:
        # An epoch that has not given a batch yet is not skipped: many loops reset before they start.
        if self._last_epoch_read is not None:
            self._stream.skip_to_epoch(self._last_epoch_read + 1)
        self._epoch = self._stream.epoch
        return self

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return self

    # This is no generator, since after an error a generator would end the epoch early and in silence.
    def __next__(self) -> dict[str, Any]:
        # A call with no Python caller comes from a thread that mlx-data started, to read ahead.
        if (frame := inspect.currentframe()) and frame.f_back is None:
            self._is_read_ahead = True
        if self._stream.epoch != self._epoch:
            raise StopIteration
        if (batch := next(self._stream, None)) is None:
            raise StreamExhaustedError(
                "The stream has had all its epochs. Raise epochs, or omit it."
            )
        self._last_epoch_read = self._epoch
        weight = np.array(batch.info.weight, np.float32)
        return {**batch, "is_query": batch["is_query"].view(np.uint8), "weight": weight}


def _default_seed(state: Mapping[str, Any] | None, world_size: Any) -> int:
    """Return the seed to use when none is given: the state's, or else a random one."""
    if state is not None:
        return int(read_state(state).settings.get("seed", 0))
    if world_size not in (None, 1):
        raise UsageError("With several ranks, pass seed=: each would otherwise draw its own.")
    return secrets.randbits(48)


def _require(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as failure:
        raise UsageError(
            f"{module} cannot be imported ({failure}). Install the mlx extra."
        ) from None

"""Which framework asks for a stream's batches. None tells a dataset that it has wrapped it."""

import inspect
import itertools
import re
from collections.abc import Iterator
from types import FrameType

from shardfeed.clients.batch import Batch
from shardfeed.protocol.errors import UsageError

LIGHTNING_READER = "lightning.utilities.combined_loader"
USE_DATA_MODULE = "Use StreamDataModule(train, val), from shardfeed.clients.lightning."
_LIGHTNING_FIT = "lightning.trainer.trainer", "_fit_impl"
_LIGHTNING_PACKAGE = re.compile(
    r"^(lightning\.(pytorch|fabric)|pytorch_lightning|lightning_fabric)\."
)


def callers() -> set[str]:
    """The modules on the call stack, with Lightning's packages under one name."""
    return set(map(_module_of, _frames()))


def is_called_by_fit() -> bool:
    """Whether Lightning's `fit` itself has called the function that asks, with no wrapper between."""
    frames = itertools.islice(_frames(), 2, None)  # past this function, and the one that asks
    caller = next(frames, None)
    if caller is None or _module_of(caller) != LIGHTNING_READER:
        return False
    return any((_module_of(frame), frame.f_code.co_name) == _LIGHTNING_FIT for frame in frames)


def refusal(message: str) -> Iterator[Batch]:
    """Raises at the first batch. Lightning hides an error from `iter` behind one of its own."""
    yield from ()
    raise UsageError(message)


def _frames() -> Iterator[FrameType]:
    """From the function that iterates, outwards."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        yield frame


def _module_of(frame: FrameType) -> str:
    return _LIGHTNING_PACKAGE.sub("lightning.", str(frame.f_globals.get("__name__")))

"""Which framework is asking for a stream's batches, as seen from the call stack.

Some frameworks read ahead or shard a dataset again, which would spoil a resume, so those uses are
refused. No framework tells a dataset that it has wrapped it, so the stack is the only evidence.
"""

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


def calling_modules() -> set[str]:
    """Return the names of the modules on the call stack. Lightning's packages all count as `lightning`."""
    return set(map(_module_of, _frames()))


def is_called_by_fit() -> bool:
    """Return whether our caller was called by Lightning's `fit` directly, with no wrapper between."""
    frames = itertools.islice(_frames(), 2, None)  # skip this function and its caller
    caller = next(frames, None)
    if caller is None or _module_of(caller) != LIGHTNING_READER:
        return False
    return any((_module_of(frame), frame.f_code.co_name) == _LIGHTNING_FIT for frame in frames)


def raise_at_first_batch(message: str) -> Iterator[Batch]:
    """Return an iterator that raises `UsageError` when it is first read.

    Raising from `__iter__` would not do, since Lightning hides such an error behind one of its own.
    """
    yield from ()
    raise UsageError(message)


def _frames() -> Iterator[FrameType]:
    """Yield the stack's frames, from the function that reads this generator outwards."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        yield frame


def _module_of(frame: FrameType) -> str:
    return _LIGHTNING_PACKAGE.sub("lightning.", str(frame.f_globals.get("__name__")))

"""One module for each shard format. Adding a format is adding a module with a `FORMAT`."""

import functools
import importlib
import pkgutil
from pathlib import Path

from shardfeed.daemon.jobs.shards.guesses import other_dtype, wrong_width
from shardfeed.daemon.jobs.shards.layout import Format, ShardFile, ShardLayout, opened
from shardfeed.daemon.jobs.shards.lookalikes import check_integers


@functools.cache
def known_formats() -> list[Format]:
    names = (f"{__name__}.{module.name}" for module in pkgutil.iter_modules(__path__))
    formats: list[Format] = [importlib.import_module(name).FORMAT for name in names]
    return sorted(formats, key=lambda known: known.priority)


def recognise(file: ShardFile) -> ShardLayout:
    """The layout by the first format that claims the file. The headerless one claims any."""
    layout = next(layout for known in known_formats() if (layout := known.recognise(file)))
    if not layout.assumed:
        check_integers(file, layout)
    return layout


def guess_dtype(path: Path, separator: int | None = None) -> str:
    """The value of `shards.dtype` to read this shard with, where none is given."""
    with opened(path, "uint16") as file:
        dtype = other_dtype(file, separator) if recognise(file).assumed else None
        if dtype == "int64":
            raise wrong_width(file, dtype)
    return dtype or "uint16"

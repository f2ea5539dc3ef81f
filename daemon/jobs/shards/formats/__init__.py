"""One module for each shard format. Adding a format is adding a module with a `FORMAT`."""

import functools
import importlib
import pkgutil

from shardfeed.daemon.jobs.shards.layout import Format, ShardFile, ShardLayout


@functools.cache
def known_formats() -> list[Format]:
    names = (f"{__name__}.{module.name}" for module in pkgutil.iter_modules(__path__))
    formats: list[Format] = [importlib.import_module(name).FORMAT for name in names]
    return sorted(formats, key=lambda known: known.priority)


def recognise(file: ShardFile) -> ShardLayout:
    """The layout by the first format that claims the file. The headerless one claims any."""
    return next(layout for known in known_formats() if (layout := known.recognise(file)))

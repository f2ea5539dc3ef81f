"""The formats of shard. Each module here is one format, and is found without being listed anywhere.

To add a format, add a module that defines `FORMAT`. This one reads a magic number, a count, and then
that many uint16 tokens:

    import numpy as np

    from shardfeed.daemon.jobs.shards.contents.layout import Format, ShardFile, ShardLayout

    def _recognise(file: ShardFile) -> ShardLayout | None:
        header = file.read_bytes(0, 16)
        if header[:8] != b"MYTOKENS":
            return None
        tokens = int.from_bytes(header[8:], "little")
        return file.layout_after_header("mine", np.dtype("<u2"), start=16, tokens=tokens)

    FORMAT = Format(priority=20, recognise=_recognise)

`recognise` is given every file that no earlier format has claimed, and has four answers:

    return None            the file is not of this format, so the next format is tried
    return a ShardLayout   the file is a shard, whose tokens are one unbroken array of integers
    raise InputError       the file is of this format but damaged (see `daemon/problems.py`)
    raise NotAShardError   the file is something else, so it is passed over with no error

`priority` orders the formats, lowest first. Use about 10 for a format that is known by an index
beside the file, and 20 for one that is known by a magic number, which tokens could imitate.
`containers` has 30, and `raw`, which claims any file, has 100.

A format with an index also gives `Format.companions` and `ShardLayout.documents`, as `datatrove` does.
The index's name must end in one of the companions' endings in `protocol/streams/tokens/names.py`, or
it is taken for a shard itself. That file also lists the endings, such as `.pt`, that are shards only
if `shards.include` names them.

The survey, the streams, `init` and `inspect` need no change: try `shardfeed inspect FILE`. To test the
format, add a writer to `tests/support/shards.py` and an entry to `FORMS` in
`tests/daemon/test_shard_formats.py`. Add a damaged file to `FAULTS` there, and the format's name to
`test_inspect`. Describe it in `docs/4-reference/shards.md` and in `CHANGELOG.md`.
Whatever the format's own width, ids above 65,535 need `shards.dtype = "uint32"`,
which is the width of val.bin.

A root keeps its earlier verdict on a file until the file changes. So if users may have such files
already, raise `SurveySettings.checks`, the revision of the survey, in `survey_task.py`.
"""

import functools
import importlib
import pkgutil
from pathlib import Path

from shardfeed.daemon.jobs.shards.contents.guesses import other_dtype, wrong_width_error
from shardfeed.daemon.jobs.shards.contents.layout import Format, ShardFile, ShardLayout, open_shard
from shardfeed.daemon.jobs.shards.contents.lookalikes import check_integers


@functools.cache
def known_formats() -> list[Format]:
    names = (f"{__name__}.{module.name}" for module in pkgutil.iter_modules(__path__))
    formats: list[Format] = [importlib.import_module(name).FORMAT for name in names]
    return sorted(formats, key=lambda known: known.priority)


def recognise(file: ShardFile) -> ShardLayout:
    """Return the layout that the first format to claim the file gives it. `raw` claims any file."""
    layout = next(layout for known in known_formats() if (layout := known.recognise(file)))
    if not layout.assumed:
        check_integers(file, layout)
    return layout


def guess_dtype(path: Path, separator: int | None = None) -> str:
    """Return the value of `shards.dtype` to read this shard with, for use where none is given."""
    with open_shard(path, "uint16") as file:
        dtype = other_dtype(file, separator) if recognise(file).assumed else None
        if dtype == "int64":
            raise wrong_width_error(file, dtype)
    return dtype or "uint16"

"""Which samples of a set are in a stream's split. That goes by each one's text alone.

So copies fall on one side, no seed or growth moves a sample across, and a larger share holds a smaller.
"""

import zlib
from collections.abc import Iterator
from itertools import pairwise
from weakref import WeakKeyDictionary

import numpy as np

from shardfeed.protocol.streams.calibration.settings import CalibrationSettings
from shardfeed.protocol.streams.calibration.snapshot import CalibrationFile
from shardfeed.protocol.streams.shuffle import Ints, coin_flips

_ROWS_AT_ONCE = 4096
_KEY = 0x686F6C646F7574
_known: WeakKeyDictionary[CalibrationFile, dict[tuple[float, str], Ints]] = WeakKeyDictionary()


def rows_in_split(file: CalibrationFile, settings: CalibrationSettings) -> Ints:
    """This reads all of the set's tokens, once for as long as its file stays open."""
    known, key = _known.setdefault(file, {}), (settings.holdout, settings.split)
    if key not in known:
        known[key] = np.concatenate(list(_in_split(file, settings)))
    return known[key]


def has_samples(file: CalibrationFile, settings: CalibrationSettings) -> bool:
    return not settings.holdout or any(map(len, _in_split(file, settings)))


def _in_split(file: CalibrationFile, settings: CalibrationSettings) -> Iterator[Ints]:
    tokens = file.tokens.data
    for first in range(0, len(file.kept), _ROWS_AT_ONCE):
        file.require_unchanged()
        rows = file.kept[first : first + _ROWS_AT_ONCE]
        texts = pairwise(file.starts[rows[0] : rows[-1] + 2].tolist())
        sums = np.array([zlib.crc32(tokens[start:stop]) for start, stop in texts], np.int64)
        is_held_out = coin_flips(sums[rows - rows[0]], _KEY, chance=settings.holdout)
        yield rows[is_held_out == settings.is_validation]

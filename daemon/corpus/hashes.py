"""When two documents are equal, and the hashes that tell. There is no I/O here.

Documents are equal if their tokens are, leaving aside the separators at their edges. Ids are hashed as
little-endian uint32, so a copy in another dtype has the same hash.
"""

import numpy as np
import xxhash
from numpy.typing import NDArray

from shardfeed.protocol.streams.shuffle import Ints

FEWEST_TOKENS = 16
"""A shorter document is not looked for in other places, since it may recur by chance."""
IDS = np.dtype("<u4")
DOCUMENT = np.dtype(
    [("start", "<i8"), ("stop", "<i8"), ("hash", "<u8"), ("opening", "u1"), ("closing", "u1")]
)
"""A document's record. `opening` and `closing` count the separators that its bounds include, up to 255.

The hash's lowest bit is set if the document is long enough to be looked for.
"""
Documents = NDArray[np.void]
Hashes = NDArray[np.uint64]
Ids = NDArray[np.uint32]


def describe(ids: Ids, marks: Ints, starts: Ints, stops: Ints) -> Documents:
    """Return the records of the documents with these bounds, less those that hold only separators.

    `marks` has the offset of each separator in `ids`.
    """
    firsts, ends = _without_separators(marks, starts, stops)
    is_kept = firsts < ends
    starts, stops, firsts, ends = (one[is_kept] for one in (starts, stops, firsts, ends))
    data, digest = ids.data, xxhash.xxh3_64_intdigest
    bounds = zip(firsts.tolist(), ends.tolist(), strict=True)
    hashes = np.array([digest(data[first:end]) for first, end in bounds], np.uint64)
    documents = np.empty(len(starts), DOCUMENT)
    documents["start"], documents["stop"] = starts, stops
    documents["hash"] = hashes & ~np.uint64(1) | (ends - firsts >= FEWEST_TOKENS)
    documents["opening"] = np.minimum(firsts - starts, 255)
    documents["closing"] = np.minimum(stops - ends, 255)
    return documents


def looked_for(documents: Documents) -> Hashes:
    """Return the hashes of those documents whose copies are held out."""
    hashes: Hashes = documents["hash"]
    return hashes.compress(hashes & 1)


def are_among(hashes: Hashes, sorted_hashes: Hashes) -> NDArray[np.bool_]:
    if not len(sorted_hashes):
        return np.zeros(len(hashes), bool)
    nearest = sorted_hashes.take(sorted_hashes.searchsorted(hashes), mode="clip")
    return np.asarray(nearest == hashes)


def _without_separators(marks: Ints, starts: Ints, stops: Ints) -> tuple[Ints, Ints]:
    """Return the bounds moved inwards, past the runs of separators that they lie in."""
    if not len(marks):
        return starts, stops
    # Within a run of separators, this number stays the same. So a search finds the run's two ends.
    runs = marks - np.arange(len(marks))
    at = np.minimum(marks.searchsorted(starts), len(marks) - 1)
    past_run = marks[runs.searchsorted(runs[at], side="right") - 1] + 1
    firsts = np.where(marks[at] == starts, past_run, starts)
    at = np.minimum(marks.searchsorted(stops - 1), len(marks) - 1)
    return firsts, np.where(marks[at] == stops - 1, marks[runs.searchsorted(runs[at])], stops)

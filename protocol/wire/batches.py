"""The two messages that carry steps. They are written and read by hand, because that is done so often.

A `batch` is one step, with a frame for each array. A `batches` is several steps, for a client that asks for
compact messages. Their small arrays share one frame, in which ids keep the width that they are stored in.
"""

from collections.abc import Container, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardfeed.protocol.errors import ProtocolError
from shardfeed.protocol.records import count, optional, quickly, read_record, required, texts
from shardfeed.protocol.streams.cursor import NARROW_IDS, Arrays, Step, StepTotals
from shardfeed.protocol.streams.paged_ledger import Page
from shardfeed.protocol.wire.messages import ITEM_BYTES, Header
from shardfeed.protocol.wire.pages import read_cursor, write_cursor

_SHARED = "shared"
_OWN_FRAME_BYTES = 1 << 16
"""An array of this size gets a frame of its own, which a client can hand to the trainer without a copy."""
_TYPES = {name: (np.dtype(name), np.dtype(name)) for name in ITEM_BYTES} | {
    name: (np.dtype(name), np.dtype(np.int32)) for name in NARROW_IDS
}
"""For each type's name, the type on the wire and the one that the trainer gets."""
_NAMES = {on_wire: name for name, (on_wire, _) in _TYPES.items()}


def write_step(step: Step, left_out: Container[str] | None = None) -> Header:
    """Return the fields of a `batch`. The next cursor's ledger lacks the pages that are `left_out`."""
    return {
        "weight": step.weight,
        "block": step.block,
        "offset": step.offset,
        **_rare(step, left_out),
    }


def write_steps(
    steps: Sequence[Step], left_out: Container[str] | None = None
) -> tuple[Header, Arrays]:
    """Return the fields and the frames of a `batches`."""
    written, shared = [], []
    frames: Arrays = {}
    for step in steps:
        described: list[tuple[Any, ...]] = []
        for name, array in step.arrays.items():
            dtype = _NAMES[array.dtype]
            if array.nbytes < _OWN_FRAME_BYTES or dtype in NARROW_IDS:
                described.append((name, dtype, array.shape))
                shared.append(np.ascontiguousarray(array))
            else:
                described.append((name, frame := str(len(frames))))
                frames[frame] = array
        written.append((step.weight, step.block, step.offset, described, _rare(step, left_out)))
    if shared:
        frames[_SHARED] = np.frombuffer(b"".join(shared), np.uint8)  # type: ignore[arg-type]
    return {"steps": written}, frames


def read_steps(header: Header, frames: Arrays, known: Mapping[str, Page]) -> Iterator[Step]:
    """Yield the steps of a `batches`. No array of one shares its memory with any other."""
    shared, at = frames.get(_SHARED, b""), 0
    try:
        for weight, block, offset, described, rare in required(header, "steps", list):
            if not (
                type(weight) is float
                and type(block) is type(offset) is int
                and min(block, offset) >= 0
            ):
                raise ValueError
            arrays: Arrays = {}
            for entry in described:
                if len(entry) == 2:
                    arrays[entry[0]] = frames.pop(entry[1])
                    continue
                name, dtype, shape = entry
                on_wire, wanted = _TYPES[dtype]
                view: NDArray[Any] = np.ndarray(shape, on_wire, shared, at)
                arrays[name], at = view.astype(wanted), at + view.nbytes
            rest = _read_rare(rare, known) if rare else (None, 0, (), None)
            yield quickly(Step, (arrays, weight, block, offset, *rest))
    except (TypeError, ValueError, KeyError):
        raise ProtocolError("The daemon's batches do not match their description.") from None


def _rare(step: Step, left_out: Container[str] | None) -> Header:
    """Return the fields that most steps lack."""
    fields: Header = {}
    if step.skipped:
        fields["skipped"] = step.skipped
    if step.warnings:
        fields["warnings"] = step.warnings
    if step.totals:
        fields["totals"] = step.totals._asdict()
    if step.following:
        fields["next"] = write_cursor(step.following, left_out)
    return fields


def _read_rare(fields: Header, known: Mapping[str, Page]) -> tuple[Any, ...]:
    following = optional(fields, "next", dict)
    return (
        None if following is None else read_cursor(following, known),
        count(fields, "skipped") if "skipped" in fields else 0,
        texts(fields, "warnings") if "warnings" in fields else (),
        read_record(StepTotals, fields["totals"]) if "totals" in fields else None,
    )

"""What a part of an epoch leaves to the next, and the file in the store's cache that holds it.

A part's handover is found by planning its last sort window again, from the handover of the part before. A
feeder does that once for each part, so the hundredth change of settings costs what the first did.
"""

import zlib
from collections import Counter
from typing import Any, NamedTuple

import msgpack
import numpy as np

from shardfeed.protocol.records import pack
from shardfeed.protocol.streams.calibration.ledger import EpochPart
from shardfeed.protocol.streams.calibration.order import EpochOrder, Handover, Queue, Source
from shardfeed.protocol.streams.calibration.plan import EpochPlan
from shardfeed.protocol.streams.calibration.samples import Samples

HANDOVER_FORMAT = 1


class EndedPart(NamedTuple):
    part: EpochPart
    handover: Handover


def order_after(earlier: EndedPart | None, epoch: int, samples: Samples) -> EpochOrder:
    """Return the order of the part that draws on `samples`, and follows `earlier` if there is one."""
    order = EpochOrder(samples.settings, epoch, samples.sizes)
    if earlier:
        order.follow(earlier.part.settings, earlier.handover)
    return order


def end_part(earlier: EndedPart | None, part: EpochPart, samples: Samples) -> EndedPart:
    plan = EpochPlan(part.settings, order_after(earlier, part.epoch, samples), samples.measure)
    return EndedPart(part, plan.order.hand_over(part.block, plan.undealt(part.block, part.offset)))


def dump_handover(handover: Handover) -> bytes:
    sizes, sources, idle, dealt = handover
    plain_sources = [source._replace(queue=_as_plain(source.queue)) for source in sources]
    plain_idle = [(*key, _as_plain(queue)) for key, queue in idle.items()]
    return zlib.compress(pack([sizes, plain_sources, plain_idle, dict(dealt)]), level=1)


def read_handover(path: str) -> Handover | None:
    """Return the handover in this file, or None if that is missing or damaged."""
    try:
        with open(path, "rb") as file:
            data = zlib.decompress(file.read())
    except (FileNotFoundError, zlib.error):
        return None
    sizes, sources, idle, dealt = msgpack.unpackb(data, unicode_errors="surrogateescape")
    return Handover(
        sizes,
        [
            Source(name, first, size, _as_queue(queue), draws)
            for name, first, size, queue, draws in sources
        ],
        {(name, size): _as_queue(queue) for name, size, queue in idle},
        Counter(dealt),
    )


def _as_plain(queue: Queue) -> Any:
    """The draws rise, so their differences compress far better than they do."""
    return np.diff(queue.first, prepend=0).astype("<i8").tobytes(), int(queue.then)


def _as_queue(plain: Any) -> Queue:
    return Queue(np.cumsum(np.frombuffer(plain[0], "<i8")), plain[1])

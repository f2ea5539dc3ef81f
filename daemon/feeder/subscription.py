"""One subscriber's segment. Its turns run in a feeder's threads, so they may block."""

import time
from collections.abc import Iterator

from shardfeed.daemon.feeder.host import DaemonHost
from shardfeed.daemon.feeder.opening import check_pins, start_segment
from shardfeed.daemon.feeder.router import Reply, reply
from shardfeed.protocol.cursor import Step
from shardfeed.protocol.messages import MAX_CREDIT
from shardfeed.protocol.requests import Opened, SubscribeRequest
from shardfeed.protocol.streams.interface import Reader
from shardfeed.protocol.streams.kinds import KINDS

_BYTES_A_TURN = 2 << 20
_QUICK_TURN_SECONDS = 0.02


class Subscription:
    """Its first turn opens the segment, and each later one gives a few batches."""

    def __init__(
        self,
        request_id: int,
        request: SubscribeRequest,
        host: DaemonHost,
        replaces: "Subscription | None",
    ) -> None:
        self.id, self.request, self._host = request_id, request, host
        self.is_quick = False
        """Whether its next turn will take only milliseconds."""
        self._reader: Reader | None = replaces._reader if replaces else None
        """The last one is held until the next is open, so that a snapshot that stays keeps its map."""
        self._steps: Iterator[Step] | None = None
        self._sent = self._credit = 0
        self._finished = False
        self.grant(request.credit)

    @property
    def is_unanswered(self) -> bool:
        return not self._finished and self._steps is None

    @property
    def has_work(self) -> bool:
        return not self._finished and (self._steps is None or self._sent < self._credit)

    def grant(self, upto: int) -> None:
        self._credit = max(self._credit, min(upto, self._sent + MAX_CREDIT))

    def take_turn(self) -> list[Reply]:
        try:
            return [self._open()] if self._steps is None else self._batches(self._steps)
        except BaseException:
            self._finished = True
            raise

    def _open(self) -> Reply:
        request, settings = self.request, self.request.settings
        kind = KINDS[settings.kind]
        segment = start_segment(request, self._host)
        mark, pins_lost = check_pins(request, self._host)
        shortcut, reader = None, None
        if request.has_ended:
            self._finished = True
        elif segment.skip_to:
            self._steps = iter([Step({}, 0.0, 0, segment.cursor.offset, segment.skip_to)])
        elif request.shortcut and kind.has_shortcut and kind.features <= request.features:
            shortcut, self._finished = segment.location, True
        else:
            reader = kind.open_reader(settings, segment.cursor, segment.location)
            self._steps = reader.steps(segment.cursor, request.share)
        self._reader = reader
        opened = Opened(
            segment.cursor,
            list(segment.warnings),
            list(reader.sources) if reader else [],
            shortcut,
            applied=list(settings.to_plain()),
            features=sorted(kind.features),
            mark=mark,
            pins_lost=pins_lost,
            ends_early=segment.skip_to is not None,
        )
        return reply("opened", self.id, opened.to_header())

    def _batches(self, steps: Iterator[Step]) -> list[Reply]:
        replies: list[Reply] = []
        size, started = 0, time.monotonic()
        while self.has_work and size < _BYTES_A_TURN:
            step = next(steps)
            header = {"seq": self._sent, **step.to_header()}
            frames = reply("batch", self.id, header, step.arrays).frames
            replies.append(Reply(frames, step.rows, step.nbytes))
            size += replies[-1].bytes
            self._sent += 1
            self._finished = step.following is not None
        was_quick = time.monotonic() - started < _QUICK_TURN_SECONDS
        self.is_quick = was_quick and self._reader is not None and self._reader.is_quick
        return replies

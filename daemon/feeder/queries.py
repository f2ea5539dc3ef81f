"""Answering a trainer's questions about its stream, in the lane of that kind of stream."""

import time
from functools import partial

from shardfeed.daemon.feeder.host import DaemonHost
from shardfeed.daemon.feeder.resolve import state_of_pins
from shardfeed.daemon.feeder.resumable import HowFar, Work
from shardfeed.daemon.feeder.segments.interface import SnapshotWanted
from shardfeed.daemon.feeder.segments.kinds import segments_of
from shardfeed.daemon.feeder.subscription import open_reader
from shardfeed.protocol.errors import NotReadyError, ProtocolError, VersionMismatchError
from shardfeed.protocol.streams.cursor import Cursor, Step
from shardfeed.protocol.streams.interface import SegmentReader
from shardfeed.protocol.wire.requests import QueryRequest

_FIRST_STEPS, _SKIP_SECONDS = 1024, 0.1


class Query:
    def __init__(self, request: QueryRequest, host: DaemonHost) -> None:
        self.request, self._host = request, host
        self._settings, self._segments = request.settings, segments_of(request.settings, host)

    def answer(self) -> object:
        match self.request.question:
            case "snapshot":
                return self._snapshot()
            case "origins":
                cursor, reader = self._open()
                return reader.origins(cursor, self.request.world)
            case "progress":
                cursor, reader = self._open()
                return reader.progress(cursor)
            case "steps_left":
                return self._steps_left()
            case "pins":
                if not (self.request.run and self.request.receipt):
                    raise ProtocolError("The question 'pins' needs a run and a receipt.")
                return state_of_pins(self.request.cursor, self.request.receipt, self._host)
            case other:
                raise VersionMismatchError(
                    f"This daemon cannot answer {other!r:.60}. Upgrade shardfeed on its host."
                )

    def _steps_left(self) -> int:
        """Count the steps left in this segment, and in the epoch's later ones on the newest data."""
        (cursor, reader), world_size = self._open(), self.request.world.size
        key = "steps left", cursor.segment_key, cursor.block, cursor.offset, world_size
        try:
            end = self._host.resumable(key, partial(_skip_to_end, reader, cursor, world_size))
        except NotReadyError as wait:
            # An epoch may have no end in sight, so the trainer's timeout must run.
            wait.progress = None
            raise
        assert end.following is not None
        if end.following.epoch > cursor.epoch:
            return end.skipped
        later = self._segments.start(
            end.following, self.request.snapshot or self._newest(end.following)
        )
        return end.skipped + self._segments.steps_to_epochs_end(later.cursor, world_size)

    def _open(self) -> tuple[Cursor, SegmentReader]:
        segment = self._segments.start(self.request.cursor, self._snapshot())
        return segment.cursor, open_reader(self._settings, self.request.world, segment, self._host)

    def _snapshot(self) -> str:
        """Return the snapshot that the stream would read next."""
        cursor = self.request.cursor
        if known := cursor.snapshot or self.request.snapshot:
            return known
        host, segment = self._host, (cursor.epoch, cursor.round)
        pin = host.run and host.supervisor.find_pin(host.journal, segment).pin
        return pin.snapshot if pin else self._newest(cursor)

    def _newest(self, cursor: Cursor) -> str:
        if cursor == Cursor():  # the answer must hold for the stream's first batch
            self._host.catch_up()
        wanted = SnapshotWanted(cursor, self.request.world.size)
        return self._segments.choose_snapshot(wanted).snapshot


def _skip_to_end(reader: SegmentReader, cursor: Cursor, world_size: int) -> Work[Step]:
    """Skip the rest of a segment bit by bit, so that the work ends soon after its trainer leaves."""
    skipped, steps = 0, _FIRST_STEPS
    while True:
        began = time.monotonic()
        step = reader.skip(cursor, world_size, steps)
        skipped += step.skipped
        if step.following:
            return step._replace(skipped=skipped)
        cursor = cursor._replace(
            step=cursor.step + step.skipped, block=step.block, offset=step.offset
        )
        steps *= 4 if time.monotonic() - began < _SKIP_SECONDS else 1
        yield HowFar(f"The daemon is counting the epoch's steps, and has passed {skipped:,}.")

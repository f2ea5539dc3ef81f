"""Answering a trainer's questions about its stream. This runs in the threads of its kind."""

from shardfeed.daemon.feeder.host import DaemonHost
from shardfeed.daemon.feeder.opening import open_reader, state_of_pins
from shardfeed.protocol.cursor import Cursor
from shardfeed.protocol.errors import ProtocolError, VersionMismatchError
from shardfeed.protocol.requests import QueryRequest
from shardfeed.protocol.streams.interface import Reader, Segment, SegmentWanted, SnapshotWanted
from shardfeed.protocol.streams.kinds import KINDS

_ALL_STEPS = 1 << 62


class Query:
    def __init__(self, request: QueryRequest, host: DaemonHost) -> None:
        self.request, self._host = request, host
        self._settings, self._kind = request.settings, KINDS[request.settings.kind]

    def answer(self) -> object:
        match self.request.question:
            case "snapshot":
                return self._snapshot()
            case "origins":
                cursor, reader = self._open()
                return reader.origins(cursor, self.request.share)
            case "progress":
                cursor, reader = self._open()
                return reader.progress(cursor)
            case "steps_left":
                return self._steps_left()
            case "pins":
                if not (self.request.run and self.request.mark):
                    raise ProtocolError("The question 'pins' needs a run and a mark.")
                return state_of_pins(self.request.cursor, self.request.mark, self._host)
            case other:
                raise VersionMismatchError(
                    f"This daemon cannot answer {other!r:.60}. Upgrade shardfeed on its host."
                )

    def _steps_left(self) -> int:
        """The segment's own, and then those of the epoch's later segments, on the newest data."""
        (cursor, reader), world_size = self._open(), self.request.share.world_size
        end = reader.skip(cursor, world_size, _ALL_STEPS)
        assert end.following is not None
        if end.following.epoch > cursor.epoch:
            return end.skipped
        later = self._start(end.following, self.request.snapshot or self._newest(end.following))
        return end.skipped + self._kind.steps_in_rounds(self._settings, later.cursor, world_size)

    def _open(self) -> tuple[Cursor, Reader]:
        segment = self._start(self.request.cursor, self._snapshot())
        return segment.cursor, open_reader(self._settings, self.request.share, segment, self._host)

    def _start(self, cursor: Cursor, snapshot: str) -> Segment:
        wanted = SegmentWanted(cursor, snapshot, recover=False)
        return self._kind.start_segment(self._settings, wanted, self._host)

    def _snapshot(self) -> str:
        """The one that the stream would read next."""
        cursor = self.request.cursor
        if known := cursor.snapshot or self.request.snapshot:
            return known
        pin = self._host.run and self._host.find_pin((cursor.epoch, cursor.round), None).pin
        return pin.snapshot if pin else self._newest(cursor)

    def _newest(self, cursor: Cursor) -> str:
        if cursor == Cursor():  # the answer must hold for the stream's first batch
            self._host.catch_up()
        wanted = SnapshotWanted(cursor, self.request.share.world_size)
        return self._kind.choose_snapshot(self._settings, wanted, self._host).snapshot

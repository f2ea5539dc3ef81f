"""The two ways in which a segment's steps reach a trainer: over the socket, or from the files."""

from collections.abc import Iterator

from shardfeed.clients.channel import Channel
from shardfeed.protocol.batches.calibration import CalibrationReader
from shardfeed.protocol.batches.calibration_file import open_calibration_file
from shardfeed.protocol.batches.ledger import Ledger
from shardfeed.protocol.batches.shard import ShardFolder
from shardfeed.protocol.batches.tokens import TokenReader
from shardfeed.protocol.cursor import Cursor, Step
from shardfeed.protocol.errors import ProtocolError
from shardfeed.protocol.messages import Header, count, field, optional
from shardfeed.protocol.settings import CalibrationSettings, Settings, TokenSettings

FIRST_CREDIT = 1
"""More is granted once the size of a batch is known."""
_PREFETCH_BYTES = 32 << 20


def published_steps(channel: Channel, prefetch: int) -> Iterator[Step]:
    """The batches that the daemon publishes. libzmq's own thread receives them ahead of time."""
    taken, granted, largest = 0, FIRST_CREDIT, 1
    while True:
        header, arrays = channel.receive("batch")
        if header.get("seq") != taken:
            raise ProtocolError(f"Batch {header.get('seq')} arrived in the place of batch {taken}.")
        taken += 1
        following = optional(header, "next", dict)
        step = Step(
            arrays,
            field(header, "weight", float),
            count(header, "block"),
            count(header, "offset"),
            None if following is None else Cursor.from_plain(following),
        )
        largest = max(largest, step.nbytes)
        ahead = min(prefetch, max(2, _PREFETCH_BYTES // largest))
        if 4 * (granted - taken) <= 3 * ahead:
            granted = taken + ahead
            channel.tell("credit", {"upto": granted})
        yield step


class Shortcut:
    """Reads the daemon's files in this process, with the code that a feeder would run."""

    def __init__(self) -> None:
        self._folder: ShardFolder | None = None
        self._reader: CalibrationReader | TokenReader | None = None

    def reader(
        self, settings: Settings, cursor: Cursor, offer: Header
    ) -> CalibrationReader | TokenReader:
        """The last reader is let go only now, so that a snapshot that stays keeps its map."""
        if isinstance(settings, CalibrationSettings):
            files = [open_calibration_file(path, tuple(stamp)) for path, stamp in offer["files"]]
            self._reader = CalibrationReader(settings, files)
        else:
            assert isinstance(settings, TokenSettings)
            if self._folder is None or self._folder.path != offer["folder"]:
                self._folder = ShardFolder(offer["folder"])
            ledger = Ledger.from_plain(cursor.ledger or {}, settings.seq_len)
            self._reader = TokenReader(settings, self._folder, ledger)
        return self._reader

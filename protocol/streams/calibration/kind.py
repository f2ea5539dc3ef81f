"""The kind `calibration`, and how a client converts its cursor after a skip or a change of settings."""

from shardfeed.protocol.objects import DamagedObjectError, snapshot_name, versions_in
from shardfeed.protocol.streams.calibration.handover import EndedPart, read_handover
from shardfeed.protocol.streams.calibration.ledger import (
    EpochPart,
    LastEpoch,
    ended_in_epoch,
    ended_parts,
    last_epoch_of,
)
from shardfeed.protocol.streams.calibration.reader import CalibrationReader
from shardfeed.protocol.streams.calibration.settings import CalibrationSettings
from shardfeed.protocol.streams.calibration.stored_set import open_sets
from shardfeed.protocol.streams.cursor import Cursor
from shardfeed.protocol.streams.interface import Cache, Location, Plain, StreamKind
from shardfeed.protocol.streams.paged_ledger import PagedLedger


def open_reader(
    settings: CalibrationSettings, cursor: Cursor, location: Location, cache: Cache
) -> CalibrationReader:
    earlier = None
    if ended := ended_in_epoch(settings, cursor):
        if (handover := read_handover(location["handover"])) is None:
            raise DamagedObjectError  # the feeder makes it again when it is next asked
        earlier = EndedPart(ended[-1], handover)
    return CalibrationReader(settings, open_sets(location["files"]), cache, cursor.epoch, earlier)


def other_snapshots(settings: CalibrationSettings, cursor: Cursor) -> list[str]:
    """Return the ended parts' snapshots, and the last epoch's, which the next epoch may have to keep."""
    last = last_epoch_of(settings, cursor)
    ended = [part.snapshot for part in ended_parts(settings, cursor)]
    return [*ended, last.snapshot] if last else ended


def ledger_after_epoch(settings: CalibrationSettings, cursor: Cursor) -> PagedLedger | None:
    """End the current part. The daemon counts that part's samples when the next epoch starts."""
    if not cursor.ledger:
        return None
    ledger = _with_part_ended(settings, cursor)
    ledger.get("last", {}).pop("goes_on", None)
    return PagedLedger.of(ledger)


def cursor_after_change(
    before: CalibrationSettings, now: CalibrationSettings, cursor: Cursor
) -> Cursor:
    """End the current part. If the sets change, those that stay keep their versions."""
    ledger, snapshot = _with_part_ended(before, cursor), cursor.snapshot
    if before.sets != now.sets and (last := last_epoch_of(before, cursor)):
        versions: dict[str, str] = {}
        for ended in ended_in_epoch(before, cursor):  # a set may come back
            versions.update(zip(ended.settings.sets, versions_in(ended.snapshot), strict=True))
        versions.update(zip(before.sets, versions_in(last.snapshot), strict=True))
        kept = snapshot_name(versions.get(name, "") for name in now.sets)
        shapes = last.shapes and last.shapes[:1] * len(now.sets)
        ledger["last"] = LastEpoch(kept, shapes, last.goes_on or snapshot is not None).to_plain()
        snapshot = None
    paged = PagedLedger.of(ledger) if ledger else None
    return Cursor(cursor.epoch, cursor.round, cursor.step, snapshot, ledger=paged)


def _with_part_ended(settings: CalibrationSettings, cursor: Cursor) -> Plain:
    ledger = dict(cursor.ledger or {})
    if cursor.snapshot and (cursor.block or cursor.offset):
        part = EpochPart(settings, cursor.epoch, cursor.snapshot, cursor.block, cursor.offset)
        ledger["stretches"] = [*ledger.get("stretches", ()), part.to_plain()]
    return ledger


KIND = StreamKind(
    CalibrationSettings,
    "calibration",
    open_reader,
    other_snapshots=other_snapshots,
    ledger_after_epoch=ledger_after_epoch,
    cursor_after_change=cursor_after_change,
)

"""Starting and opening an epoch of a calibration stream.

Its ledger has `last` (see `choosing`), `stretches` (see `stretches`), and `dealt`: how many samples
of each set the earlier epochs dealt.
"""

from contextlib import suppress
from itertools import groupby

from shardfeed.protocol.cursor import Cursor
from shardfeed.protocol.errors import SnapshotGoneError, UsageError
from shardfeed.protocol.objects import snapshot_name, versions_in
from shardfeed.protocol.pages import PagedLedger
from shardfeed.protocol.streams.calibration.choosing import (
    Last,
    choose_snapshot,
    how_to_take,
    shapes_of,
)
from shardfeed.protocol.streams.calibration.files import Located, locate, locate_any, open_files
from shardfeed.protocol.streams.calibration.reader import CalibrationReader
from shardfeed.protocol.streams.calibration.samples import Samples
from shardfeed.protocol.streams.calibration.settings import CalibrationSettings
from shardfeed.protocol.streams.calibration.shapes import as_streamed, differences, shape_of
from shardfeed.protocol.streams.calibration.stretches import (
    Replay,
    Stretch,
    dealt_before,
    stretches_of,
)
from shardfeed.protocol.streams.interface import (
    Host,
    Location,
    Plain,
    Segment,
    SegmentWanted,
    Shared,
    StreamKind,
)


def start_segment(settings: CalibrationSettings, wanted: SegmentWanted, host: Host) -> Segment:
    location: Location = {"files": locate(host, wanted.snapshot)}
    cursor = wanted.cursor._replace(snapshot=wanted.snapshot)
    _require_same_sets(settings, cursor)
    ledger = host.shared(("count", cursor.segment_key), lambda: _counted(settings, cursor, host))
    trailers = (as_streamed(file.trailer, settings) for file in open_files(location["files"]))
    last = Last(wanted.snapshot, list(map(shape_of, trailers)))
    cursor = cursor._replace(ledger=PagedLedger.of({**ledger, "last": last.to_plain()}))
    if ended := _ended_in_epoch(settings, cursor):
        location["ended"] = [locate_any(host, stretch.snapshot) for stretch in ended]
    return Segment(cursor, location)


def open_reader(
    settings: CalibrationSettings, cursor: Cursor, location: Location, shared: Shared
) -> CalibrationReader:
    ended = _with_samples(_ended_in_epoch(settings, cursor), location.get("ended", []))
    return CalibrationReader(settings, open_files(location["files"]), shared, cursor.epoch, ended)


def review(settings: CalibrationSettings, cursor: Cursor, host: Host) -> list[str]:
    if cursor.snapshot is None or (newest := host.newest()) == cursor.snapshot:
        return []
    ours, others = (shapes_of(settings, one, host) for one in (cursor.snapshot, newest))
    if changes := differences(ours, others):
        return [
            f"In the newest sets {changes}. So this stream keeps its snapshot, and takes no new "
            f"data. {how_to_take('EPOCH')}"
        ]
    return []


def needs_its_snapshot(settings: CalibrationSettings, cursor: Cursor) -> bool:
    last = _last_of(settings, cursor)
    return cursor.snapshot is not None or (last is not None and last.goes_on)


def other_snapshots(settings: CalibrationSettings, cursor: Cursor) -> list[str]:
    """Those of the stretches that have ended, and the last epoch's, which the next may have to keep."""
    last = _last_of(settings, cursor)
    ended = [stretch.snapshot for stretch in stretches_of(settings, cursor)]
    return [*ended, last.snapshot] if last else ended


def ledger_after_epoch(settings: CalibrationSettings, cursor: Cursor) -> PagedLedger | None:
    """Only the daemon can count what a stretch has dealt. It does so as the next epoch starts."""
    if not cursor.ledger:
        return None
    ledger = _with_stretch_ended(settings, cursor)
    ledger.get("last", {}).pop("goes_on", None)
    return PagedLedger.of(ledger)


def cursor_after_change(
    before: CalibrationSettings, now: CalibrationSettings, cursor: Cursor
) -> Cursor:
    """Other sets need another snapshot, in which those that stay keep their versions."""
    ledger, snapshot = _with_stretch_ended(before, cursor), cursor.snapshot
    if before.sets != now.sets and (last := _last_of(before, cursor)):
        versions: dict[str, str] = {}
        for ended in _ended_in_epoch(before, cursor):  # a set may come back
            versions.update(zip(ended.settings.sets, versions_in(ended.snapshot), strict=True))
        versions.update(zip(before.sets, versions_in(last.snapshot), strict=True))
        kept = snapshot_name(versions.get(name, "") for name in now.sets)
        shapes = last.shapes and last.shapes[:1] * len(now.sets)
        ledger["last"] = Last(kept, shapes, last.goes_on or snapshot is not None).to_plain()
        snapshot = None
    paged = PagedLedger.of(ledger) if ledger else None
    return Cursor(cursor.epoch, cursor.round, cursor.step, snapshot, ledger=paged)


def _last_of(settings: CalibrationSettings, cursor: Cursor) -> Last | None:
    if cursor.ledger and "last" in cursor.ledger:
        return Last.from_plain(cursor.ledger["last"], len(settings.sets))
    return Last(cursor.snapshot, None) if cursor.snapshot else None


def _require_same_sets(settings: CalibrationSettings, cursor: Cursor) -> None:
    """Only a `snapshot=` can differ."""
    last, snapshot = _last_of(settings, cursor), str(cursor.snapshot)
    if last and last.goes_on and (needed := last.filled_from(snapshot)) != snapshot:
        raise UsageError(
            f"The state's epoch began with other versions of its sets than snapshot= has. Pass "
            f'snapshot="{needed}", or none.'
        )


def _with_stretch_ended(settings: CalibrationSettings, cursor: Cursor) -> Plain:
    ledger = dict(cursor.ledger or {})
    if cursor.snapshot and (cursor.block or cursor.offset):
        stretch = Stretch(settings, cursor.epoch, cursor.snapshot, cursor.block, cursor.offset)
        ledger["stretches"] = [*ledger.get("stretches", ()), stretch.to_plain()]
    return ledger


def _counted(settings: CalibrationSettings, cursor: Cursor, host: Host) -> Plain:
    """The ledger, with the stretches of epochs that were given up turned into counts."""
    for epoch, group in groupby(stretches_of(settings, cursor), lambda stretch: stretch.epoch):
        if epoch >= cursor.epoch:
            break
        assert cursor.ledger is not None
        ledger, stretches = dict(cursor.ledger), list(group)
        del ledger["stretches"][: len(stretches)]
        with suppress(SnapshotGoneError):  # no batch depends on the count
            ended = _with_samples(stretches, [locate_any(host, one.snapshot) for one in stretches])
            dealt = dealt_before(cursor, epoch, ended[0][1]) + Replay(epoch, ended).dealt()
            ledger["dealt"] = dict(sorted(dealt.items()))
        cursor = cursor._replace(ledger=PagedLedger.of(ledger))
    return dict(cursor.ledger or {})


def _ended_in_epoch(settings: CalibrationSettings, cursor: Cursor) -> list[Stretch]:
    return [one for one in stretches_of(settings, cursor) if one.epoch == cursor.epoch]


def _with_samples(
    stretches: list[Stretch], located: list[Located]
) -> list[tuple[Stretch, Samples]]:
    return [
        (stretch, Samples(stretch.settings, open_files(files)))
        for stretch, files in zip(stretches, located, strict=True)
    ]


KIND = StreamKind(
    CalibrationSettings,
    "calibration",
    start_segment,
    open_reader,
    choose_snapshot=choose_snapshot,
    review=review,
    needs_its_snapshot=needs_its_snapshot,
    other_snapshots=other_snapshots,
    ledger_after_epoch=ledger_after_epoch,
    cursor_after_change=cursor_after_change,
)

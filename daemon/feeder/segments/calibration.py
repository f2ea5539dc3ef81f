"""Choosing the snapshot of a calibration epoch, and starting the epoch.

An epoch takes the newest sets only if they have the shapes that the last epoch had, since a model
cannot change its width or its prefixes in mid-run. Otherwise the stream keeps its snapshot, and warns.
"""

from contextlib import suppress
from dataclasses import replace
from itertools import groupby

from shardfeed.daemon.feeder.segments.interface import Segment, Segments, SnapshotWanted
from shardfeed.daemon.store.objects import Store
from shardfeed.daemon.store.pins import Pin
from shardfeed.protocol.errors import (
    NotReadyError,
    RejectedInputError,
    SnapshotGoneError,
    UsageError,
)
from shardfeed.protocol.objects import CACHE_FOLDER, digest_of, versions_in
from shardfeed.protocol.records import pack
from shardfeed.protocol.streams.calibration.handover import (
    HANDOVER_FORMAT,
    EndedPart,
    dump_handover,
    end_part,
    read_handover,
)
from shardfeed.protocol.streams.calibration.layouts import PART_KIND, parts_of
from shardfeed.protocol.streams.calibration.ledger import (
    EpochPart,
    LastEpoch,
    dealt_before,
    ended_in_epoch,
    ended_parts,
    last_epoch_of,
)
from shardfeed.protocol.streams.calibration.order import Handover
from shardfeed.protocol.streams.calibration.samples import Samples, require_samples
from shardfeed.protocol.streams.calibration.settings import CalibrationSettings
from shardfeed.protocol.streams.calibration.shapes import Shape, as_streamed, differences, shape_of
from shardfeed.protocol.streams.calibration.stored_set import Located, open_sets
from shardfeed.protocol.streams.cursor import Cursor
from shardfeed.protocol.streams.interface import Location, Plain
from shardfeed.protocol.streams.paged_ledger import PagedLedger


class CalibrationSegments(Segments[CalibrationSettings]):
    def choose_snapshot(self, wanted: SnapshotWanted) -> Pin:
        chosen = newest = self.host.newest()
        if wanted.is_first and not self.settings.is_validation:
            self._require_every_part()
        last, remedy = self._last_epoch(wanted.cursor), _how_to_take(wanted.cursor.epoch)
        if last and last.snapshot == newest and self.settings.changed_at is None:
            return Pin(newest)
        if last and last.goes_on:
            chosen = last.filled_from(newest)
            try:
                self._locate(chosen)
            except SnapshotGoneError as gone:
                raise SnapshotGoneError(f"{gone} {remedy}") from None
        if not (last and last.shapes):
            self._require_agreement(self._shapes(chosen), newest)
        elif changes := differences(last.shapes, self._shapes(chosen)):
            chosen = last.filled_from(newest)
            try:
                unlike = differences(last.shapes, self._shapes(chosen))
            except SnapshotGoneError:
                raise SnapshotGoneError(
                    f"In the newest sets {changes}, and this stream's own snapshot is gone. Put back "
                    f"the files and settings that it was built from. {remedy}"
                ) from None
            if unlike:
                raise UsageError(
                    f"In a set that this stream is to add, {unlike}. Build it as the others were "
                    f"built. {remedy}"
                )
        require_samples(self.settings, open_sets(self._locate(chosen)))
        return Pin(chosen)

    def start(self, cursor: Cursor, snapshot: str, *, may_end_early: bool = False) -> Segment:
        location: Location = {"files": self._locate(snapshot)}
        opened = cursor._replace(snapshot=snapshot)
        self._require_same_sets(opened, snapshot)
        ledger = self.host.cached(("count", opened.segment_key), lambda: self._counted(opened))
        last = LastEpoch(snapshot, self._shapes_of_files(location["files"]))
        opened = opened._replace(ledger=PagedLedger.of({**ledger, "last": last.to_plain()}))
        if ended := ended_in_epoch(self.settings, opened):
            location["handover"], _ = self._handover(ended)
        return Segment(opened, location)

    def warnings_about_newest_data(self, cursor: Cursor) -> list[str]:
        if cursor.snapshot is None or (newest := self.host.newest()) == cursor.snapshot:
            return []
        if changes := differences(self._shapes(cursor.snapshot), self._shapes(newest)):
            return [
                f"In the newest sets {changes}. So this stream keeps its snapshot, and takes no new "
                f"data. {_how_to_take('EPOCH')}"
            ]
        return []

    def needs_its_snapshot(self, cursor: Cursor) -> bool:
        last = last_epoch_of(self.settings, cursor)
        return cursor.snapshot is not None or (last is not None and last.goes_on)

    def _last_epoch(self, cursor: Cursor) -> LastEpoch | None:
        if last := last_epoch_of(self.settings, cursor):
            return last
        # A state of format 1 does not name the last epoch's snapshot, but the run's pins do.
        pin = self.host.pinned(self.settings.pin_key(), cursor.epoch - 1) if cursor.epoch else None
        try:
            return pin and LastEpoch(pin.snapshot, self._shapes(pin.snapshot))
        except SnapshotGoneError:
            return None

    def _require_every_part(self) -> None:
        """Refuse a new stream while a part of one of its sets stands rejected."""
        refusals: dict[str, str] = self.host.facts()
        for name in filter(refusals.__contains__, self.settings.sets):
            raise RejectedInputError(refusals[name])

    def _require_agreement(self, shapes: list[Shape], newest: str) -> None:
        """Have the trainer wait while the sets differ because a reload rebuilds them one at a time.

        Once all are rebuilt only their widths can differ, and `require_samples` refuses that.
        """
        if all(shape == shapes[0] for shape in shapes):
            return
        self.host.require_up_to_date()
        if self.host.newest() != newest:
            raise NotReadyError("The sets are being rebuilt.")

    def _require_same_sets(self, cursor: Cursor, snapshot: str) -> None:
        """Refuse a `snapshot=` that would change a set's version in mid-epoch."""
        last = last_epoch_of(self.settings, cursor)
        if last and last.goes_on and (needed := last.filled_from(snapshot)) != snapshot:
            raise UsageError(
                f"The state's epoch began with other versions of its sets than snapshot= has. Pass "
                f'snapshot="{needed}", or none.'
            )

    def _counted(self, cursor: Cursor) -> Plain:
        """Return the ledger, with the parts of skipped epochs replaced by counts of their samples."""
        for epoch, group in groupby(ended_parts(self.settings, cursor), lambda part: part.epoch):
            if epoch >= cursor.epoch:
                break
            assert cursor.ledger is not None
            ledger, parts = dict(cursor.ledger), list(group)
            del ledger["stretches"][: len(parts)]
            with suppress(SnapshotGoneError):  # no batch depends on the count
                dealt = dealt_before(cursor, epoch, self._samples_of(parts[0]))
                dealt += self._handover(parts)[1].dealt
                ledger["dealt"] = dict(sorted(dealt.items()))
            cursor = cursor._replace(ledger=PagedLedger.of(ledger))
        return dict(cursor.ledger or {})

    def _shapes(self, snapshot: str) -> list[Shape]:
        return self._shapes_of_files(self._locate(snapshot))

    def _shapes_of_files(self, located: Located) -> list[Shape]:
        return [shape_of(as_streamed(file.trailer, self.settings)) for file in open_sets(located)]

    def _locate(self, snapshot: str, kind: str | None = None) -> Located:
        """Locate a snapshot of the stream's own sets or, given the `kind`, one version of any set."""
        host, located = self.host, []
        for stored in host.locate(snapshot, kind):
            versions = parts_of(f"{host.store_dir}/{stored.key}")
            parts = host.locate_all(versions, PART_KIND) if versions else []
            located.append([(f"{host.store_dir}/{key}", stamp) for key, stamp in (stored, *parts)])
        return located

    def _samples_of(self, part: EpochPart) -> Samples:
        """Locate the part's sets one by one, since it may have had other sets than the stream has."""
        versions = versions_in(part.snapshot)
        located = [files for one in versions for files in self._locate(one, "calibration")]
        return Samples(part.settings, open_sets(located))

    def _handover(self, parts: list[EpochPart]) -> tuple[str, Handover]:
        """Return what one epoch's ended parts leave, after the path of the file that holds it.

        That file is named for the parts. It is made from that of the longest start of them which has one.
        """
        store, keys, name = Store(self.host.state_dir), [], f"handover {HANDOVER_FORMAT}"
        for part in parts:
            name = digest_of(
                pack([name, replace(part.settings, changed_at=None).to_plain(), *part[1:]])
            )
            keys.append(f"{CACHE_FOLDER}/{name}")
        ended, done = None, len(parts)
        while done and ended is None:
            if handover := read_handover(store.path(keys[done - 1])):
                ended = EndedPart(parts[done - 1], handover)
            else:
                done -= 1
        for part in parts[done:]:
            ended = end_part(ended, part, self._samples_of(part))
        assert ended is not None
        if done < len(parts):
            store.write(keys[-1], dump_handover(ended.handover))
        return store.path(keys[-1]), ended.handover


def _how_to_take(epoch: int | str) -> str:
    return (
        "To take the new sets, open the stream under a new run name (or none), and call "
        f"skip_to_epoch({epoch}) in place of loading its state."
    )

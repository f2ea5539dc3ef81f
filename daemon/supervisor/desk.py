"""The supervisor's answers to feeders: which snapshot to read, and where it is."""

import time

from shardfeed.daemon.building.reconciler import Reconciler
from shardfeed.daemon.feeder.control import Locate, LocateOutput
from shardfeed.daemon.problems import Problem
from shardfeed.daemon.store.pins import Pins
from shardfeed.protocol.errors import (
    NotReadyError,
    RejectedInputError,
    ShardfeedError,
    SnapshotGoneError,
    UnknownNameError,
)
from shardfeed.protocol.messages import OUTPUT_NAMES
from shardfeed.protocol.objects import StoredObject, keys_in, version_of
from shardfeed.protocol.requests import ResolveRequest
from shardfeed.protocol.settings import Settings
from shardfeed.protocol.streams.calibration.settings import CalibrationSettings
from shardfeed.protocol.streams.kinds import KINDS
from shardfeed.protocol.streams.tokens.settings import TokenSettings
from shardfeed.protocol.text import listed, printable

_STARTING = "The daemon is still looking at its files."


class Desk:
    def __init__(self, jobs: Reconciler) -> None:
        self._jobs = jobs
        self._inventory = jobs.shop.inventory
        self._pins = Pins(jobs.shop.config.state_dir)

    def resolve(self, question: ResolveRequest) -> str:
        settings, place = question.settings, (question.epoch, question.round)
        if question.run is None:
            return self._newest(settings)
        journal = self._pins.of(question.run, settings.pin_key())
        if (snapshot := journal.get(place)) is None:
            journal.pin(place, snapshot := self._newest(settings))
        return snapshot

    def locate(self, question: Locate) -> list[StoredObject]:
        settings, snapshot = question
        keys = keys_in(snapshot, KINDS[settings.kind].reads)
        single = len(keys) == 1 or isinstance(settings, CalibrationSettings)
        if single and all(key in self._inventory for key in keys):
            self._inventory.touch(keys)
            return [StoredObject(key, self._inventory.entries[key].stamp) for key in keys]
        if isinstance(settings, CalibrationSettings):
            coming = any(map(self._jobs.calibration.is_pending, settings.sets))
            raise self._gone(snapshot, coming or not self._has_looked("calibration"))
        raise self._gone(snapshot, self._is_working("val"))

    def locate_output(self, question: LocateOutput) -> str:
        name, version = question
        if name not in OUTPUT_NAMES:
            raise UnknownNameError(
                f"There is no output {name!r}. The names are {listed(OUTPUT_NAMES)}."
            )
        job = "val" if name.startswith("val") else "bpe"
        key = f"{job}/{version or self._current(job)}"
        if key not in self._inventory:
            raise self._gone(version_of(key), self._is_working(job))
        self._inventory.touch([key])
        return key

    def _newest(self, settings: Settings) -> str:
        if isinstance(settings, CalibrationSettings):
            return "+".join(self._newest_of_sets(settings.sets))
        if not isinstance(settings, TokenSettings):
            return self._current("val")
        # Unlike a stored snapshot, a list of shards from before a restart may be unreadable now.
        if not self._jobs.lanes["val"].caught_up:
            raise NotReadyError(_STARTING)
        if (corpus := self._jobs.shards.corpus.record) is None:
            raise self._nothing_yet("val", "shard that token streams can read")
        return version_of(corpus.key)

    def _newest_of_sets(self, names: tuple[str, ...]) -> list[str]:
        """A set that will never come fails the request at once, even while another is on its way."""
        versions, waiting = [], None
        for name in names:
            try:
                versions.append(self._newest_of_set(name))
            except NotReadyError as error:
                waiting = waiting or error
        if waiting:
            raise waiting
        return versions

    def _newest_of_set(self, name: str) -> str:
        job = self._jobs.calibration
        if (record := job.records.get(name)) and record.compiled:
            return version_of(record.compiled.key)
        if job.listing is None:
            raise NotReadyError(_STARTING)
        if not any(job.on_disk(name)):
            known = f"The sets are {listed(job.names, 30)}" if job.names else "It has no sets"
            raise UnknownNameError(
                f"The daemon has no calibration set {name!r}. {known}. A set NAME is the files "
                f"NAME_tokenize.txt, cal_NAME_q.npz and cal_NAME_d.npz in {job.folder}."
            )
        if refusal := job.refusal(name):
            raise self._rejected(f"The set {name!r} was rejected", refusal)
        awaited = job.waiting_for(name)
        what = f"waits for {listed(awaited)}" if awaited else "is landing or being built"
        raise NotReadyError(f"The set {name!r} {what}.")

    def _current(self, job: str) -> str:
        if job == "val" and not self._jobs.lanes[job].caught_up:
            raise NotReadyError(_STARTING)
        for version in self._jobs.lanes[job].job.versions():
            return version.version
        raise self._nothing_yet(job, "val.bin" if job == "val" else "BPE table")

    def _nothing_yet(self, job: str, what: str) -> ShardfeedError:
        if self._is_working(job):
            return NotReadyError(f"The daemon has no {what} yet, and is reading its inputs.")
        problems = sorted(self._jobs.lanes[job].job.problems())
        if problems and problems[0].level == "error":
            return self._rejected(f"The daemon has no {what}", problems[0])
        why = self._jobs.shortened(problems[0]) if problems else "It is waiting for inputs to land."
        return NotReadyError(f"The daemon has no {what} yet. {why}")

    def _rejected(self, what: str, problem: Problem) -> RejectedInputError:
        return RejectedInputError(f"{what}. {self._jobs.shortened(problem)}")

    def _gone(self, snapshot: str, may_come: bool) -> ShardfeedError:
        lacks = f"The daemon does not hold the snapshot {printable(snapshot[:300])}"
        if may_come or self._is_working("store"):
            return NotReadyError(f"{lacks}, but is still building, and may get it.")
        return SnapshotGoneError(
            f"{lacks}: it is gone, or was never here. An unused one is removed after "
            f"server.retention_days ({self._jobs.shop.config.server.retention_days:g}). Put back the "
            "files that it was built from, or go on from the newest with a new run name and no state."
        )

    def _has_looked(self, job: str) -> bool:
        return self._jobs.lanes[job].job.listing is not None

    def _is_working(self, job: str) -> bool:
        lane = self._jobs.lanes[job]
        settling = lane.job.listing and lane.job.listing.unsettled
        return bool(
            lane.busy
            or not lane.caught_up
            or lane.due <= time.monotonic()
            or settling
            or lane.job.will_retry
        )

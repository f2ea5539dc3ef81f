"""Which snapshot a round reads: a corpus, and the version of val.bin whose documents it holds out.

The corpus is the newest, as `selection` and the run's validation pin adjust it. A corpus that is changed
like this is stored, so that a pin can name it and all ranks read the same.
"""

from functools import partial

from shardfeed.daemon.corpus.objections import objection_to_masks
from shardfeed.daemon.corpus.snapshot import CorpusFacts
from shardfeed.daemon.feeder.resumable import Work
from shardfeed.daemon.feeder.segments.interface import Host, SnapshotWanted
from shardfeed.daemon.feeder.segments.tokens import new_stream, validation_pin
from shardfeed.daemon.feeder.segments.tokens.cutting import no_index_error
from shardfeed.daemon.feeder.segments.tokens.files import FileGrowth, read_corpus
from shardfeed.daemon.feeder.segments.tokens.round_ledger import ledger_for_round
from shardfeed.daemon.feeder.segments.tokens.selection import Selection
from shardfeed.protocol.errors import (
    NotReadyError,
    RejectedInputError,
    ShardChangedError,
    UsageError,
)
from shardfeed.protocol.objects import DamagedObjectError, digest_of, snapshot_name
from shardfeed.protocol.streams.tokens.ledger import Ledger, read_ledger
from shardfeed.protocol.streams.tokens.plan import plan_round
from shardfeed.protocol.streams.tokens.reader import too_few_windows
from shardfeed.protocol.streams.tokens.settings import TokenSettings, shards_read
from shardfeed.protocol.streams.validation.settings import RUNS_PIN_KEY


class SnapshotChooser:
    """Chooses the snapshot for one round that has no pin, from the corpus and the facts as they are now."""

    def __init__(self, settings: TokenSettings, host: Host, wanted: SnapshotWanted) -> None:
        self._settings, self._host, self._wanted = settings, host, wanted
        self._before = read_ledger(settings, wanted.cursor)
        self._facts: CorpusFacts = host.facts()

    def choose(self) -> str:
        # The whole choice is one piece of work, so that what lands meanwhile does not make it start over.
        cursor, world_size, is_first = self._wanted
        return self._host.resumable(
            ("choose", cursor.segment_key, world_size, is_first), self._choose
        )

    def _choose(self) -> Work[str]:
        """The run's validation version is pinned only once a snapshot is known to serve the round.

        If that makes a new pin, the snapshot is chosen again, so that it holds that version out.
        """
        try:
            yield from self._try(snapshot := self._newest_snapshot())
            if validation_pin.pin_newest(self._host, self._facts, is_needed=self._wanted.is_first):
                yield from self._try(snapshot := self._newest_snapshot())
        except ShardChangedError:
            raise NotReadyError("A shard has changed, and the daemon has yet to read it.") from None
        return snapshot

    def _newest_snapshot(self) -> str:
        """Return the newest data as this stream must read it."""
        settings, host, (cursor, _, is_first) = self._settings, self._host, self._wanted
        if (version := host.newest()) != self._facts.corpus:
            self._facts = host.facts()
            version = self._facts.corpus or version
        facts, newest = self._facts, read_corpus(host, version)
        if settings.pack and not newest.is_indexed:
            raise no_index_error()
        if is_first:
            new_stream.check_newest(settings, host, newest.shards, facts)
        growth = FileGrowth(settings, host)
        shards = Selection(settings, facts, cursor, self._before).of(newest.shards, growth)
        pin = host.pinned(RUNS_PIN_KEY)
        if pin and (shards != newest.shards or digest_of(pin.attachment) != version):
            shards = validation_pin.holding_out(pin, shards, growth, host)
            if is_first:
                new_stream.require_most_to_train_on(settings, shards, newest.shards, facts)
        if shards != newest.shards:
            version = host.store(newest._replace(shards=shards).dump())
        if not newest.is_indexed:
            return version
        held_out = validation_pin.version_to_hold_out(pin, cursor, self._before, facts, host)
        return snapshot_name(filter(None, [version, held_out]))

    def _try(self, snapshot: str) -> Work[None]:
        """Raise if the snapshot cannot serve the round."""
        settings, host, (cursor, world_size, _) = self._settings, self._host, self._wanted
        try:
            ledger, _ = yield from ledger_for_round(settings, cursor, self._before, snapshot, host)
            if cursor.step == 0:
                key = "first step", cursor.segment_key, snapshot, world_size
                host.cached(key, partial(self._require_a_step, ledger))
            elif not (
                settings.mix or any(map(settings.has_rows, read_corpus(host, snapshot).shards))
            ):
                # To take this corpus would end the epoch, and hold every shard out of the stream for good.
                raise NotReadyError(
                    "The newest corpus leaves nothing to train on, so the stream does not take it. If "
                    "[shards] or [val] was just changed, put it back, and the stream goes on."
                )
        except (UsageError, NotReadyError) as failure:
            raise self._explained(failure) from None

    def _explained(self, failure: Exception) -> Exception:
        """Return a better error for a snapshot that lacks something, if the facts say why it does."""
        settings, facts = self._settings, self._facts
        if facts.indexing:
            return facts.indexing
        if isinstance(failure, DamagedObjectError) or not facts.masked:
            return failure
        newest = shards_read(settings, read_corpus(self._host, facts.corpus).shards)
        if (objection := objection_to_masks(settings, newest, facts)) is None:
            return failure
        return RejectedInputError(
            f"The stream has too little left to read, since {objection.cause}. {objection.remedy}."
        )

    def _require_a_step(self, ledger: Ledger) -> None:
        settings, (cursor, world_size, _) = self._settings, self._wanted
        plan = plan_round(settings, cursor.epoch, cursor.round, ledger)
        stride = settings.batch_size * world_size
        if plan.has_slots(1 if settings.fills_last_step else stride) or plan.epoch_may_be_short:
            return
        newest = set(read_corpus(self._host, self._facts.corpus).shards)
        has_own_holdouts = not newest.issuperset(ledger.shards)
        raise too_few_windows(
            settings, plan.slots_to_epochs_end(), stride, may_be_pinned=has_own_holdouts
        )

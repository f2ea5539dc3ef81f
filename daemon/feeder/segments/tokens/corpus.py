"""Which corpus a round reads, and whether a new stream may begin.

A round reads the newest corpus, with two changes. It holds out the run's pinned version of val.bin.
It also leaves out each shard that has landed since the stream began, and that would have refused a
new stream. A corpus that is changed like this is stored as a snapshot of its own, so that a pin can
name it and all ranks read the same.
"""

from collections.abc import Sequence
from contextlib import suppress
from itertools import compress

from shardfeed.daemon.corpus import holdouts
from shardfeed.daemon.corpus.objections import (
    if_mostly_held_out,
    names_by_position,
    objection_to_names,
    objections_to_stream,
    reserved_among,
)
from shardfeed.daemon.corpus.snapshot import CorpusFacts, pack_corpus, unpack_corpus
from shardfeed.daemon.feeder.segments.interface import Host, SnapshotWanted
from shardfeed.daemon.feeder.segments.tokens.files import FileGrowth, read_corpus
from shardfeed.daemon.feeder.segments.tokens.join import ledger_for_round
from shardfeed.daemon.feeder.segments.validation import newest_version
from shardfeed.daemon.store.pins import Pin
from shardfeed.protocol.errors import (
    NotReadyError,
    RejectedInputError,
    ShardChangedError,
    SnapshotGoneError,
)
from shardfeed.protocol.objects import digest_of, read_object
from shardfeed.protocol.streams.cursor import Cursor
from shardfeed.protocol.streams.tokens.ledger import Ledger, read_ledger
from shardfeed.protocol.streams.tokens.plan import plan_round
from shardfeed.protocol.streams.tokens.reader import too_few_windows
from shardfeed.protocol.streams.tokens.settings import (
    TokenSettings,
    names_read,
    shards_read,
    sources_of,
)
from shardfeed.protocol.streams.tokens.shard import Shard
from shardfeed.protocol.streams.validation.format import Manifest, Source
from shardfeed.protocol.streams.validation.settings import RUNS_PIN_KEY
from shardfeed.protocol.text import listed


class CorpusChooser:
    """Chooses the snapshot for one round, from the corpus and the facts as they are now."""

    def __init__(self, settings: TokenSettings, host: Host) -> None:
        self._settings, self._host = settings, host
        self._facts: CorpusFacts = host.facts()

    def choose(self, wanted: SnapshotWanted) -> str:
        """Return the snapshot for a round that has no pin.

        The run's validation version is pinned only once a corpus is known to serve the round. If that
        makes a new pin, the corpus is chosen again, so that it holds that version out.
        """
        try:
            snapshot = self._serving_corpus(wanted)
            if self._pin_validation(is_needed=wanted.is_first):
                snapshot = self._serving_corpus(wanted)
        except ShardChangedError:
            raise NotReadyError("A shard has changed, and the daemon has yet to read it.") from None
        return snapshot

    def check_first(self, snapshot: str, *, is_pinned: bool) -> None:
        """Refuse a new stream if its pins, or its own snapshot, have a shard that is reserved today.

        For a pinned snapshot, the rank that made the pin has already raised any other objection. A
        snapshot that the user chose is also checked for shards that are named like validation data.
        """
        settings, host, facts = self._settings, self._host, self._facts
        if facts.named_as_validation and not is_pinned:
            read = shards_read(settings, read_corpus(host, snapshot))
            if objection := objection_to_names(read, facts):
                raise RejectedInputError(objection.refusal)
        if facts.reserved:
            pinned = host.pinned_snapshots() if is_pinned else []
            for one in dict.fromkeys([snapshot, *pinned]):
                self._refuse_reserved_shards(one)
        self._pin_validation(is_needed=True)

    def _refuse_reserved_shards(self, snapshot: str) -> None:
        with suppress(SnapshotGoneError):  # no round can read a snapshot that is gone
            corpus = read_corpus(self._host, snapshot)
            if reserved := reserved_among(self._settings, corpus, self._facts):
                raise RejectedInputError(
                    f"This stream would train on {listed(reserved)}, which val.reserved now keeps "
                    f"from training, because its run's pins or its snapshot= name the earlier "
                    f"snapshot {snapshot}. Give it a new run name, and no snapshot=."
                )

    def _pin_validation(self, *, is_needed: bool) -> bool:
        """Pin the run's validation version if it has none, and return whether that made a pin.

        If there is no version to pin yet, a stream that is under way tries again at its next round.
        """
        host = self._host
        try:
            return self._facts.has_validation and host.pin_for_run(
                RUNS_PIN_KEY, lambda: newest_version(host)
            )
        except (NotReadyError, RejectedInputError):
            if is_needed:
                raise
            return False

    def _serving_corpus(self, wanted: SnapshotWanted) -> str:
        """Return the newest corpus as this stream must read it. Raise if it cannot serve the round."""
        settings, host, cursor = self._settings, self._host, wanted.cursor
        snapshot = host.newest()
        newest = shards = read_corpus(host, snapshot)
        if wanted.is_first:
            host.require_up_to_date()
            objections = objections_to_stream(settings, newest, self._facts)
            if refusals := [objection.refusal for objection in objections]:
                raise RejectedInputError(" ".join(refusals))
            self._await_sources(newest)

        before = read_ledger(settings, cursor)
        left_out = self._named_as_validation(cursor, before, newest)
        if left_out := left_out | self._with_other_position(before, newest):
            shards = tuple(shard for shard in newest if shard.name not in left_out)
        validation = host.pinned(RUNS_PIN_KEY)
        if validation and digest_of(validation.attachment) != snapshot:
            shards = self._holding_out(validation, shards)
            if wanted.is_first:
                self._require_most_to_train_on(shards, newest)
        if shards != newest:
            snapshot = host.store(pack_corpus(shards))

        ledger, _ = ledger_for_round(settings, cursor, before, snapshot, host)
        if cursor.step == 0:
            host.cached(
                ("first step", cursor.segment_key, snapshot, wanted.world_size),
                lambda: self._require_a_step(wanted, ledger, newest),
            )
        elif not (settings.mix or any(shard.windows(settings.seq_len) for shard in shards)):
            # To take this corpus would end the epoch, and hold every shard out of the stream for good.
            raise NotReadyError(
                "The newest corpus leaves nothing to train on, so the stream does not take it. If "
                "[shards] or [val] was just changed, put it back, and the stream goes on."
            )
        return snapshot

    def _holding_out(self, validation: Pin, shards: Sequence[Shard]) -> tuple[Shard, ...]:
        """Return the shards with hold-outs that cover the pinned version of val.bin."""
        if validation.attachment:
            pinned = unpack_corpus(validation.attachment)
        else:
            pinned = holdouts.taken_by_version(_val_sources_of(validation, self._host), shards)
        growth = FileGrowth(self._settings, self._host)
        return tuple(holdouts.with_holdouts_of(pinned, shards, growth))

    def _named_as_validation(
        self, cursor: Cursor, before: Ledger, corpus: Sequence[Shard]
    ) -> set[str]:
        """Return the shards to leave out because they are named like validation data.

        A shard that the epoch has begun stays until the epoch's end. A source that has never had
        other shards keeps its own, since their names cannot mean what they seem to.
        """
        settings = self._settings
        if not (named := names_read(settings, self._facts.named_as_validation)):
            return set()
        if cursor.round:
            named -= set(compress(before.table.names, before.live))
        usable = tuple([shard.name for shard in corpus if shard.windows(settings.seq_len)])
        sources = (
            sources_of(usable, settings.sources).tolist() if settings.mix else [0] * len(usable)
        )
        source_of = dict(zip(usable, sources, strict=True))
        have_others = {source for name, source in source_of.items() if name not in named}
        known = {shard.name for shard in (*before.shards, *before.earlier)}
        return {name for name in named if name not in known or source_of.get(name) in have_others}

    def _with_other_position(self, before: Ledger, corpus: Sequence[Shard]) -> set[str]:
        """Return the new shards that have their separators at the other end of their documents.

        In those, a stream with `documents` would put each document's start one token off.
        """
        if not (before.separator and self._facts.other_position):
            return set()
        by_position = names_by_position(shards_read(self._settings, corpus), self._facts)
        others = by_position[not before.separator.is_before] if all(by_position) else set()
        return others - {shard.name for shard in (*before.shards, *before.earlier)}

    def _await_sources(self, corpus: Sequence[Shard]) -> None:
        """Have the trainer ask again while a source's first shard is still being written."""
        settings = self._settings
        if not (settings.mix and self._facts.landing):
            return
        names, landing = tuple([shard.name for shard in corpus]), tuple(sorted(self._facts.landing))
        present = set(sources_of(names, settings.sources).tolist())
        weights = settings.mix[0].weights
        awaited = {settings.sources.index(key) for key, weight in weights if weight} - present
        sources = sources_of(landing, settings.sources).tolist()
        for name, source in zip(landing, sources, strict=True):
            if source in awaited:
                raise NotReadyError(
                    f"The source {settings.sources[source]!r} of mix has no shard yet, and {name} is "
                    "still being written."
                )

    def _require_a_step(
        self, wanted: SnapshotWanted, ledger: Ledger, newest: Sequence[Shard]
    ) -> None:
        settings = self._settings
        plan = plan_round(settings, wanted.cursor.epoch, wanted.cursor.round, ledger)
        stride = settings.batch_size * wanted.world_size
        if not (plan.has_slots(stride) or plan.epoch_may_be_short):
            has_own_holdouts = ledger.shards != newest
            raise too_few_windows(
                settings, plan.slots_to_epochs_end(), stride, may_be_pinned=has_own_holdouts
            )

    def _require_most_to_train_on(self, shards: Sequence[Shard], newest: Sequence[Shard]) -> None:
        """Refuse a run whose pinned validation version holds out most of the tokens.

        A run keeps its version, so lowering `[val]` after the run has validated frees nothing.
        """
        losers = if_mostly_held_out(shards_read(self._settings, shards), self._facts)
        if losers and not if_mostly_held_out(shards_read(self._settings, newest), self._facts):
            raise RejectedInputError(
                "This run has pinned an earlier validation version, which holds out more than half of "
                f"the tokens, most of all in {listed(losers)}. Give it a new run name."
            )


def unchecked_validation(shards: Sequence[Shard], host: Host) -> list[str]:
    """Warn if the run's validation pin has format 1, and some of its shards cannot be found by name."""
    validation = host.pinned(RUNS_PIN_KEY)
    if validation is None or validation.attachment:
        return []
    sources = {source.name for source in _val_sources_of(validation, host)}
    unknown = sorted(sources - {shard.name for shard in shards})
    if not unknown or validation.snapshot == host.newest("val"):
        return []
    return [
        f"An older daemon pinned this run's validation version, and kept no record of the shards "
        f"behind {listed(unknown)}. If [val] has been lowered or narrowed since, this stream trains on "
        "that version's tokens: put [val] back, and use a new run name."
    ]


def _val_sources_of(validation: Pin, host: Host) -> Sequence[Source]:
    try:
        (stored,) = host.locate(validation.snapshot, "val")
    except SnapshotGoneError:
        return ()  # nobody can validate on it any more
    return Manifest.parse(read_object(host.store_dir, stored.key)).sources

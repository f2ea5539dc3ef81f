"""Which corpus a round reads, and whether a new stream may begin.

A round reads the newest corpus, with two changes. It holds out the run's validation version, and it
leaves out each shard that has landed since the stream began and that would have refused it.
"""

from collections.abc import Sequence
from contextlib import suppress

from shardfeed.protocol.errors import (
    NotReadyError,
    RejectedInputError,
    ShardChangedError,
    SnapshotGoneError,
)
from shardfeed.protocol.objects import digest_of, read_object
from shardfeed.protocol.streams.interface import Host, Pin, SnapshotWanted
from shardfeed.protocol.streams.tokens.beginning import joined_ledger
from shardfeed.protocol.streams.tokens.corpus import pack_corpus, read_corpus, unpack_corpus
from shardfeed.protocol.streams.tokens.facts import CorpusFacts
from shardfeed.protocol.streams.tokens.growth import FileGrowth
from shardfeed.protocol.streams.tokens.identity import with_holdouts_of
from shardfeed.protocol.streams.tokens.ledger import Ledger
from shardfeed.protocol.streams.tokens.mix import sources_of
from shardfeed.protocol.streams.tokens.mixture_plan import plan_round
from shardfeed.protocol.streams.tokens.objections import (
    if_mostly_held_out,
    names_by_position,
    names_read,
    objection_to_names,
    objections_to_stream,
    reserved_among,
    shards_read,
)
from shardfeed.protocol.streams.tokens.reader import too_few_windows
from shardfeed.protocol.streams.tokens.settings import TokenSettings
from shardfeed.protocol.streams.tokens.shard import Shard
from shardfeed.protocol.streams.validation.manifest import Manifest, Source
from shardfeed.protocol.streams.validation.pin import newest_version
from shardfeed.protocol.streams.validation.settings import RUNS_PIN_KEY
from shardfeed.protocol.text import listed


def choose_snapshot(settings: TokenSettings, wanted: SnapshotWanted, host: Host) -> Pin:
    """The run's validation version is pinned only once a corpus can serve the round."""
    facts: CorpusFacts = host.facts()
    try:
        snapshot = _serving_corpus(settings, wanted, facts, host)
        if _pin_validation(facts, host, is_needed=wanted.is_first):
            snapshot = _serving_corpus(settings, wanted, facts, host)
    except ShardChangedError:
        raise NotReadyError("A shard has changed, and the daemon has yet to read it.") from None
    return Pin(snapshot)


def check_start(settings: TokenSettings, snapshot: str, is_pinned: bool, host: Host) -> None:
    """Refuse a new stream if its pins, or its own snapshot, have a shard that is reserved today.

    Other objections were for the rank that made the pin to raise. Nobody has yet raised them for a
    snapshot that the user gives, and the one to a shard's name holds for any snapshot.
    """
    host.follow_config()
    facts: CorpusFacts = host.facts()
    if facts.named_as_validation and not is_pinned:
        read = shards_read(settings, read_corpus(host, snapshot))
        if objection := objection_to_names(read, facts):
            raise RejectedInputError(objection.refusal)
    pinned = host.pinned_snapshots() if facts.reserved and is_pinned else []
    for one in dict.fromkeys([snapshot, *pinned]) if facts.reserved else ():
        with suppress(SnapshotGoneError):  # no round can read it
            if reserved := reserved_among(settings, read_corpus(host, one), facts):
                raise RejectedInputError(
                    f"This stream would train on {listed(reserved)}, which val.reserved now keeps "
                    f"from training, because its run's pins or its snapshot= name the earlier "
                    f"snapshot {one}. Give it a new run name, and no snapshot=."
                )
    _pin_validation(facts, host, is_needed=True)


def _pin_validation(facts: CorpusFacts, host: Host, *, is_needed: bool) -> bool:
    """Whether that made a pin. A stream that is under way tries again at its next round."""
    try:
        return facts.has_validation and host.pin_for_run(RUNS_PIN_KEY, lambda: newest_version(host))
    except (NotReadyError, RejectedInputError):
        if is_needed:
            raise
        return False


def _serving_corpus(
    settings: TokenSettings, wanted: SnapshotWanted, facts: CorpusFacts, host: Host
) -> str:
    snapshot = host.newest()
    newest = shards = read_corpus(host, snapshot)
    if wanted.is_first:
        host.require_up_to_date()
        if refusals := [one.refusal for one in objections_to_stream(settings, newest, facts)]:
            raise RejectedInputError(" ".join(refusals))
        _await_sources(settings, newest, facts)
    before = Ledger.read(wanted.cursor.ledger, settings.seq_len)
    left_out = _named_as_validation(settings, wanted, before, newest, facts)
    if left_out := left_out | _with_other_position(settings, before, newest, facts):
        shards = tuple(shard for shard in newest if shard.name not in left_out)
    validation = host.pinned(RUNS_PIN_KEY)
    if validation and digest_of(validation.attachment) != snapshot:
        held_out = _held_out_by(validation, shards, host)
        shards = tuple(with_holdouts_of(held_out, shards, FileGrowth(settings, host)))
        if wanted.is_first:
            _require_most_to_train_on(settings, shards, newest, facts)
    if shards != newest:
        snapshot = host.store(pack_corpus(shards))
    ledger, _ = joined_ledger(settings, wanted.cursor, before, snapshot, host)
    if wanted.cursor.step == 0:
        host.shared(
            ("first step", wanted.cursor.segment_key, snapshot, wanted.world_size),
            lambda: _require_a_step(settings, wanted, ledger, newest),
        )
    elif not (settings.mix or any(shard.windows(settings.seq_len) for shard in shards)):
        # To take it would end the epoch, and hold every shard out of this stream for good.
        raise NotReadyError(
            "The newest corpus leaves nothing to train on, so the stream does not take it. If "
            "[shards] or [val] was just changed, put it back, and the stream goes on."
        )
    return snapshot


def _require_a_step(
    settings: TokenSettings, wanted: SnapshotWanted, ledger: Ledger, newest: Sequence[Shard]
) -> None:
    plan = plan_round(settings, wanted.cursor.epoch, wanted.cursor.round, ledger)
    stride = settings.batch_size * wanted.world_size
    if not (plan.has_slots(stride) or plan.epoch_may_be_short):
        has_own_holdouts = ledger.shards != newest
        raise too_few_windows(
            settings, plan.slots_to_epochs_end(), stride, may_be_pinned=has_own_holdouts
        )


def _require_most_to_train_on(
    settings: TokenSettings, shards: Sequence[Shard], newest: Sequence[Shard], facts: CorpusFacts
) -> None:
    """A run that has validated keeps that version, so lowering `[val]` afterwards frees nothing."""
    losers = if_mostly_held_out(shards_read(settings, shards), facts)
    if losers and not if_mostly_held_out(shards_read(settings, newest), facts):
        raise RejectedInputError(
            "This run has pinned an earlier validation version, which holds out more than half of "
            f"the tokens, most of all in {listed(losers)}. Give it a new run name."
        )


def _await_sources(settings: TokenSettings, corpus: Sequence[Shard], facts: CorpusFacts) -> None:
    """A source whose first shard is still being written is late, and not misspelt."""
    if not (settings.mix and facts.landing):
        return
    names, landing = tuple([shard.name for shard in corpus]), tuple(sorted(facts.landing))
    present = set(sources_of(names, settings.sources).tolist())
    weighted = {settings.sources.index(key) for key, weight in settings.mix[0].weights if weight}
    for name, source in zip(landing, sources_of(landing, settings.sources).tolist(), strict=True):
        if source in weighted - present:
            raise NotReadyError(
                f"The source {settings.sources[source]!r} of mix has no shard yet, and {name} is "
                "still being written."
            )


def _named_as_validation(
    settings: TokenSettings,
    wanted: SnapshotWanted,
    before: Ledger,
    corpus: Sequence[Shard],
    facts: CorpusFacts,
) -> set[str]:
    """The shards to leave out for their names. One that the epoch has begun stays until its end."""
    if not (named := names_read(settings, facts.named_as_validation)):
        return set()
    if wanted.cursor.round:
        named -= {
            shard.name for shard, live in zip(before.shards, before.live, strict=True) if live
        }
    # A source that has never had anything else keeps them: such names cannot mean what they seem to.
    usable = tuple([shard.name for shard in corpus if shard.windows(settings.seq_len)])
    sources = sources_of(usable, settings.sources).tolist() if settings.mix else [0] * len(usable)
    source_of = dict(zip(usable, sources, strict=True))
    have_others = {source for name, source in source_of.items() if name not in named}
    known = {shard.name for shard in (*before.shards, *before.earlier)}
    return {name for name in named if name not in known or source_of.get(name) in have_others}


def _with_other_position(
    settings: TokenSettings, before: Ledger, corpus: Sequence[Shard], facts: CorpusFacts
) -> set[str]:
    """The new shards in which a stream with `documents` would put each document's start one off."""
    if not (before.separator and facts.other_position):
        return set()
    by_position = names_by_position(shards_read(settings, corpus), facts)
    others = by_position[not before.separator.is_before] if all(by_position) else set()
    return others - {shard.name for shard in (*before.shards, *before.earlier)}


def _held_out_by(validation: Pin, newest: Sequence[Shard], host: Host) -> Sequence[Shard]:
    """The shards that a pinned version of val.bin was cut from, with their hold-outs."""
    if validation.attachment:
        return unpack_corpus(validation.attachment)
    # A pin of format 1 has no corpus attached, so the version's own sources are all there is to go by.
    by_name = {source.name: source for source in _sources_of(validation, host)}
    held_out = []
    for shard in newest:
        if source := by_name.get(shard.name):
            length = source.end - source.start
            # A shard with an index may lack the separators that val.bin has, one a document.
            if shard.held_out < length - source.documents:
                held_out.append(shard._replace(held_out=min(length, shard.tokens)))
    return held_out


def unchecked_validation(shards: Sequence[Shard], host: Host) -> list[str]:
    """A warning, if the run's validation pin has format 1, and its shards cannot be told."""
    validation = host.pinned(RUNS_PIN_KEY)
    if validation is None or validation.attachment:
        return []
    sources = {source.name for source in _sources_of(validation, host)}
    unknown = sorted(sources - {shard.name for shard in shards})
    if not unknown or validation.snapshot == host.newest("val"):
        return []
    return [
        f"An older daemon pinned this run's validation version, and kept no record of the shards "
        f"behind {listed(unknown)}. If [val] has been lowered or narrowed since, this stream trains on "
        "that version's tokens: put [val] back, and use a new run name."
    ]


def _sources_of(validation: Pin, host: Host) -> Sequence[Source]:
    try:
        (stored,) = host.locate(validation.snapshot, "val")
    except SnapshotGoneError:
        return ()  # nobody can validate on it any more
    return Manifest.parse(read_object(host.store_dir, stored.key)).sources

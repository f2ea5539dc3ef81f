"""Whether a new token stream may begin. Each function raises if it may not, or not yet."""

from collections.abc import Sequence
from contextlib import suppress

from shardfeed.daemon.corpus.objections import (
    if_mostly_held_out,
    objection_to_masks,
    objection_to_names,
    objections_to_stream,
    reserved_among,
)
from shardfeed.daemon.corpus.snapshot import CorpusFacts
from shardfeed.daemon.feeder.segments.interface import Host
from shardfeed.daemon.feeder.segments.tokens import validation_pin
from shardfeed.daemon.feeder.segments.tokens.files import read_corpus
from shardfeed.protocol.errors import NotReadyError, RejectedInputError, SnapshotGoneError
from shardfeed.protocol.streams.tokens.settings import (
    TokenSettings,
    names_read,
    shards_read,
    sources_of,
)
from shardfeed.protocol.streams.tokens.shard import Shard
from shardfeed.protocol.text import listed


def check_newest(
    settings: TokenSettings, host: Host, corpus: Sequence[Shard], facts: CorpusFacts
) -> None:
    """Check the newest corpus, for a stream whose first round is about to be chosen."""
    host.require_up_to_date()
    if refusals := [one.refusal for one in objections_to_stream(settings, corpus, facts)]:
        raise RejectedInputError(" ".join(refusals))
    if unfinished := names_read(settings, facts.landing_masks):
        raise NotReadyError(
            f"The loss mask of {listed(sorted(unfinished))} is still being written."
        )
    if settings.mix and facts.landing:
        _await_sources(settings, corpus, facts)


def check_given_snapshot(
    settings: TokenSettings, host: Host, snapshot: str, *, is_pinned: bool
) -> None:
    """Check a snapshot that the run has pinned or the user has chosen, and pin the validation version.

    Neither may have a shard that is reserved today. For a pinned snapshot, the rank that made the pin has
    already raised any other objection. One that the user chose is also checked for masks, and for names
    that suggest validation.
    """
    facts: CorpusFacts = host.facts()
    if not is_pinned and (facts.named_as_validation or facts.masked):
        read = shards_read(settings, read_corpus(host, snapshot).shards)
        if objection := objection_to_names(read, facts) or objection_to_masks(
            settings, read, facts
        ):
            raise RejectedInputError(objection.refusal)
    # A snapshot that is gone is reported as its round starts, with the remedy.
    with suppress(SnapshotGoneError):
        if facts.coming:
            _await_edits(shards_read(settings, read_corpus(host, snapshot).shards), facts)
    if facts.reserved:
        for one in dict.fromkeys([snapshot, *(host.pinned_snapshots() if is_pinned else [])]):
            with suppress(SnapshotGoneError):
                _refuse_reserved(
                    reserved_among(settings, read_corpus(host, one).shards, facts), one
                )
    with suppress(SnapshotGoneError):
        if is_pinned or not validation_pin.pin_version_of(snapshot, host):
            validation_pin.pin_newest(host, facts, is_needed=True)


def require_most_to_train_on(
    settings: TokenSettings, shards: Sequence[Shard], newest: Sequence[Shard], facts: CorpusFacts
) -> None:
    """Refuse a run whose pinned validation version holds out most of the tokens.

    A run keeps its version, so lowering `[val]` after the run has validated frees nothing.
    """
    losers = if_mostly_held_out(shards_read(settings, shards), facts)
    if losers and not if_mostly_held_out(shards_read(settings, newest), facts):
        raise RejectedInputError(
            "This run has pinned an earlier validation version, which holds out more than half of "
            f"the tokens, most of all in {listed(losers)}. Give it a new run name."
        )


def _refuse_reserved(reserved: Sequence[str], snapshot: str) -> None:
    if reserved:
        raise RejectedInputError(
            f"This stream would train on {listed(reserved)}, which val.reserved now keeps from training, "
            f"because its run's pins or its snapshot= name the earlier snapshot {snapshot}. Give it a new "
            "run name, and no snapshot=."
        )


def _await_edits(shards: Sequence[Shard], facts: CorpusFacts) -> None:
    """Wait while one of the shards may have been edited, which only its new index can tell."""
    awaited = {(shard.name, shard.content) for shard in shards if shard.name in facts.coming}
    if facts.indexing and any((one.name, one.content) in awaited for one in facts.unindexed):
        raise facts.indexing


def _await_sources(settings: TokenSettings, corpus: Sequence[Shard], facts: CorpusFacts) -> None:
    """Wait while a source's first shard is still being written."""
    assert settings.mix is not None
    names, landing = tuple([shard.name for shard in corpus]), tuple(sorted(facts.landing))
    present = set(sources_of(names, settings.sources).tolist())
    weighted = (key for key, weight in settings.mix[0].weights if weight)
    awaited = set(map(settings.sources.index, weighted)) - present
    for name, source in zip(landing, sources_of(landing, settings.sources).tolist(), strict=True):
        if source in awaited:
            raise NotReadyError(
                f"The source {settings.sources[source]!r} of mix has no shard yet, and {name} is "
                "still being written."
            )

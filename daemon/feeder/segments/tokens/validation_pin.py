"""A run's version of val.bin, as its token streams pin it and hold it out."""

from collections.abc import Sequence
from contextlib import suppress

from shardfeed.daemon.corpus import holdouts
from shardfeed.daemon.corpus.identity import Growth
from shardfeed.daemon.corpus.snapshot import Corpus, CorpusFacts
from shardfeed.daemon.feeder.segments.interface import Host
from shardfeed.daemon.feeder.segments.tokens.files import read_corpus, validation_in
from shardfeed.daemon.feeder.segments.validation import newest_version
from shardfeed.daemon.store.pins import Pin
from shardfeed.protocol.errors import NotReadyError, RejectedInputError, SnapshotGoneError
from shardfeed.protocol.objects import read_object, versions_in
from shardfeed.protocol.streams.cursor import Cursor
from shardfeed.protocol.streams.tokens.ledger import Ledger
from shardfeed.protocol.streams.tokens.shard import Shard
from shardfeed.protocol.streams.validation.format import Manifest, Source
from shardfeed.protocol.streams.validation.settings import RUNS_PIN_KEY
from shardfeed.protocol.text import listed


def pin_newest(host: Host, facts: CorpusFacts, *, is_needed: bool) -> bool:
    """Pin the newest version if the run has none, and return whether that made a pin.

    If there is no version to pin yet, a stream that is under way tries again at its next round.
    """
    try:
        return facts.has_validation and host.pin_for_run(RUNS_PIN_KEY, lambda: newest_version(host))
    except (NotReadyError, RejectedInputError):
        if is_needed:
            raise
        return False


def pin_version_of(snapshot: str, host: Host) -> bool:
    """Pin the version that a snapshot holds out if the run has none. Return whether it holds one out."""
    if version := validation_in(host, snapshot):
        host.pin_for_run(RUNS_PIN_KEY, lambda: Pin(version, read_corpus(host, snapshot).dump()))
    return bool(version)


def version_to_hold_out(
    pin: Pin | None, cursor: Cursor, before: Ledger, facts: CorpusFacts, host: Host
) -> str:
    """Return the run's version, or else the one that was the newest as the epoch began."""
    kept = pin.snapshot if pin else before.by_content.validation if cursor.round else ""
    with suppress(SnapshotGoneError):  # nobody can validate on it any more
        if kept and host.locate(kept, "val"):
            return kept
    return facts.validation


def holding_out(pin: Pin, shards: Sequence[Shard], growth: Growth, host: Host) -> tuple[Shard, ...]:
    """Return the shards with hold-outs that cover what the pinned version took from their heads."""
    if pin.attachment:
        pinned = Corpus.parse(pin.attachment).shards
    else:
        pinned = holdouts.taken_by_version(_sources_of(pin, host), shards)
    return tuple(holdouts.with_holdouts_of(pinned, shards, growth))


def validation_warnings(cursor: Cursor, shards: Sequence[Shard], host: Host) -> list[str]:
    """Warn if the round may not hold out the run's validation version.

    That is so if the user chose a snapshot with another version. It is also so if the run's pin has
    format 1, and some of its shards cannot be found by name.
    """
    if (pin := host.pinned(RUNS_PIN_KEY)) is None:
        return []
    for version in versions_in(cursor.snapshot or "")[1:]:
        if version != pin.snapshot and _sources_of(pin, host):
            return [
                f"This stream's snapshot holds out version {version} of val.bin, and its run validates on "
                f"{pin.snapshot}. Pass version={version!r} to client.validation."
            ]
    if pin.attachment:
        return []
    sources = {source.name for source in _sources_of(pin, host)}
    unknown = sorted(sources - {shard.name for shard in shards})
    if not unknown or pin.snapshot == host.newest("val"):
        return []
    return [
        f"An older daemon pinned this run's validation version, and kept no record of the shards "
        f"behind {listed(unknown)}. If [val] has been lowered or narrowed since, this stream trains on "
        "that version's tokens: put [val] back, and use a new run name."
    ]


def _sources_of(pin: Pin, host: Host) -> Sequence[Source]:
    try:
        (stored,) = host.locate(pin.snapshot, "val")
    except SnapshotGoneError:
        return ()
    return Manifest.parse(read_object(host.store_dir, stored.key)).sources

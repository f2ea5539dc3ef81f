"""Which corpus a round reads: the newest, holding out the run's validation version as well."""

from collections.abc import Sequence
from dataclasses import replace

from shardfeed.protocol.errors import NotReadyError, SnapshotGoneError
from shardfeed.protocol.messages import count, field
from shardfeed.protocol.objects import read_object
from shardfeed.protocol.streams.interface import Host, Pin, SnapshotWanted
from shardfeed.protocol.streams.tokens.corpus import pack_corpus, read_corpus, unpack_corpus
from shardfeed.protocol.streams.tokens.identity import with_holdouts_of
from shardfeed.protocol.streams.tokens.ledger import Ledger
from shardfeed.protocol.streams.tokens.mixture import Mixture, as_mixture, new_record
from shardfeed.protocol.streams.tokens.reader import too_few_windows
from shardfeed.protocol.streams.tokens.selection import NO_STAGE, rows_to_end
from shardfeed.protocol.streams.tokens.settings import TokenSettings
from shardfeed.protocol.streams.tokens.shard import Shard, folder_at
from shardfeed.protocol.streams.tokens.sources import require_sources
from shardfeed.protocol.streams.validation.manifest import Manifest, Source
from shardfeed.protocol.streams.validation.settings import RUNS_PIN_KEY
from shardfeed.protocol.text import listed


def choose_snapshot(settings: TokenSettings, wanted: SnapshotWanted, host: Host) -> Pin:
    snapshot = host.newest()
    newest = shards = read_corpus(host, snapshot)
    if validation := host.pinned(RUNS_PIN_KEY):
        held_out = _held_out_by(validation, newest, host)
        shards = tuple(with_holdouts_of(held_out, newest, folder_at(host.shards_dir).has_grown))
    if settings.mix:
        _require_mixture(settings, wanted, shards)
    elif wanted.round == 0:
        windows = sum([shard.windows(settings.seq_len) for shard in shards])
        if windows < (stride := settings.batch_size * wanted.world_size):
            raise too_few_windows(settings, windows, stride, may_be_pinned=shards != newest)
    elif not any(shard.windows(settings.seq_len) for shard in shards):
        # To take it would end the epoch, and hold every shard out of this stream for good.
        raise NotReadyError(
            "The newest corpus leaves nothing to train on, so the stream does not take it. If "
            "[shards] or [val] was just changed, put it back, and the stream goes on."
        )
    return Pin(snapshot if shards == newest else host.store(pack_corpus(shards)))


def _require_mixture(
    settings: TokenSettings, wanted: SnapshotWanted, shards: Sequence[Shard]
) -> None:
    last = wanted.last or {"rows": 0, "stage": NO_STAGE}
    record = replace(new_record(len(settings.sources)), stage=field(last, "stage", int))
    unread = Ledger(
        shards, [0] * len(shards), [True] * len(shards), rows=count(last, "rows"), mixture=record
    )
    mixture = Mixture(settings, as_mixture(settings, wanted.epoch, unread))
    require_sources(settings, mixture)
    if wanted.last is None:
        stride, rows = settings.batch_size * wanted.world_size, 0
        for more in rows_to_end(settings, mixture.standing):
            if (rows := rows + more) >= stride:
                return
        raise too_few_windows(settings, rows, stride, may_be_pinned=False)


def _held_out_by(validation: Pin, newest: Sequence[Shard], host: Host) -> Sequence[Shard]:
    """The shards that a pinned version of val.bin was cut from, with their hold-outs."""
    if validation.attachment:
        return unpack_corpus(validation.attachment)
    # The first release attached no corpus. The version's own sources are then all there is to go by.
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
    """A warning, if the first release pinned the run's validation and its shards cannot be told."""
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

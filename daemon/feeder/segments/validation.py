"""Starting a validation stream, whose one segment is the whole of one version of val.bin."""

from shardfeed.daemon.corpus.snapshot import Corpus, CorpusFacts
from shardfeed.daemon.feeder.segments.interface import Host, Segment, Segments, SnapshotWanted
from shardfeed.daemon.store.pins import Pin
from shardfeed.protocol.errors import NotReadyError, RejectedInputError
from shardfeed.protocol.objects import read_object
from shardfeed.protocol.streams.cursor import Cursor
from shardfeed.protocol.streams.validation.settings import ValidationSettings


class ValidationSegments(Segments[ValidationSettings]):
    def choose_snapshot(self, wanted: SnapshotWanted) -> Pin:
        return newest_version(self.host)

    def start(self, cursor: Cursor, snapshot: str, *, may_end_early: bool = False) -> Segment:
        (stored,) = self.host.locate(snapshot)
        location = {"store": self.host.store_dir, "manifest": stored.key}
        return Segment(cursor._replace(snapshot=snapshot), location)


def newest_version(host: Host) -> Pin:
    """Return a pin of the newest version of val.bin, with the corpus that holds it out attached.

    A run's first validation stream or first token round makes this pin. The attached corpus lets the
    run's token streams keep holding that version out, whatever `[val]` becomes.
    """
    corpus, version = _newest_corpus(host), host.newest("val")
    facts: CorpusFacts = host.facts("corpus")
    if corpus is None:
        return Pin(version)
    if (corpus, version) != (facts.corpus, facts.validation):
        raise NotReadyError("The shards are changing.")
    (stored,) = host.locate(corpus, "corpus")
    attachment = read_object(host.store_dir, stored.key)
    if facts.unindexed:  # val.bin does not wait for the index, so it may have documents of these
        published = Corpus.parse(attachment)
        shards = {shard.name: shard for shard in (*published.shards, *facts.unindexed)}
        attachment = published._replace(shards=list(shards.values())).dump()
    return Pin(version, attachment)


def _newest_corpus(host: Host) -> str | None:
    try:
        return host.newest("corpus")
    except (NotReadyError, RejectedInputError):
        return None

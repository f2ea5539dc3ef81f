"""The pin of a run's validation version. Its first validation pass or token round makes it."""

from shardfeed.protocol.errors import NotReadyError, RejectedInputError
from shardfeed.protocol.objects import read_object
from shardfeed.protocol.streams.interface import Host, Pin


def newest_version(host: Host) -> Pin:
    """The newest version of val.bin, with the corpus that holds it out attached.

    That corpus lets the run's token streams hold the version out too, whatever `[val]` becomes.
    """
    corpus, version = _newest_corpus(host), host.newest("val")
    if corpus != _newest_corpus(host):
        raise NotReadyError("The shards are changing.")
    if corpus is None:
        return Pin(version)
    (stored,) = host.locate(corpus, "corpus")
    return Pin(version, read_object(host.store_dir, stored.key))


def _newest_corpus(host: Host) -> str | None:
    try:
        return host.newest("corpus")
    except (NotReadyError, RejectedInputError):
        return None

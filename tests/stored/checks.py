"""Comparing what today's daemon gives with what a release recorded."""

from concurrent.futures import ThreadPoolExecutor
from itertools import cycle, groupby

from shardfeed import Client
from shardfeed.daemon.corpus.snapshot import Corpus
from shardfeed.protocol.objects import digest_of
from tests.stored.results import in_service, open_stream, outputs
from tests.support.batches import digests


def assert_as_recorded(daemon, expected, streams=None):
    """Check the versions, the outputs, and the batches of these streams, which by default are all."""
    assert_same_versions(daemon, expected)
    # The first release wrote no encoder file, so there may be more outputs than it had.
    assert expected["outputs"].items() <= outputs(daemon.root).items()
    assert not list(daemon.root.path.glob("*.bak"))
    assert_same_batches(daemon.root, streams or expected["streams"], expected["batches"])


def assert_same_versions(daemon, expected):
    current = in_service(daemon)
    current["corpus"][0] = _name_in_format_1(daemon.root, current["corpus"][0])
    assert current == expected["in_service"]


def assert_same_batches(root, streams, recorded):
    """Read each stream once, by turns through the shortcut and over the socket.

    A run's state was recorded for four ranks, so each such state is read in both ways. Those ranks read
    at the same time, as a job's do, which lets the daemon open each segment once for several of them.
    """
    shortcuts = dict(zip(streams, cycle([True, False])))

    def check(name):
        with Client(root, timeout=60, shortcut=shortcuts[name]) as client:
            _check_stream(root, client, name, streams[name], recorded[name])

    with ThreadPoolExecutor(4) as pool:
        for _, ranks in groupby(streams, lambda name: name.partition(", rank ")[0]):
            list(pool.map(check, ranks))


def _name_in_format_1(root, snapshot):
    """The recorded releases named a token snapshot by its shards alone, without their indexes."""
    for stored in root.path.glob(f"*/store/corpus/{str(snapshot).partition('+')[0]}"):
        return digest_of(Corpus(Corpus.parse(stored.read_bytes()).shards).dump())
    return snapshot


def _check_stream(root, client, name, stream, recorded):
    read = list(open_stream(client, **stream))
    names = {one: _name_in_format_1(root, one) for one in {batch.info.snapshot for batch in read}}
    for batch in read:
        batch.info = batch.info._replace(snapshot=names[batch.info.snapshot])
    if stream.get("exhausted") != "stop":
        assert digests(read) == recorded, name
        return
    # Under "stop", 4330472 began each later epoch with windows that it had already served. So such a
    # stream is held only to the rest of the epoch in which it was saved.
    rest = digests(batch for batch in read if batch.info.epoch == read[0].info.epoch)
    assert rest == recorded[: len(rest)], name
    assert [read[0].info.epoch, read[-1].info.epoch] == [0, 1], name

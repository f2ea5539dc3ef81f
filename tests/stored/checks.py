"""Comparing what today's daemon gives with what a release recorded."""

from shardfeed import Client
from tests.stored.results import batches, in_service, open_stream, outputs
from tests.support.batches import digests


def assert_as_recorded(daemon, expected, streams=None):
    """Check the versions, the outputs, and the batches of these streams, which by default are all.

    Each stream is read once. Half of them take the shortcut, and the others use the socket. A run's
    state was recorded for four ranks, so every such state is read in both ways.
    """
    assert in_service(daemon) == expected["in_service"]
    # The first release wrote no encoder file, so there may be more outputs than it had.
    assert expected["outputs"].items() <= outputs(daemon.root).items()
    assert not list(daemon.root.path.glob("*.bak"))
    streams = list((streams or expected["streams"]).items())
    for shortcut, half in ((True, streams[::2]), (False, streams[1::2])):
        with Client(daemon.root, shortcut=shortcut) as client:
            for name, stream in half:
                _assert_same_batches(client, name, stream, expected["batches"][name])


def _assert_same_batches(client, name, stream, recorded):
    if stream.get("exhausted") != "stop":
        assert batches(client, {name: stream}) == {name: recorded}
        return
    # Under "stop", 4330472 began each later epoch with windows that it had already served. So such a
    # stream is held only to the rest of the epoch in which it was saved.
    read = list(open_stream(client, **stream))
    rest = digests(batch for batch in read if batch.info.epoch == read[0].info.epoch)
    assert rest == recorded[: len(rest)], name
    assert [read[0].info.epoch, read[-1].info.epoch] == [0, 1], name

"""A reload that comes while val.bin is being built."""

import os
import signal
from contextlib import suppress

import pytest

from shardfeed import RejectedInputError
from tests.support.batches import digests
from tests.support.daemon import until

pytestmark = pytest.mark.slow


def test_a_wrong_folder_leaves_the_corpus_in_service(root, serve):
    root.numbered_shard("a.bin", 0, 900)
    daemon = serve(root.configure(shards={"dtype": "uint32"}, val={"docs_per_source": 2}))
    stream = daemon.client.tokens(10, 1, refresh_windows=8)
    next(stream)
    state, expected = stream.state_dict(), digests(stream)
    (builder,) = daemon.workers("builder")
    os.kill(builder, signal.SIGSTOP)
    try:
        root.configure(val={"format": "llmc"})
        daemon.reload()
        until(lambda: daemon.status()["jobs"]["val"]["state"] == "building")
        root.configure(shards={"dir": "typo"})
        daemon.reload()
    finally:
        with suppress(ProcessLookupError):  # the second reload ends a builder whose work is stale
            os.kill(builder, signal.SIGCONT)
    daemon.settle()
    stream.load_state_dict(state)
    assert digests(stream) == expected
    with pytest.raises(RejectedInputError, match=r"No new token stream.*shards\.dir"):
        next(daemon.client.tokens(10, 1))
    assert "shards.dir" in daemon.problems()

"""What a job read can be read again, and what it will read again is kept."""

from itertools import islice

import pytest

from shardfeed import StateError
from tests.support.batches import digests, indices
from tests.support.daemon import until

pytestmark = pytest.mark.slow


def test_a_replay_gives_the_jobs_batches_or_is_refused(root, serve):
    root.configure(shards={"dtype": "uint32"}, val={"docs_per_source": 2})
    root.numbered_shard("a.bin", 0, 900)
    client = serve(root).client
    unheld = client.tokens(10, 1, refresh_windows=5)
    held = client.tokens(10, 1, refresh_windows=5, snapshot=next(unheld).info.snapshot)
    validation = client.validation(10, 1, version=root.manifest["version"])
    states = [stream.state_dict() for stream in (held, validation, unheld)]
    expected = [digests(islice(stream, 20)) for stream in (held, validation, unheld)]
    assert digests(islice(client.replay(states[2]), 20)) == expected[2]
    unheld.skip(4)
    between_rounds = unheld.state_dict()
    root.numbered_shard("b.bin", 1, 900)
    next(client.tokens(10, 1))  # the daemon has b.bin by then
    assert [digests(islice(client.replay(state), 20)) for state in states[:2]] == expected[:2]
    replay = client.replay(states[2])
    assert digests(islice(replay, 4)) == expected[2][:4]
    for stream in (replay, client.replay(between_rounds)):
        with pytest.raises(StateError, match="no run and no snapshot="):
            next(stream)


def test_an_open_stream_keeps_a_dropped_set_and_its_later_pins(root, serve):
    root.configure(server={"retention_days": 0})
    for seed, name in enumerate(["kept", "dropped", "pinned", "unused"]):
        root.calibration(name, seed=seed)
    daemon = serve(root)
    client = daemon.client

    def replace_set(name, seed):
        root.calibration(name, seed=seed)
        next(client.calibration(name))

    with client.calibration({"kept": 1, "dropped": 1}, 500) as both:
        seen, state = [next(both)], both.state_dict()
    changed = client.calibration({"kept": 1}, 500)
    changed.load_state_dict(state, allow=["mix"])
    seen.append(next(changed))

    gone_back = client.calibration("pinned", 500, epochs=2, run="job")
    next(gone_back)
    checkpoint = gone_back.state_dict()
    replace_set("pinned", 7)
    expected = digests(gone_back)
    gone_back.load_state_dict(checkpoint)
    again = [next(gone_back)]

    unused = daemon.snapshot("unused")
    for seed, name in enumerate(["pinned", "dropped", "unused"], 10):
        replace_set(name, seed)
    until(lambda: unused not in {path.name for path in root.stored("calibration")})
    changed.close()
    assert [index for index in indices([*seen, *changed]) if index < 200] == list(range(200))
    assert digests([*again, *gone_back]) == expected

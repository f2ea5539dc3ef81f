"""`spread=True`: ranks read from different replicas, and get the batches that one daemon gives."""

import shutil
from itertools import islice

import pytest

from shardfeed import Client, StateError
from tests.support.batches import digests
from tests.support.daemon import until
from tests.support.replicas import replica_of

pytestmark = pytest.mark.slow

KINDS = {
    "calibration": lambda client, **more: client.calibration("v6", 300, epochs=2, **more),
    "tokens": lambda client, **more: client.tokens(8, 2, refresh_windows=50, **more),
    "validation": lambda client, **more: client.validation(8, 2, **more),
}


def stocked(root):
    root.configure(shards={"dtype": "uint32"}, val={"docs_per_source": 4})
    root.calibration()
    for number in range(2):
        root.numbered_shard(f"{number}.bin", number, 1800)
    return root


@pytest.fixture
def hosts(shared, serve, run):
    """The first endpoint, and a replica that is new and so has served nothing."""
    stocked(shared.root)
    return shared.serve(), replica_of(shared.root, serve, f"replica-{run}")


def second_rank(daemons, run, kind="tokens", spread=True):
    client = Client([daemon.endpoint for daemon in daemons], spread=spread)
    return KINDS[kind](client, rank=1, world_size=2, run=run, prefetch=2)


def served(daemon):
    return daemon.status()["served"]["samples"]


def rows(batches):
    return sum(len(next(iter(batch.values()))) for batch in batches)


def test_the_second_rank_reads_from_the_second_replica_and_pins_at_the_first(root, tcp, serve, run):
    first, replica = hosts = serve(stocked(root)), replica_of(root, serve)
    first.endpoint = tcp
    spread = [list(second_rank(hosts, run, kind)) for kind in KINDS]
    until(lambda: served(replica) == sum(map(rows, spread)))
    assert served(first) == 0
    assert not replica.root.pin_files()
    plain = [digests(second_rank(hosts, run, kind, spread=False)) for kind in KINDS]
    assert list(map(digests, spread)) == plain
    until(lambda: served(first) == served(replica))


def test_a_rank_whose_replica_dies_moves_to_another_with_one_warning(hosts, run, caplog):
    expected, stream = digests(second_rank(hosts[:1], run)), second_rank(hosts, run)
    start = digests(islice(stream, 3))
    hosts[1].kill()
    assert start + digests(stream) == expected
    assert [hosts[1].endpoint in record.message for record in caplog.records] == [True]


def test_a_replica_that_lags_is_left_out_until_it_has_the_pinned_data(hosts, run):
    first, replica = hosts
    first.root.numbered_shard("2.bin", 2, 1800)
    until(lambda: first.corpus()["shards"] == 3)
    stream = second_rank(hosts, run)
    start = digests(islice(stream, 3))
    replica.root.numbered_shard("2.bin", 2, 1800)
    until(lambda: replica.corpus()["shards"] == 3)
    assert start + digests(stream) == digests(second_rank(hosts[:1], run))
    until(lambda: served(replica))


def test_a_state_from_another_run_is_judged_by_the_first_and_read_from_the_replica(hosts, run):
    before = second_rank(hosts[:1], run)
    next(before)
    resumed = second_rank(hosts, f"{run}-another")
    resumed.load_state_dict(before.state_dict())
    assert digests(islice(resumed, 3)) == digests(islice(before, 3))
    until(lambda: served(hosts[1]) >= 3 * 2)


def test_a_resumed_rank_notices_lost_pins_before_it_reads_under_new_ones(hosts, run):
    before, resumed = second_rank(hosts[:1], run), second_rank(hosts, run)
    next(before)
    resumed.load_state_dict(before.state_dict())
    next(resumed)
    until(lambda: served(hosts[1]))
    hosts[0].stop()
    shutil.rmtree(hosts[0].root / ".shardfeed/pins")
    hosts[0].start()
    with pytest.raises(StateError, match="lost the pins"):
        list(resumed)
    assert resumed.state_dict()["cursor"]["round"] == 1

"""Old and new clients, with old and new daemons, get the same batches and snapshot names."""

import pytest

from tests.compatibility.roots import STREAMS, outputs
from tests.compatibility.running import (
    answer,
    batches,
    launched,
    remainders,
    resumptions,
    train,
)

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def released(sides, daemons):
    return train(sides["old"], daemons["old"].root, STREAMS, shortcut=False)


def test_the_streams_cross_rounds_and_epochs(released):
    cursors = {name: [one["cursor"] for one in read["states"]] for name, read in released.items()}
    tokens = {(cursor["epoch"], cursor["round"]) for cursor in cursors["tokens, rank 0"]}
    assert tokens >= {(0, 0), (0, 1), (0, 2), (1, 0), (1, 1), (2, 0)}
    assert {cursor["epoch"] for cursor in cursors["calibration, rank 0"]} == {0, 1, 2}
    assert all(max(cursor["step"] for cursor in own) >= 2 for own in cursors.values())


def test_the_same_files_give_the_same_outputs(daemons):
    assert outputs(daemons["new"].root) == outputs(daemons["old"].root)


@pytest.mark.parametrize("shortcut", [True, False], ids=["shortcut", "socket"])
@pytest.mark.parametrize("daemon", ["old", "new"], ids="{} daemon".format)
@pytest.mark.parametrize("client", ["old", "new"], ids="{} client".format)
def test_every_pairing_gives_the_same_batches(sides, daemons, released, client, daemon, shortcut):
    request = {"target": daemons[daemon].root, "streams": STREAMS, "shortcut": shortcut}
    with launched(sides[client], "trainer", **request, pause=True) as trainer:
        assert answer(trainer) == "paused"
        print(file=trainer.stdin, flush=True)
        read = answer(trainer)
    assert batches(read) == batches(released)
    took_shortcut = {name for name, stream in read.items() if stream["shortcut"]}
    if not shortcut:
        assert not took_shortcut
    elif client == daemon:  # between releases, either side may prefer the socket
        assert took_shortcut >= {name for name in STREAMS if not name.startswith("validation")}


@pytest.mark.parametrize("shortcut", [True, False], ids=["shortcut", "socket"])
def test_a_new_client_resumes_old_states_with_an_old_daemon(sides, daemons, released, shortcut):
    streams = resumptions(STREAMS, released)
    read = train(sides["new"], daemons["old"].root, streams, shortcut=shortcut)
    assert batches(read) == remainders(STREAMS, released)

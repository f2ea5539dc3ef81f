"""What mixtures and the like do with the first release's daemon and states."""

from itertools import islice

import pytest

from shardfeed import Client, VersionMismatchError
from tests.compatibility.running import train
from tests.support.batches import digests

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("tokens", {"seq_len": 16, "mix": {"*": 1}}),
        ("tokens", {"seq_len": 16, "documents": True}),
        ("validation", {"documents": True}),
        ("calibration", {"sets": {"v6": 1}}),
        ("calibration", {"sets": "v6", "holdout": 0.5}),
    ],
)
def test_the_released_daemon_serves_no_new_setting(daemons, kind, options):
    with pytest.raises(VersionMismatchError, match="lacks the setting"):
        next(getattr(Client(daemons["old"].root), kind)(**options))


def test_the_released_daemon_skips_by_sending_batches_and_answers_no_question(daemons):
    read, skipped = (
        Client(daemons["old"].root).tokens(16, 1, refresh_windows=5, epochs=2) for _ in range(2)
    )
    skipped.skip(7)
    assert digests(skipped) == digests(islice(read, 7, None))
    with pytest.raises(VersionMismatchError, match="too old to tell a stream's progress"):
        skipped.progress()


@pytest.mark.parametrize(
    ("before", "changes", "unit"),
    [
        ({"kind": "tokens", "seq_len": 16, "batch_size": 3}, {"mix": {"*": 1}}, "tokens"),
        (
            {"kind": "calibration", "sets": "v6", "batch_tokens": 300},
            {"sets": {"v6": 1}},
            "samples",
        ),
    ],
)
def test_a_released_state_takes_a_mix(sides, daemons, before, changes, unit):
    state = train(sides["old"], daemons["old"].root, {"one": before})["one"]["states"][2]
    client, arguments = Client(daemons["new"].root), dict(before)
    open_stream = getattr(client, arguments.pop("kind"))
    plain, mixed = open_stream(**arguments), open_stream(**arguments | changes)
    plain.load_state_dict(state)
    mixed.load_state_dict(state, allow=["mix"])
    assert [source[unit] > 0 for source in mixed.progress().values()] == [True]
    assert mixed.progress() == plain.progress()
    rows = [
        sorted(row for one in stream for row in stream.origins(one)) for stream in (plain, mixed)
    ]
    assert len(set(rows[1])) == len(rows[0])
    assert len(set(rows[0]) - set(rows[1])) < 3  # the epoch's last partial step

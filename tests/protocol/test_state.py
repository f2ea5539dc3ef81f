"""Saving a stream's state, and loading it again."""

import json
from dataclasses import replace

import pytest

from shardfeed import StateError
from shardfeed.protocol.streams.calibration.settings import CalibrationSettings
from shardfeed.protocol.streams.cursor import Cursor
from shardfeed.protocol.streams.paged_ledger import PagedLedger
from shardfeed.protocol.streams.state import StateWriter, resume
from shardfeed.protocol.streams.tokens.settings import TokenSettings

SETTINGS = CalibrationSettings(("v6",), 10_000, 3, 65_536, 1)
CURSOR = Cursor(epoch=2, step=17, snapshot="ab" * 16, block=1, offset=5)
STATE = StateWriter(SETTINGS, "job").dump(CURSOR)


def load_state(state, settings):
    return resume(state, settings).state


def test_a_state_survives_json_in_any_key_order():
    assert load_state(json.loads(json.dumps(STATE, sort_keys=True)), SETTINGS) == (
        SETTINGS.to_plain(),
        "job",
        CURSOR,
        None,
        CURSOR.snapshot,
    )


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        (replace(SETTINGS, seed=4), "seed is 3 in the state and 4 here"),
        (replace(SETTINGS, batch_tokens=5), "batch_tokens is 10000"),
        (replace(SETTINGS, sets=("v7",)), "sets is"),
        (TokenSettings(8, 8, 3, 8), "kind is 'calibration' in the state and 'tokens' here"),
    ],
)
def test_other_settings_are_named(settings, named):
    with pytest.raises(StateError, match=named):
        load_state(STATE, settings)


@pytest.mark.parametrize(
    ("state", "cause"),
    [
        ({**STATE, "format": 4}, "newer shardfeed"),
        ({**STATE, "cursor": {**STATE["cursor"], "offset": 6}}, "checksum"),
        ({**STATE, "cursor": object()}, "checksum"),
        ({key: value for key, value in STATE.items() if key != "cursor"}, "lacks cursor"),
        (json.dumps(STATE), "not a dict"),
        (None, "not a dict"),
    ],
)
def test_a_damaged_or_newer_state_is_refused(state, cause):
    with pytest.raises(StateError, match=cause):
        load_state(state, SETTINGS)


def test_a_writer_that_has_seen_other_ledgers_writes_what_a_new_one_does():
    writer = StateWriter(SETTINGS, "job")
    for plain in ({"z": ["é\udc80"], "a": [1]}, {"z": ["é\udc80"], "a": [2]}, {"a": [2]}, {}, None):
        cursor = CURSOR._replace(ledger=None if plain is None else PagedLedger.of(plain))
        state = writer.dump(cursor)
        assert state == StateWriter(SETTINGS, "job").dump(cursor)
        assert json.loads(state["cursor"]["ledger"]) == {
            "ledger": plain,
            "settings": {},
            "snapshot": None,
            "last_snapshot": None,
        }
        assert load_state(state, SETTINGS).cursor == cursor

"""Where a stream stands, with no daemon."""

import pytest

from shardfeed.clients.position import Position, StreamOptions
from shardfeed.protocol.streams.cursor import Cursor, Step
from shardfeed.protocol.streams.paged_ledger import PagedLedger
from shardfeed.protocol.streams.state import SavedState
from shardfeed.protocol.streams.world import World

OPENED = Cursor(snapshot="old", ledger=PagedLedger.of({"taken": [3]}))
BATCH = Step({"idx": [7]}, 1.0, 0, 1)
LAST_BATCH = Step({"idx": [8]}, 1.0, 0, 2, following=Cursor(epoch=1))


def new_position(epochs=2, run=None, snapshot=None):
    return Position(StreamOptions(World(), epochs, run, snapshot, prefetch=2, shortcut=True))


def take(position, step):
    position.advance(step, position.after(OPENED, step))


def test_a_batch_that_is_read_but_not_handed_out_moves_nothing():
    position = new_position()
    after = position.after(OPENED, BATCH)
    assert position.cursor == Cursor()
    position.advance(BATCH, after)
    assert position.cursor == OPENED._replace(step=1, offset=1)


def test_a_runs_snapshot_survives_a_failover_but_not_its_segment():
    position = new_position(run="job")
    position.resolved("old")
    assert (position.snapshot, position.cursor.snapshot) == ("old", None)
    take(position, LAST_BATCH)
    assert (position.snapshot, position.cursor) == (None, Cursor(epoch=1))


def test_without_a_run_a_replica_may_offer_its_own_newest_until_the_first_batch():
    position = new_position()
    position.resolved("old")
    assert position.snapshot is None
    take(position, BATCH)
    assert position.snapshot == "old"


def test_a_fixed_snapshot_gives_way_only_to_the_segment_that_a_state_is_in():
    position = new_position(snapshot="fixed")
    position.load(SavedState({}, None, OPENED))
    assert position.snapshot == "old"
    take(position, LAST_BATCH)
    assert position.snapshot == "fixed"


def test_loading_a_state_or_skipping_drops_the_choice_of_snapshot():
    position = new_position(run="job")
    position.resolved("old")
    position.load(SavedState({}, "job", Cursor(epoch=1)))
    assert position.snapshot is None
    position.resolved("old")
    position.skip_to_epoch(2)
    assert position.snapshot is None


@pytest.mark.parametrize(
    ("options", "saved_by", "may_recover"),
    [
        ({"run": "job"}, "job", False),
        ({"run": "job"}, "earlier", True),
        ({}, None, True),
        ({"run": "job", "snapshot": "fixed"}, "earlier", False),
    ],
)
def test_only_another_runs_state_may_give_up_its_segment(options, saved_by, may_recover):
    position = new_position(**options)
    assert not position.may_recover
    position.load(SavedState({}, saved_by, OPENED))
    assert position.may_recover == may_recover
    take(position, BATCH)
    assert not position.may_recover


@pytest.mark.parametrize(("epochs", "is_at_end"), [(None, False), (4, False), (3, True), (2, True)])
def test_skipping_never_goes_back_and_may_pass_the_end(epochs, is_at_end):
    position = new_position(epochs)
    take(position, BATCH)
    position.skip_to_epoch(0)
    assert position.cursor.step == 1
    position.skip_to_epoch(3)
    position.skip_to_epoch(1)
    assert (position.cursor, position.is_at_end) == (Cursor(epoch=3), is_at_end)

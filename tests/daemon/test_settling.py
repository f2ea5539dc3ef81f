"""When a file counts as still, and how listings reach the supervisor."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardfeed.daemon.watching.listing import Listing, ListingUpdate
from shardfeed.daemon.watching.settle_timer import SettleTimer
from shardfeed.protocol.files import Stamp

WALL = 1_000_000


def listing(**sizes):
    return Listing({name: Stamp(size, 0, 0, 0) for name, size in sizes.items()})


@pytest.fixture
def settling():
    """It waits 5 seconds, and knows a file `a` that has been still for days."""
    settling = SettleTimer(5, lambda: WALL)
    settling.mark(listing(a=1), set(), 0)
    return settling


@pytest.mark.parametrize(("age", "wait"), [(3600, math.inf), (2, 3), (-3600, 5)])
def test_at_the_start_a_file_waits_by_its_age_even_if_its_clock_runs_ahead(age, wait):
    settling = SettleTimer(5, lambda: WALL)
    marked = settling.mark(Listing({"a": Stamp(1, 0, (WALL - age) * 10**9, 0)}), set(), 100)
    assert settling.next_settled == 100 + wait
    assert ("a" in marked.unsettled) == (wait < math.inf)


@pytest.mark.parametrize(
    ("now", "closed", "name"),
    [
        pytest.param(listing(a=1, b=1), set(), "b", id="comes"),
        pytest.param(listing(a=2), set(), "a", id="changes"),
        pytest.param(listing(), set(), "a", id="goes"),
        pytest.param(listing(a=1), {"a"}, "a", id="is closed"),
    ],
)
def test_a_file_is_unsettled_for_the_whole_wait_after_it(settling, now, closed, name):
    assert settling.mark(now, closed, 10).unsettled == {name}
    assert settling.mark(now, set(), 14.9).unsettled == {name}
    assert settling.mark(now, set(), 15).unsettled == set()
    assert settling.next_settled == math.inf


def test_a_slow_copy_never_settles_and_holds_up_no_other_file(settling):
    marks = [settling.mark(listing(a=1, slow=at, quick=1), set(), at) for at in range(1, 99, 4)]
    assert all("slow" in marked.unsettled for marked in marks)
    assert marks[2].unsettled == {"slow"}


def test_a_write_through_a_map_is_announced_once_when_it_has_settled(settling):
    closes = {10: {"a"}, 13: {"a"}}
    marks = {at: settling.mark(listing(a=1), closes.get(at, set()), at) for at in range(10, 30)}
    assert [at for at, marked in marks.items() if marked.rewritten == {"a"}] == [18]


def test_an_ordinary_write_is_not_read_twice(settling):
    settling.mark(listing(a=1), {"a"}, 10)
    settling.mark(listing(a=2), {"a"}, 11)
    assert settling.mark(listing(a=2), set(), 20).rewritten == set()


def test_closing_a_file_that_is_no_input_unsettles_nothing(settling):
    assert settling.mark(listing(a=1), {"notes.txt"}, 10).unsettled == set()


@given(st.lists(st.dictionaries(st.sampled_from("abcd"), st.integers(0, 2))))
def test_updates_add_up_to_the_watchers_listing_whatever_an_earlier_watcher_said(history):
    sent, known = None, listing(from_an_earlier_watcher=1)
    for sizes in history:
        now = listing(**sizes)
        now.unsettled = frozenset(list(sizes)[:1])
        sent, known = now, ListingUpdate.between("shards", sent, now).applied_to(known)
        assert known == now


def test_one_landing_among_many_files_sends_only_itself():
    update = ListingUpdate.between("shards", listing(a=1, b=1, c=1), listing(a=1, b=2, d=1))
    assert (update.changed.files.keys(), update.removed) == ({"b", "d"}, ["c"])

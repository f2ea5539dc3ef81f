"""How many of a feeder's threads work at once, with a clock that the test moves."""

import math
import queue

import pytest

from shardfeed.daemon.feeder.lane import THREADS, Lane


@pytest.fixture
def ran():
    return queue.SimpleQueue()


@pytest.fixture
def lane(clock, ran):
    lane = Lane(ran.put, clock)
    for work in range(100):
        lane.add(work)
    return lane


def start(lane):
    """The work that starts now."""
    started = []
    lane.start_waiting(lambda work: started.append(work) or True)
    return started


def test_two_work_at_once_and_the_rest_wait_in_order(lane):
    assert (start(lane), start(lane)) == ([0, 1], [])
    lane.finished(1)
    assert start(lane) == [2]


def test_work_that_hangs_makes_room_until_the_threads_are_used_up(lane, clock):
    started = start(lane)
    while (seconds := lane.seconds_to_next_start()) < math.inf:
        assert seconds == pytest.approx(0.05)
        clock.advance(0.06)
        started += start(lane)
    assert started == list(range(THREADS))


def test_work_for_a_peer_that_has_left_is_not_done(lane, ran):
    lane.start_waiting(lambda work: work >= 50)
    assert {ran.get(timeout=30), ran.get(timeout=30)} == {50, 51}

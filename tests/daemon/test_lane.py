"""How many of a feeder's threads work at once, with a clock that the test moves."""

import math
import queue

import pytest

from shardfeed.daemon.feeder.lane import THREADS, Lane


@pytest.fixture
def ran():
    return queue.SimpleQueue()


@pytest.fixture
def lane(clock, ran, request):
    """In a process that keeps a core busy, unless the test gives another share."""
    lane = Lane(ran.put, clock, lambda: clock() * getattr(request, "param", 1))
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


@pytest.mark.parametrize(("lane", "each"), [(1, 0.05), (0.1, 0.002)], indirect=["lane"])
def test_slow_work_makes_room_until_the_threads_are_used_up_and_soon_if_idle(lane, clock, each):
    started, began = start(lane), clock()
    while (seconds := lane.seconds_to_next_start()) < math.inf:
        clock.advance(seconds + 1e-6)
        started += start(lane)
    assert started == list(range(THREADS))
    assert clock() - began == pytest.approx(each * (THREADS / 2 - 1), rel=0.05)


def test_work_for_a_peer_that_has_left_is_not_done(lane, ran):
    lane.start_waiting(lambda work: work >= 50)
    assert {ran.get(timeout=30), ran.get(timeout=30)} == {50, 51}


@pytest.mark.parametrize("lane", [0.1], indirect=True)
def test_a_process_that_is_kept_from_the_cpu_starts_more_only_after_a_second(lane, clock):
    start(lane)
    clock.advance(0.9)
    assert start(lane) == []
    clock.advance(0.2)
    assert start(lane) == [2, 3]

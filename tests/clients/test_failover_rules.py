"""Whom a client asks and when it gives up, with no socket and a clock that the test moves."""

from collections import Counter

import pytest

from shardfeed.clients.transport.connection import ConnectionLostError, HandshakeDroppedError
from shardfeed.clients.transport.endpoints import Route, parse_target
from shardfeed.clients.transport.failover import Failover, Spread
from shardfeed.protocol import errors

LOST = ConnectionLostError("refuses connections")
DROPPED = HandshakeDroppedError("hung up during the handshake")
BUILDING = errors.NotReadyError("It is building.")
GONE = errors.SnapshotGoneError("It is gone.")
UNKNOWN = errors.UnknownNameError("It has no such set.")


def new_failover(clock, replicas=1, targets=None):
    targets = targets or [f"tcp://127.0.0.1:{port + 1}" for port in range(replicas)]
    return Failover(Route(parse_target(targets), None, timeout=60), clock)


def test_an_absent_daemon_is_tried_until_the_timeout_and_no_longer(clock):
    failover, began, pauses = new_failover(clock), clock(), []
    while clock() - began < 60:
        pauses.append(failover.failed(LOST).pause)
        clock.advance(pauses[-1])
    assert (pauses[0], max(pauses), sum(pauses)) == pytest.approx((0.005, 0.25, 60))
    with pytest.raises(errors.UnreachableError, match=r"60 s.*refuses connections.*server\.bind"):
        failover.failed(LOST)


def test_each_wait_has_the_whole_timeout_and_forgets_old_refusals(clock):
    failover = new_failover(clock, 2)
    failover.failed(GONE)
    clock.advance(1000)
    failover.begin_wait()
    assert failover.seconds_left == 60
    assert failover.failed(GONE).reconnect


def test_a_last_attempt_that_is_cut_short_does_not_hide_what_the_daemon_said(clock):
    failover = new_failover(clock)
    assert not failover.failed(BUILDING).reconnect
    clock.advance(60)
    with pytest.raises(errors.NotReadyError, match=r"It is building\. Raise timeout"):
        failover.failed(LOST)


def test_replicas_are_tried_in_turn_and_the_one_that_answers_stays(clock):
    failover, tried = new_failover(clock, 3), []
    for failure in (LOST, BUILDING, GONE, LOST):
        assert failover.failed(failure).reconnect
        tried.append(failover.index)
    failover.answered()
    failover.begin_wait()
    assert (tried, failover.index) == ([1, 2, 0, 1], 1)


@pytest.mark.parametrize(("first", "second"), [(GONE, UNKNOWN), (UNKNOWN, LOST)])
def test_a_wait_that_cannot_help_ends_at_once_with_the_first_endpoints_word(clock, first, second):
    failover = new_failover(clock, 2)
    failover.failed(first)
    with pytest.raises(type(first)):
        failover.failed(second)


@pytest.mark.parametrize(("first", "second"), [(GONE, LOST), (GONE, BUILDING), (LOST, UNKNOWN)])
def test_one_refusal_does_not_end_the_wait_for_a_replica_that_may_help(clock, first, second):
    failover = new_failover(clock, 2)
    failover.failed(first)
    failover.failed(second)
    assert failover.index == 0


def test_a_pin_waits_for_the_first_endpoint_and_says_why(clock):
    failover = new_failover(clock, 2)
    failover.use_first()
    assert (failover.failed(BUILDING).reconnect, failover.index) == (False, 0)
    clock.advance(59)
    failover.use_first()
    failover.failed(LOST)
    clock.advance(1)
    failover.use_first()
    assert failover.index == 0
    with pytest.raises(errors.UnreachableError, match="Only this first endpoint"):
        failover.failed(LOST)


def test_a_refused_pin_ends_the_wait_whatever_the_replicas_said(clock):
    failover = new_failover(clock, 2)
    failover.failed(LOST)
    failover.failed(LOST)
    failover.use_first()
    with pytest.raises(errors.SnapshotGoneError):
        failover.failed(GONE)


def test_once_the_pin_is_made_any_replica_may_serve_it(clock):
    failover = new_failover(clock, 2)
    failover.use_first()
    failover.answered()
    assert (failover.failed(GONE).reconnect, failover.index) == (True, 1)


@pytest.mark.parametrize(("was_answered", "warned_at"), [(False, [1.5]), (True, [0])])
def test_a_wait_warns_once_and_a_lost_daemon_at_once(clock, was_answered, warned_at):
    failover, began, warnings = new_failover(clock), clock(), []
    if was_answered:
        failover.answered()
    for _ in range(20):
        if failover.failed(LOST).warning:
            warnings.append(clock() - began)
        clock.advance(0.5)
    assert warnings == warned_at


def test_unsuited_keys_are_told_from_a_daemon_that_is_restarting(clock):
    failover = new_failover(clock)
    for failure in [DROPPED, DROPPED, DROPPED, LOST] * 2 + [DROPPED] * 3:
        failover.failed(failure)
    with pytest.raises(errors.AccessError, match="needs CURVE keys"):
        failover.failed(DROPPED)


def test_a_local_socket_has_no_keys_to_blame(clock, tmp_path):
    failover = new_failover(clock, targets=[tmp_path])
    assert all(failover.failed(DROPPED).reconnect for _ in range(10))


@pytest.mark.parametrize(
    ("failure", "seconds", "index"),
    [(BUILDING, 29, 0), (BUILDING, 31, 1), (LOST, 0, 1), (UNKNOWN, 0, 1)],
)
def test_the_first_endpoint_is_preferred_while_it_may_yet_answer(clock, failure, seconds, index):
    failover = new_failover(clock, 2)
    failover.failed(failure)
    clock.advance(seconds)
    failover.prefer_first()
    assert failover.index == index
    failover.answered()
    failover.begin_wait()
    failover.prefer_first()
    assert failover.index == 0


def test_ranks_are_spread_evenly_also_when_a_replica_fails(clock):
    spreads = [Spread(rank, 3, clock) for rank in range(12)]
    assert [spread.choose(()) for spread in spreads] == [0, 1, 2] * 4
    assert Counter(spread.choose({1}) for spread in spreads) == {0: 6, 2: 6}


def test_a_rank_keeps_off_its_lost_replica_for_a_minute(clock):
    route = Route(parse_target(["tcp://127.0.0.1:1", "tcp://127.0.0.1:2"]), None, timeout=60)
    failover = Failover(route, clock, Spread(1, 2, clock))

    def next_segment(seconds):
        clock.advance(seconds)
        failover.begin_wait()
        failover.use_first()
        failover.answered()
        failover.prefer_own()
        return failover.index

    assert next_segment(0) == 1
    assert "127.0.0.1:2" in failover.failed(LOST).warning
    assert (next_segment(59), next_segment(2)) == (0, 1)
    assert failover.failed(LOST).warning is None


def test_the_timeout_starts_over_at_each_progress_and_the_trainer_hears_of_it(clock):
    failover, warnings = new_failover(clock), []
    for done in range(200):
        warnings.append(
            failover.failed(errors.NotReadyError(f"{done} done.", progress=done)).warning
        )
        clock.advance(1)
    assert [text.rpartition(": ")[2] for text in warnings if text][:3] == [
        f"{done} done." for done in (1, 31, 61)
    ]
    clock.advance(58)
    failover.failed(stuck := errors.NotReadyError("199 done.", progress=199))
    clock.advance(1)
    with pytest.raises(errors.NotReadyError, match=r"Gave up after 60 s.*199 done"):
        failover.failed(stuck)

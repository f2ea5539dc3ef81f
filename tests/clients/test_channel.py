"""A channel against scripted sockets."""

import os
from contextlib import ExitStack, closing

import pytest

from shardfeed import NotReadyError, ProtocolError, UsageError
from shardfeed.clients.transport.channel import Channel
from shardfeed.clients.transport.endpoints import Route, parse_target
from tests.support.scripted import answer, refusal


@pytest.fixture
def connect():
    with ExitStack() as stack:

        def channel_to(*daemons, timeout=30):
            endpoints = parse_target([daemon.endpoint for daemon in daemons])
            return stack.enter_context(closing(Channel(Route(endpoints, None, timeout))))

        yield channel_to


def ask(channel):
    header, _ = channel.retry(lambda: channel.request("status", {}, "status"))
    return header["value"]


def saying(value):
    return lambda request: [answer(request, "status", value=value)]


def refusing(code):
    return lambda request: [refusal(request, code)]


def in_turn(*scripts):
    remaining = iter(scripts)
    return lambda request: next(remaining)(request)


def connections(daemon):
    return len({request["connection"] for request in daemon.requests})


def test_a_daemon_that_is_not_ready_is_asked_again_under_a_new_id(scripted, connect):
    daemon = scripted(in_turn(refusing("not_ready"), refusing("not_ready"), saying("ready")))
    assert ask(connect(daemon)) == "ready"
    assert ([request["id"] for request in daemon.requests], connections(daemon)) == ([1, 2, 3], 1)


def test_late_answers_and_errors_for_an_earlier_request_are_dropped(scripted, connect):
    def with_stragglers(request):
        earlier = {"id": request["id"] - 1}
        return [*saying("stale")(earlier), refusal(earlier, "usage"), *saying("second")(request)]

    channel = connect(scripted(in_turn(saying("first"), with_stragglers)))
    assert [ask(channel), ask(channel)] == ["first", "second"]


def test_an_error_for_a_request_that_could_not_be_read_is_raised(scripted, connect):
    daemon = scripted(lambda _: [refusal({"id": 0}, "protocol", "Unreadable.")])
    with pytest.raises(ProtocolError, match="Unreadable"):
        ask(connect(daemon))


def test_a_connection_with_half_a_message_in_it_is_never_used_again(scripted, connect):
    def garbled(request):
        return [[b"\xc1", b"the rest"]]

    daemon = scripted(in_turn(garbled, saying("whole")))
    channel = connect(daemon)
    with pytest.raises(ProtocolError):
        ask(channel)
    assert (ask(channel), connections(daemon)) == ("whole", 2)


def test_a_wrong_request_is_not_repeated_anywhere(scripted, connect):
    first, second = scripted(refusing("usage")), scripted(saying("second"))
    with pytest.raises(UsageError):
        ask(connect(first, second))
    assert (len(first.requests), second.requests) == (1, [])


def test_the_replica_that_answered_stays_in_use_until_a_pin_is_needed(scripted, connect):
    first = scripted(in_turn(refusing("snapshot_gone"), saying("first")))
    channel = connect(first, scripted(saying("second")))
    assert [ask(channel), ask(channel)] == ["second", "second"]
    channel.use_first_endpoint()
    assert ask(channel) == "first"


def test_a_daemon_that_dies_between_requests_is_left_with_one_warning(scripted, connect, caplog):
    first = scripted(saying("first"))
    channel = connect(first, scripted(saying("second")))
    assert ask(channel) == "first"
    first.close()
    assert ask(channel) == "second"
    assert [first.endpoint in record.message for record in caplog.records] == [True]


def test_signs_of_life_do_not_extend_the_timeout(scripted, connect):
    def only_alive(request):
        return [*saying("first")(request), answer({"id": 0}, "alive")]

    channel = connect(scripted(only_alive), timeout=0)
    channel.tell("status", {})
    channel.receive("status", patient=True)
    with pytest.raises(NotReadyError, match="still working"):
        channel.receive("status")


def test_another_process_does_not_use_the_connection(scripted, connect, monkeypatch):
    daemon = scripted(saying("here"))
    channel, parent = connect(daemon), os.getpid()
    ask(channel)
    with monkeypatch.context() as after_fork:
        after_fork.setattr(os, "getpid", lambda: parent + 1)
        assert ask(channel) == "here"
        channel.close()
    assert connections(daemon) == 2

import socket

import pytest

from shardfeed.daemon.build.task import BuilderError, Task
from shardfeed.daemon.problems import InputChangedError, InputError, TransientError
from shardfeed.daemon.workers.heartbeat import Progress
from shardfeed.daemon.workers.link import Link
from shardfeed.protocol.objects import DamagedObjectError


@pytest.fixture
def ends():
    links = [Link(end) for end in socket.socketpair()]
    yield links
    for link in links:
        link.close()


def fail(_, failure):
    raise failure


@pytest.mark.parametrize(
    ("raised", "arrives"),
    [
        (InputError("file", "cause", "remedy", "place"), InputError),
        (TransientError("file", "cause", "remedy"), TransientError),
        (InputChangedError(), InputChangedError),
        (DamagedObjectError(), DamagedObjectError),
        (PermissionError(13, "Permission denied", "file"), PermissionError),
        (KeyError("surprise"), BuilderError),
    ],
)
def test_whatever_a_task_raises_reaches_the_supervisor(ends, raised, arrives):
    ends[0].send(Task(fail, raised).run(Progress()))
    (outcome,) = ends[1].wait()
    assert type(outcome.failure) is arrives
    assert str(raised) in str(outcome.failure)


def test_an_exception_is_not_blamed_on_the_input_that_was_being_read():
    progress = Progress()
    progress.begin_reading("a.bin")
    assert Task(fail, MemoryError()).run(progress).failure.input is None


def test_a_peer_that_does_not_read_blocks_nobody(ends):
    ends[0].send(bytes(5_000_000))
    assert ends[0].has_unsent
    while not (messages := ends[1].receive()):
        ends[0].flush()
    assert messages == [bytes(5_000_000)]

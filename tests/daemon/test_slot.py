"""Keeping a worker running, with no process and a clock that the test moves."""

import errno
import math

import pytest

from shardfeed.daemon.workers.heartbeat import Report
from shardfeed.daemon.workers.process import Role
from shardfeed.daemon.workers.slot import WorkerSlot
from tests.support.workers import HANG_SECONDS, Process

READING = Report("a.bin", is_input=True)


class Watched:
    """A slot, and all that it has done."""

    def __init__(self, clock):
        self.clock, self.can_spawn = clock, True
        self.processes, self.messages, self.exits = [], [], []
        role = Role("builder", "module", stall_factor=3)
        self.slot = WorkerSlot(
            role, lambda: ["hello"], self._heard, self.exits.append, spawn=self._spawn, clock=clock
        )

    def after(self, seconds, *messages):
        self.clock.advance(seconds)
        if messages:
            self.slot.heard(list(messages))
        self.slot.poll(HANG_SECONDS)

    def respawn(self):
        """Returns how long that took."""
        wait = self.slot.due - self.clock()
        self.clock.now = self.slot.due
        self.slot.poll(HANG_SECONDS)
        return wait

    def reasons(self):
        return [exit_.reason for exit_ in self.exits]

    def _spawn(self, role):
        if not self.can_spawn:
            raise OSError(errno.ENOMEM, "Cannot allocate memory")
        assert all(process.has_ended for process in self.processes)
        self.processes.append(Process(role))
        return self.processes[-1]

    def _heard(self, slot, message):
        self.messages.append(message)
        if message == "stop":
            slot.stop()


@pytest.fixture
def running(clock):
    watched = Watched(clock)
    watched.slot.start()
    watched.after(0)
    return watched


def test_a_slot_has_no_process_until_it_is_started_and_then_only_one(clock):
    watched = Watched(clock)
    watched.after(100)
    assert (watched.processes, watched.slot.due) == ([], math.inf)
    for _ in range(3):
        watched.slot.start()
        watched.after(1)
    assert len(watched.processes) == 1


def test_a_message_for_a_dead_worker_never_reaches_the_next(running):
    running.slot.send("first")
    running.slot.exited()
    running.slot.send("too late")
    running.respawn()
    assert [process.inbox for process in running.processes] == [["hello", "first"], ["hello"]]


def test_a_death_is_reported_once_with_what_the_worker_was_reading(running):
    running.after(1, READING)
    running.slot.exited()
    running.respawn()
    running.after(1)
    assert running.exits == [(running.processes[0].pid, "was killed by SIGKILL", READING)]
    assert running.slot.report == Report()


def test_a_worker_that_is_stopped_is_not_mourned_replaced_or_heard(running):
    running.after(1, "one", "stop", "two", READING)
    running.after(1000)
    assert (running.messages, running.exits) == (["one", "stop"], [])
    assert [process.has_ended for process in running.processes] == [True]
    assert running.slot.report == Report()


def test_a_host_with_no_memory_to_spare_is_tried_again(running):
    running.slot.exited()
    running.can_spawn = False
    running.respawn()
    assert running.exits[1][:2] == (None, "could not be started (Cannot allocate memory)")
    running.can_spawn = True
    running.respawn()
    assert running.slot.process is running.processes[1]


def test_a_worker_that_falls_silent_is_ended(running):
    running.after(1, Report())
    running.after(HANG_SECONDS)
    assert running.exits == []
    running.after(1)
    assert running.reasons() == ["was silent for 10 s (server.hang_seconds)"]
    assert running.processes[0].has_ended


def test_a_worker_that_beats_but_is_stuck_is_ended_after_its_roles_time(running):
    for _ in range(31):
        running.after(1, READING)
    assert running.exits == []
    running.after(1, READING)
    assert running.reasons() == ["made no progress for 30 s"]


def test_long_work_that_moves_and_long_waits_between_tasks_are_no_hang(running):
    for done in range(100):
        running.after(5, Report("a.bin", done))
    running.slot.expect_progress(False)
    for _ in range(100):
        running.after(5, Report())
    running.slot.expect_progress(True)
    running.after(5, Report())
    assert running.exits == []


def test_a_slow_host_gets_its_worker_started_in_the_end(running):
    for limit in (10, 20, 40):
        running.after(limit + 1)
        running.respawn()
    running.after(70)
    running.after(0, Report())
    running.slot.stop()
    running.slot.start()
    running.after(0)
    running.after(70)
    assert running.reasons() == [f"did not start within {limit} s" for limit in (10, 20, 40)]


def test_workers_that_die_at_once_are_replaced_less_and_less_often(running):
    waits = []
    for _ in range(9):
        running.slot.exited()
        running.after(0)
        assert running.slot.process is None
        waits.append(running.respawn())
    assert waits == pytest.approx([0.1, 0.2, 0.4, 0.8, 1.6, 3.2, 5, 5, 5])


@pytest.mark.parametrize("proof", ["died of an input", "did a task", "ran for long"])
def test_a_sound_worker_is_replaced_soon_however_many_failed_before(running, proof):
    for _ in range(6):
        running.slot.exited()
        running.respawn()
    if proof == "died of an input":
        running.after(1, READING)
    elif proof == "did a task":
        running.slot.proved_sound()
    else:
        running.after(11, Report())
    running.slot.exited()
    assert running.respawn() == pytest.approx(0.1)

"""Looking for a list of steps that fails, replaying one, and making it shorter."""

import json
import re
import time
from typing import NamedTuple

import hypothesis
from hypothesis.stateful import run_state_machine_as_test

from tests.model.machine import Machine


class Failure(NamedTuple):
    steps: list
    error: Exception

    def __str__(self):
        return "\n".join([f"{self.error!r}, after these steps:", *map(json.dumps, self.steps)])


def search(hosts, seed, examples, steps):
    """The first failure or None, and the steps of each example."""
    histories = []

    def new_machine():
        histories.append([])
        return Machine(hosts, histories[-1])

    settings = hypothesis.settings(
        max_examples=examples,
        stateful_step_count=steps,
        phases=[hypothesis.Phase.generate],
        report_multiple_bugs=False,
        database=None,
        deadline=None,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    try:
        run_state_machine_as_test(hypothesis.seed(seed)(new_machine), settings=settings)
    except ExceptionGroup as group:
        # A race did not recur when hypothesis ran the example again.
        return Failure(histories[-2], group.exceptions[0]), histories
    except Exception as error:
        return Failure(histories[-1], error), histories
    return None, histories


def replay(hosts, steps):
    """The failure, or None."""
    machine = Machine(hosts, [])
    try:
        for step in steps:
            arguments = dict(step)
            getattr(machine, arguments.pop("step"))(**arguments)
    except Exception as error:
        return Failure(machine.history, error)
    finally:
        machine.teardown()
    return None


def shrink(hosts, failure, seconds):
    """Leave out ever shorter runs of steps, as long as the same check fails."""
    deadline, length = time.monotonic() + seconds, len(failure.steps) // 2
    while length:
        start = 1
        while start < len(failure.steps) and time.monotonic() < deadline:
            shorter = replay(hosts, failure.steps[:start] + failure.steps[start + length :])
            if shorter and _check_of(shorter) == _check_of(failure):
                failure = shorter
            else:
                start += length
        length //= 2
    return failure


def _check_of(failure):
    return re.match(r"[^:\d]*", str(failure.error))[0]

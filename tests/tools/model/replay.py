"""Taking a list of steps, and making one that fails shorter."""

import json
import re
import time
from typing import NamedTuple

from tests.tools.model.machine import Machine


class Failure(NamedTuple):
    steps: list
    error: Exception

    def __str__(self):
        return "\n".join([f"{self.error!r}, after these steps:", *map(json.dumps, self.steps)])


def replay(hosts, steps):
    """Take the steps in order, and return the first failure, or None."""
    machine = Machine(hosts)
    try:
        for count, step in enumerate(steps, 1):
            arguments = dict(step)
            try:
                getattr(machine, arguments.pop("step"))(**arguments)
            except Exception as error:
                return Failure(steps[:count], error)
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

"""One contender's process. Each line of its input is a turn, whose result it prints as JSON.

A turn with a `count` is timed from the opening, over that many batches. One without is timed once
it has got going. Each runs in a fork, which starts with nothing open and spares a peer's imports.
"""

import importlib
import itertools
import json
import sys
import time
from multiprocessing import get_context


def from_opening(batches, count):
    rows = longest = first = 0
    started = asked = time.perf_counter()
    for batch in itertools.islice(batches, count):
        now = time.perf_counter()
        rows, longest, asked = rows + len(batch), max(longest, now - asked), now
        first = first or now - started
    return {
        "rate": rows / (asked - started),
        "longest": longest,
        "first": first,
        "seconds": asked - started,
    }


def over(batches, seconds):
    rows, started = 0, time.perf_counter()
    while (spent := time.perf_counter() - started) < seconds:
        rows += len(next(batches))
    return {"rate": rows / spent}


def turn(function, count, **arguments):
    batches = function(**arguments)  # a generator: it has opened nothing yet
    if count:
        result = from_opening(batches, count)
    else:
        next(batches)
        over(batches, 1)
        result = over(batches, 2)
    batches.close()
    print(json.dumps(result), flush=True)


def main(loader, function):
    function = getattr(
        importlib.import_module(f"tests.tools.benchmarks.loaders.{loader}"), function
    )
    print(json.dumps("ready"), flush=True)
    for line in sys.stdin:
        child = get_context("fork").Process(target=turn, args=[function], kwargs=json.loads(line))
        child.start()
        child.join()
        if child.exitcode:
            sys.exit(f"{loader} failed at {line}")


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))

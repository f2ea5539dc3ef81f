"""Contenders that read files in turns, warm or cold, each in a process of its own."""

import itertools
import json
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext
from functools import partial
from typing import NamedTuple

from tests.tools.benchmarks.measuring import launch, medians, reply_of
from tests.tools.benchmarks.page_cache import make_cold, make_warm

_seeds = itertools.count(1)  # no turn gains from a plan, or a disk's cache, that another has filled


class Contender(NamedTuple):
    loader: str
    function: str
    arguments: dict
    files: list
    settings: Sequence[dict] = ({},)
    """Each is tried once, and the fastest takes the turns."""
    python: str = sys.executable
    daemon: Callable = nullcontext
    """Each turn has a new one, so that no map or plan of the turn before is left."""


def stream(function, way, files, **arguments):
    """A function of `loaders.ours`, read by one of the `ways`."""
    arguments["target"] = way.target
    return Contender("ours", function, arguments, files, python=way.python, daemon=way.daemon)


def warm(runs, contenders):
    return _contest(runs, contenders, make_warm, None)


def cold(runs, contenders, batches):
    """Rates count from opening the stream, over its first `batches`."""
    return _contest(runs, contenders, make_cold, batches)


def _contest(runs, contenders, prepare, count):
    def turn(one, reader, settings):
        job = {"count": count, "seed": next(_seeds), **one.arguments, **settings}
        with one.daemon():
            prepare(one.files)
            print(json.dumps(job, default=str), file=reader.stdin, flush=True)
            return reply_of(reader)

    with ExitStack() as stack:
        measures = {}
        for name, one in contenders.items():
            job = {"loader": one.loader, "function": one.function}
            reader = stack.enter_context(launch("reader", job, one.python))
            reply_of(reader)
            measure = partial(turn, one, reader)
            measures[name] = partial(measure, _fastest(name, measure, one.settings))
        return medians(runs, **measures)


def _fastest(name, measure, settings):
    if len(settings) == 1:
        return settings[0]
    trials = sorted(((measure(how)["rate"], how) for how in settings), key=lambda one: -one[0])
    print(f"  {name} tried:", "; ".join(f"{how} {rate:,.0f}" for rate, how in trials), flush=True)
    return trials[0][1]

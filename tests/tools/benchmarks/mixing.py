"""What mixtures, `documents`, a stream's own `dim` and prefixes, and `skip` cost or save."""

import itertools
import time
from collections import deque
from functools import partial

from shardfeed import Client
from tests.support.daemon import Daemon
from tests.support.root import Root
from tests.tools.benchmarks.consumer import BATCH_TOKENS
from tests.tools.benchmarks.measuring import medians, show
from tests.tools.benchmarks.page_cache import make_warm
from tests.tools.benchmarks.workloads import (
    BATCH_SIZE,
    SEQ_LEN,
    bind_tcp,
    shard_bytes,
    sparse_root,
    write_set,
)

SOURCES, SKIPPED = 100, 100_000
MIX = {f"*{number:02}.bin": 1 + number % 7 for number in range(SOURCES)}
OWN_SHAPE = {"dim": 256, "query_prefix": list(range(2, 21)), "doc_prefix": [2]}
ROUND_STEPS = 65_536 // BATCH_SIZE

_seeds = itertools.count(1)  # no turn gains from a plan that another has left


def run(folder, options):
    _mixture(sparse_root(folder / "sparse", 10_000), options.runs)
    root = Root(folder / "dense")
    shards = [
        root.land(f"tokenized/{number}.bin", shard_bytes(number, 100_000)) for number in range(2)
    ]
    write_set(root, options.samples // 2)
    ways = {"same host": root, "TCP": bind_tcp(root)}
    with Daemon(root):
        for way, target in ways.items():
            make_warm(shards)
            tokens = partial(_read, partial(_tokens, target), ROUND_STEPS)
            rates = medians(options.runs, plain=tokens, other=partial(tokens, documents=True))
            _show(f"documents=True / without, {way}", rates, 0.7)
            sets = partial(_read, partial(_calibration, target), 2000)
            rates = medians(options.runs, plain=sets, other=partial(sets, **OWN_SHAPE))
            _show(f"Own dim and prefixes / without, {way}", rates, 0.7)
        read, skipped = medians(
            options.runs,
            read=partial(_pass_over, root, _take),
            skip=partial(_pass_over, root, _skip),
        ).values()
    detail = f"{skipped:.3f} s against {read:.1f} s"
    show(f"A skip of {SKIPPED:,} steps is sooner than reading", read / skipped, detail, at_least=20)


def _mixture(root, runs):
    """Each turn has a new daemon, so that it has matched no name to a source yet."""

    def turn(**settings):
        with Daemon(root):
            return _read(partial(_tokens, tcp), ROUND_STEPS, **settings)

    tcp = bind_tcp(root)
    turn()  # the survey, and the page cache
    results = medians(runs, plain=turn, other=partial(turn, mix=MIX))
    _show(f"A mixture of {SOURCES} sources on 10,000 shards / plain", results, 0.8)
    plain, mixed = (result["first"] for result in results.values())
    detail = f"{mixed * 1000:.0f} ms against {plain * 1000:.0f} ms"
    show("The same, for the time to the first batch", mixed / plain, detail, at_most=2)


def _tokens(target, **settings):
    return Client(target).tokens(SEQ_LEN, BATCH_SIZE, seed=next(_seeds), epochs=None, **settings)


def _calibration(target, **settings):
    return Client(target).calibration(
        "v6", BATCH_TOKENS, seed=next(_seeds), epochs=None, **settings
    )


def _read(open_stream, steps, **settings):
    """The time to the first batch, and then the rows a second, which include a segment's start."""
    opened = time.perf_counter()
    with open_stream(**settings) as stream:
        next(stream)
        started = time.perf_counter()
        rows = sum(len(next(iter(batch.values()))) for batch in itertools.islice(stream, steps))
        return {"first": started - opened, "rate": rows / (time.perf_counter() - started)}


def _pass_over(root, how):
    with _tokens(root, run="passed over") as stream:
        started = time.perf_counter()
        how(stream)
        next(stream)
        return time.perf_counter() - started


def _take(stream):
    deque(itertools.islice(stream, SKIPPED), maxlen=0)


def _skip(stream):
    stream.skip(SKIPPED)


def _show(measure, results, target):
    plain, other = (result["rate"] for result in results.values())
    show(measure, other / plain, f"{other:,.0f} against {plain:,.0f} rows/s", at_least=target)

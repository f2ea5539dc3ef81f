"""Sets in parts: what one more part costs a large set, and the rate of many parts against one."""

import os
import statistics
import time

import numpy as np
import pyarrow as pa

from tests.support.daemon import Daemon, until
from tests.support.raw_files import parquet
from tests.support.root import Root
from tests.tools.benchmarks.measuring import consume, medians, show
from tests.tools.benchmarks.page_cache import make_warm
from tests.tools.benchmarks.workloads import DIM

PARTS, LANDINGS = 100, 5


def run(folder, options):
    """The rows are ids, so that loading a tokenizer, which takes seconds, hides no other cost."""
    rows, random = options.samples // PARTS, np.random.default_rng(0)
    tables = [_table(rows, random) for _ in range(PARTS + LANDINGS)]
    many, one = (
        Root(folder / name).configure(watch={"settle_seconds": 0}) for name in ("many", "one")
    )
    for number, table in enumerate(tables[:PARTS]):
        many.land(f"sets/v6/{number:03}.parquet", parquet(table))
    one.land("sets/v6/all.parquet", parquet(pa.concat_tables(tables[:PARTS])))
    os.sync()
    with Daemon(many) as large, Daemon(one):
        rates = medians(options.runs, many=lambda: _rate(many), one=lambda: _rate(one))
        detail = "{many:,.0f} against {one:,.0f} samples/s".format(**rates)
        show(f"Rate, {PARTS} parts / one", rates["many"] / rates["one"], detail, at_least=0.8)
        later, first = [], []
        for number, table in enumerate(tables[PARTS:]):
            later.append(_land(large, f"later-{number}", table))
            with Daemon(
                Root(folder / f"new-{number}").configure(watch={"settle_seconds": 0})
            ) as new:
                first.append(_land(new, "first", table))
    for at, (what, unit) in enumerate((("time", "s"), ("bytes in the store", "MB"))):
        ours, base = (statistics.median(cost[at] for cost in costs) for costs in (later, first))
        detail = f"{ours:.2f} against {base:.2f} {unit}"
        show(f"A part's {what}, after {PARTS} / the first", ours / base, detail, at_most=2)


def _table(rows, random):
    ends = np.cumsum(np.clip(random.lognormal(4.0, 0.9, rows).astype(int), 3, 2000))
    ids = pa.ListArray.from_arrays([0, *ends], random.integers(10, 262_144, ends[-1], np.int32))
    vectors = pa.FixedSizeListArray.from_arrays(random.random(rows * DIM, np.float32) - 0.5, DIM)
    return pa.table({"input_ids": ids, "embedding": vectors})


def _rate(root):
    make_warm(root.stored("part"))
    return consume("shardfeed", root)["rate"]


def _land(daemon, name, table):
    """Return the seconds until the part is in service, and the megabytes that it adds to the store."""

    def versions():
        return [row["snapshot"] for row in daemon.status()["sets"] if row["snapshot"]]

    data, before, stored = parquet(table), versions(), daemon.status()["store"]["bytes"]
    started = time.perf_counter()
    daemon.root.land(f"sets/v6/{name}.parquet", data)
    until(lambda: versions() != before)
    return time.perf_counter() - started, (daemon.status()["store"]["bytes"] - stored) / 1e6

"""How the build, the plan, the rate and memory grow with the size of a set."""

import shutil
import time

from shardfeed import Client
from tests.support.daemon import COMMAND, Daemon
from tests.support.root import Root
from tests.tools.benchmarks.measuring import consume, cost_of, medians, show
from tests.tools.benchmarks.workloads import write_set


def run(folder, options):
    small, large = (_measure(folder / "set", options.samples * n, options.runs) for n in (1, 10))
    print(f"  {options.samples:,} samples against {10 * options.samples:,}, 768 wide")
    for name, unit, scale, targets in (
        ("build time", "s", 1, {"at_most": 10}),
        ("planning time", "ms", 1e3, {"at_most": 10}),
        ("builder's memory", "MB", 1e-6, {"at_most": 10}),
        ("trainer's memory", "MB", 1e-6, {"at_most": 10}),
        ("rate", "samples/s", 1, {}),
    ):
        detail = f"{large[name] * scale:,.1f} against {small[name] * scale:,.1f} {unit}"
        show(f"Ten times the samples: {name}", large[name] / small[name], detail, **targets)
    show("Builder's private memory at that size, MB", large["builder's memory"] / 1e6, at_most=500)


def _measure(path, samples, runs):
    root = Root(path)
    write_set(root, samples)
    built = medians(runs, build=lambda: _build(root))["build"]
    with Daemon(root):
        results = medians(runs, read=lambda: consume("shardfeed", root), plan=lambda: _plan(root))
    shutil.rmtree(path)
    read = results["read"]
    return {
        **built,
        "planning time": results["plan"],
        "rate": read["rate"],
        "trainer's memory": read["memory"],
    }


def _build(root):
    shutil.rmtree(root / ".shardfeed", ignore_errors=True)
    cost = cost_of([*COMMAND, "build", root])
    return {"build time": cost["seconds"], "builder's memory": cost["memory"]}


def _plan(root):
    """Seconds from opening a stream to its first batch, which is all the planning that it waits for."""
    started = time.perf_counter()
    with Client(root).calibration("v6") as stream:
        next(stream)
        return time.perf_counter() - started

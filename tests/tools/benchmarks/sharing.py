"""Eight trainers that share one daemon: their total rate of calibration samples, against one's."""

from functools import partial

from tests.support.daemon import Daemon
from tests.support.root import Root
from tests.tools.benchmarks.measuring import medians, show, total_rate
from tests.tools.benchmarks.workloads import bind_tcp, write_set


def run(folder, options):
    root = Root(folder)
    write_set(root, options.samples)
    ways = {"same host": root, "TCP": bind_tcp(root)}
    with Daemon(root):
        for way, target in ways.items():
            one, eight = medians(
                options.runs,
                one=partial(total_rate, 1, target, epochs=8),
                eight=partial(total_rate, 8, target, epochs=2),
            ).values()
            detail = f"{eight:,.0f} against {one:,.0f} samples/s"
            show(f"Eight trainers / one, {way}", eight / one, detail, at_least=0.9)

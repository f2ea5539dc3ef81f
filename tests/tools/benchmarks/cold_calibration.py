"""The first calibration batches of a cold snapshot: against a release and the disk."""

from shardfeed import Client
from tests.support.root import Root
from tests.tools.benchmarks import contest
from tests.tools.benchmarks.consumer import BATCH_TOKENS
from tests.tools.benchmarks.contest import Contender
from tests.tools.benchmarks.loaders.bare import DISK_SETTINGS
from tests.tools.benchmarks.measuring import show
from tests.tools.benchmarks.ways import OURS, daemons, ways_to
from tests.tools.benchmarks.workloads import write_set

BATCHES = 60


def run(folder, options):
    root = Root(folder / "current")
    write_set(root, options.samples)
    ways = ways_to(root, options.release)
    with daemons(ways):  # they build the snapshots
        disk = _disk(root)
    streams = {
        name: contest.stream("calibration", way, way.root.stored("calibration"))
        for name, way in ways.items()
    }
    results = contest.cold(options.runs, {**streams, "disk": disk}, BATCHES)
    rates = {name: result["rate"] for name, result in results.items()}
    for name, rate in rates.items():
        print(f"  {name}: {rate:,.0f} samples/s")
    for way in OURS:
        show(f"Cold calibration, {way} / the limit of the disk", rates[way] / rates["disk"])
        if options.release:
            _show_against_released(way, results[way], results[f"released, {way}"])
    return {"Calibration samples, cold": rates}


def _show_against_released(way, ours, theirs):
    show(f"Cold calibration / released, {way}", ours["rate"] / theirs["rate"], at_least=1)
    wait, their_wait = ours["longest"], theirs["longest"]
    detail = f"{wait * 1000:.0f} ms against {their_wait * 1000:.0f} ms, the opening included"
    show(f"Cold calibration, longest wait / released, {way}", wait / their_wait, detail)


def _disk(root):
    """One random read of an embedding's size for each sample. Unlike a stream, it reads no text."""
    with Client(root).calibration("v6", BATCH_TOKENS, epochs=None) as stream:
        batches = [next(stream)["embedding"] for _ in range(BATCHES)]
    snapshot = max(root.stored("calibration"), key=lambda path: path.stat().st_size)
    rows = {"paths": [snapshot], "size": batches[0][0].nbytes, "rows": sum(map(len, batches))}
    return Contender("bare", "from_disk", rows, [snapshot], DISK_SETTINGS)

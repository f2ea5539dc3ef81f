"""What a shard's landing costs: the time to a new val.bin, and room in the store."""

import itertools
import os
import re
import subprocess
import sys
import time
from pathlib import Path

from tests.support.daemon import Daemon, until
from tests.support.root import Root
from tests.tools.benchmarks.measuring import medians, show
from tests.tools.benchmarks.workloads import shard_bytes

_seeds = itertools.count(1_000_000)


def run(folder, options):
    script = Path(options.originals, "app.py").read_text() if options.originals else ""
    names = re.findall(r'"tokenized/(.+)"', script) or [f"{number}.bin" for number in range(17)]
    root = _root(folder / "seventeen", names, documents=2000, sources=names)
    with Daemon(root):
        measures = {"ours": lambda: _land(root, names[3], 2000)}
        if script:
            (folder / "app.py").write_text(
                script.replace('"/data/val.bin"', repr(str(folder / "val.bin"))).replace(
                    "/data/", f"{root}/"
                )
            )
            measures["app.py"] = lambda: _timed([sys.executable, folder / "app.py"])
        seconds = medians(5 * options.runs, **measures)
    if script:
        assert root.val == (folder / "val.bin").read_bytes()
        detail = f"{seconds['ours'] * 1000:.1f} ms against {seconds['app.py'] * 1000:.0f} ms"
        show(
            "New val.bin sooner than app.py",
            seconds["app.py"] / seconds["ours"],
            detail,
            at_least=10,
        )

    for length in (1000, 100):
        _many_against_few(folder / f"length {length}", length, 5 * options.runs)
    _growth_of_store(folder / "growth")


def _growth_of_store(folder):
    root, sizes = _root(folder, ["first.bin"], 200, sources=["first.bin"]), {}
    with Daemon(root) as daemon:
        for landings in range(1, 1001):
            root.land(f"tokenized/{landings:04}.bin", shard_bytes(next(_seeds), 2, 100))
            until(lambda shards=landings + 1: daemon.status()["corpus"]["shards"] == shards)
            if landings in (100, 1000):
                daemon.settle()
                sizes[landings] = daemon.status()["store"]["bytes"] - len(root.val)
    detail = f"{sizes[1000]:,} against {sizes[100]:,} bytes, without val.bin"
    show("The store after 1,000 landings / after 100", sizes[1000] / sizes[100], detail, at_most=12)


def _many_against_few(folder, length, runs):
    few, many = (
        _root(
            folder / str(count),
            [f"{n:04}.bin" for n in range(count)],
            10,
            length,
            docs_per_source=2,
        )
        for count in (20, 2000)
    )

    def disk_alone():
        data, path, started = many.val, folder / f"{next(_seeds)}", time.perf_counter()
        with open(path, "wb", buffering=0) as file:
            file.write(data)
            os.fsync(file.fileno())
        return time.perf_counter() - started

    with Daemon(few), Daemon(many):
        seconds = medians(
            runs,
            few=lambda: _land(few, f"{next(_seeds)}.bin", 10, length),
            many=lambda: _land(many, f"{next(_seeds)}.bin", 10, length),
            disk=disk_alone,
        )
    detail = "{many:.1f} ms against {few:.1f} ms; writing and syncing alone: {disk:.1f} ms"
    detail = detail.format(**{name: 1000 * value for name, value in seconds.items()})
    ratio = seconds["many"] / seconds["few"]
    show(f"New val.bin, 2,000 shards / 20, documents of {length:,}", ratio, detail, at_most=5)


def _root(path, names, documents, length=1000, **val):
    root = Root(path).configure(watch={"settle_seconds": 0}, val=val)
    for seed, name in enumerate(names):
        root.land(f"tokenized/{name}", shard_bytes(seed, documents, length))
    os.sync()
    return root


def _land(root, name, documents, length=1000):
    """Seconds from renaming a shard into place until val.bin is another file."""
    staged, val = root / "tokenized" / ".staged", root / "val.bin"
    staged.write_bytes(shard_bytes(next(_seeds), documents, length))
    os.sync()
    time.sleep(0.3)
    before, started = val.stat().st_ino, time.perf_counter()
    os.replace(staged, root / "tokenized" / name)
    while val.stat().st_ino == before:
        time.sleep(0.0003)
    seconds = time.perf_counter() - started
    time.sleep(0.2)
    return seconds


def _timed(command):
    started = time.perf_counter()
    subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
    return time.perf_counter() - started

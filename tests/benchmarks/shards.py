"""Shards: from a landing to a new val.bin, the token stream's rate, and a huge corpus at rest."""

import itertools
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil

from shardfeed import Client
from tests.benchmarks.measuring import medians, show
from tests.benchmarks.workloads import shard_bytes
from tests.support.daemon import Daemon
from tests.support.root import Root

_seeds = itertools.count(1_000_000)


def landing(folder, options):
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


def tokens(folder, options):
    root = _root(folder / "tokens", ["train.bin"], documents=200_000)
    path, steps = root / "tokenized" / "train.bin", 20_000

    def ours():
        with Client(root).tokens(1024, 8, epochs=None) as stream:
            next(stream)
            started = time.perf_counter()
            for batch in itertools.islice(stream, steps):
                batch["tokens"][0, 0]
            return steps / (time.perf_counter() - started)

    def sliced():
        """Kinder than nanoGPT: the map is made once, and inputs and targets are one slice."""
        data, random = np.memmap(path, np.uint16, "r"), np.random.default_rng(0)
        started = time.perf_counter()
        for _ in range(steps):
            starts = random.integers(len(data) - 1025, size=8)
            np.stack([data[at : at + 1025].astype(np.int64) for at in starts])[0, 0]
        return steps / (time.perf_counter() - started)

    with Daemon(root):
        rates = medians(options.runs, ours=ours, sliced=sliced)
    detail = f"{rates['ours']:,.0f} against {rates['sliced']:,.0f} batches/s"
    show("client.tokens / memmap slices", rates["ours"] / rates["sliced"], detail, at_least=1)


def corpus(folder, options):
    """10,000 sparse shards of 100 million tokens each."""
    root = Root(folder / "corpus").configure(val={"docs_per_source": 2, "group_by": "^(.+?)__"})
    for number in range(10_000):
        with open(root / "tokenized" / f"part{number % 10}__{number:05}.bin", "wb") as file:
            file.write(data := shard_bytes(number, 4, mean_length=100))
            file.seek(200_000_000 - len(data))
            file.write(data)
    os.sync()
    started = time.perf_counter()
    with Daemon(root) as daemon:
        show("A trillion tokens: seconds to survey the shards", time.perf_counter() - started)
        started = time.perf_counter()
        with Client(root).tokens(1024, 8) as stream:
            next(stream)
            show("A trillion tokens: seconds to the first batch", time.perf_counter() - started)
        time.sleep(5)
        supervisor = psutil.Process(daemon.process.pid)

        def cpu_seconds():
            return sum(sum(one.cpu_times()[:4]) for one in [supervisor, *supervisor.children()])

        before = cpu_seconds()
        time.sleep(60)
        show("Idle over 10,000 shards, % of one core", (cpu_seconds() - before) / 0.6, at_most=2)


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

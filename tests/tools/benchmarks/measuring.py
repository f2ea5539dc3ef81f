"""Running contenders, and printing figures beside their targets."""

import json
import os
import statistics
import subprocess
import sys
import time
from contextlib import suppress

import psutil

from tests.support.daemon import memory_of
from tests.support.repository import REPOSITORY


def launch(module, job, python=sys.executable):
    """Start a module of this package. It takes its job as JSON, and replies in lines of JSON."""
    command = [python, "-m", f"tests.tools.benchmarks.{module}", json.dumps(job, default=str)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    return subprocess.Popen(command, cwd=REPOSITORY, text=True, **pipes)


def reply_of(process):
    line = process.stdout.readline()
    assert line, f"{process.args} ended with no reply"
    return json.loads(line)


def consume(loader, target, since=None, python=sys.executable, **job):
    """One consumer's result. `first_batch` counts from its launch, or from `since`."""
    since = since or time.time()
    with launch(
        "consumer", {"loader": loader, "target": target, "epochs": 2, **job}, python
    ) as one:
        result = reply_of(one)
    return {**result, "first_batch": result["first_batch"] - since}


def total_rate(trainers, target, epochs):
    """Samples a second of several consumers that start together."""
    job = {"loader": "shardfeed", "target": target, "epochs": epochs, "together": True}
    processes = [launch("consumer", {**job, "seed": seed}) for seed in range(trainers)]
    for process in processes:
        reply_of(process)
    for process in processes:
        process.stdin.close()
    results = [reply_of(process) for process in processes]
    for process in processes:
        process.wait()
    seconds = max(one["ended"] for one in results) - min(one["started"] for one in results)
    return sum(one["samples"] for one in results) / seconds


def cpu_seconds(daemon):
    """Of all its processes, those that have ended included."""
    supervisor = psutil.Process(daemon.process.pid)
    return sum(sum(one.cpu_times()[:4]) for one in [supervisor, *supervisor.children()])


def cost_of(command, **options):
    """A command's seconds, its CPU seconds with its children's, and the peak memory of its largest child.

    That memory is all that was resident, so it is no less than the private part ever was.
    """
    started, before, peak = time.perf_counter(), os.times(), 0
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, **quiet, **options) as process:
        while process.poll() is None:
            with suppress(psutil.Error, OSError):
                children = psutil.Process(process.pid).children(recursive=True)
                peak = max([peak, *(memory_of(child.pid, "VmHWM") for child in children)])
            time.sleep(0.05)
    assert process.returncode == 0, command
    cpu = sum(os.times()[2:4]) - sum(before[2:4])
    return {"seconds": time.perf_counter() - started, "cpu": cpu, "memory": peak}


def turns(runs, **measures):
    """Every result of each measure. The measures take turns."""
    rounds = [{name: measure() for name, measure in measures.items()} for _ in range(runs)]
    return {name: [one[name] for one in rounds] for name in measures}


def medians(runs, **measures):
    """The median of each measure's turns, or of each of its fields."""
    return {name: _median(values) for name, values in turns(runs, **measures).items()}


def _median(values):
    if isinstance(values[0], dict):
        return {key: _median([value[key] for value in values]) for key in values[0]}
    return statistics.median(values)


def show(measure, value, detail="", at_least=None, at_most=None):
    verdict = ""
    if at_least is not None:
        verdict = f"target {at_least:g} or more: {'met' if value >= at_least else 'MISSED'}"
    if at_most is not None:
        verdict = f"target {at_most:g} or less: {'met' if value <= at_most else 'MISSED'}"
    print(f"{measure:<58}{value:>9.3f}  {verdict:<28}{detail}", flush=True)

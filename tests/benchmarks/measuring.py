"""Running consumers, and printing figures beside their targets."""

import json
import statistics
import subprocess
import sys
import time
from pathlib import Path

CONSUMER = [sys.executable, "-P", str(Path(__file__).with_name("consumer.py"))]


def consume(loader, target, since=None, **job):
    """One consumer's result. `first_batch` counts from its launch, or from `since`."""
    job = {"loader": loader, "target": str(target), "epochs": 2, **job}
    since = since or time.time()
    output = subprocess.run([*CONSUMER, json.dumps(job)], stdout=subprocess.PIPE, check=True).stdout
    result = json.loads(output.splitlines()[-1])
    return {**result, "first_batch": result["first_batch"] - since}


def total_rate(trainers, target, epochs):
    """Samples a second of several consumers that start together."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    job = {"loader": "shardfeed", "target": str(target), "epochs": epochs, "together": True}
    processes = [
        subprocess.Popen([*CONSUMER, json.dumps({**job, "seed": seed})], **pipes)
        for seed in range(trainers)
    ]
    for process in processes:
        process.stdout.readline()
    for process in processes:
        process.stdin.close()
    results = [json.loads(process.stdout.read()) for process in processes]
    for process in processes:
        process.wait()
    seconds = max(one["ended"] for one in results) - min(one["started"] for one in results)
    return sum(one["samples"] for one in results) / seconds


def medians(runs, **measures):
    """The median of each measure, or of each of its fields. The measures take turns."""
    rounds = [{name: measure() for name, measure in measures.items()} for _ in range(runs)]
    return {name: _median([one[name] for one in rounds]) for name in measures}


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

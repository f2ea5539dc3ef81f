"""Calibration batches: against the original loader, grain, and the limits."""

import os
import shutil
import time

import numpy as np

from shardfeed import Client
from shardfeed.protocol.stamp import stamp_at
from shardfeed.protocol.streams.calibration.snapshot import CalibrationFile
from tests.benchmarks import limits
from tests.benchmarks.consumer import BATCH_TOKENS
from tests.benchmarks.measuring import consume, medians, show, total_rate
from tests.benchmarks.workloads import write_set
from tests.support.daemon import Daemon, free_port, shardfeed
from tests.support.root import Root

STEP_SECONDS = 0.05


def run(folder, options):
    root = Root(folder / "data")  # the original loader reads ./data
    write_set(root, options.samples)
    tcp, curve_port = f"tcp://127.0.0.1:{free_port()}", free_port()
    root.configure(server={"bind": [tcp]})
    cold = medians(options.runs, first=lambda: _from_raw_files(root))["first"]
    with Daemon(root) as daemon:
        snapshot = root.stored("calibration")[0]
        _export_for_grain(snapshot, folder)
        like = consume("shardfeed", root)
        measures = {
            "same host": lambda: consume("shardfeed", root),
            "TCP": lambda: consume("shardfeed", tcp),
            "grain": lambda: consume("grain", folder),
            "plain copy": lambda: {"rate": limits.copy_rate(snapshot, like)},
            "bare ZeroMQ": lambda: {"rate": limits.zeromq_rate(like)},
        }
        if options.originals:
            measures["original"] = lambda: consume("original", root, originals=options.originals)
        results = medians(options.runs, **measures)
        _show_rates(results, cold)
        for way, target in (("same host", root), ("TCP", tcp)):
            rates = medians(
                options.runs,
                one=lambda target=target: total_rate(1, target, 8),
                eight=lambda target=target: total_rate(8, target, 2),
            )
            detail = f"{rates['eight']:,.0f} against {rates['one']:,.0f}"
            show(
                f"Eight trainers / one, {way}", rates["eight"] / rates["one"], detail, at_least=0.9
            )
        for seed, (way, target) in enumerate((("same host", root), ("TCP", tcp)), 1):
            wait = _longest_wait(daemon, target, options.samples, seed)
            detail = f"{wait * 1000:.1f} ms"
            show(f"Longest wait / one step, {way}", wait / STEP_SECONDS, detail, at_most=1)
        results["CURVE"] = _over_curve(daemon, f"tcp://127.0.0.1:{curve_port}", options.runs)
        rate = results["CURVE"]["rate"]
        show("Rate with CURVE / plain TCP", rate / results["TCP"]["rate"], f"{rate:,.0f} samples/s")
    return {name: result["rate"] for name, result in results.items()}


def _show_rates(results, cold):
    for name, result in results.items():
        print(f"  {name}: {result['rate']:,.0f} samples/s")
    local, tcp = results["same host"], results["TCP"]
    if original := results.get("original"):
        show("Rate, same host / original", local["rate"] / original["rate"], at_least=12)
        show("Rate, TCP / original", tcp["rate"] / original["rate"], at_least=7)
        for name, ours, target in (
            ("daemon running", local["first_batch"], 15),
            ("raw files", cold, 2),
        ):
            detail = f"{ours:.2f} s against {original['first_batch']:.2f} s"
            show(
                f"First batch sooner, {name}",
                original["first_batch"] / ours,
                detail,
                at_least=target,
            )
        for way, ours in (("same host", local), ("TCP", tcp)):
            detail = f"{ours['memory'] / 1e6:.0f} MB against {original['memory'] / 1e6:.0f} MB"
            show(
                f"Private memory less, {way}",
                original["memory"] / ours["memory"],
                detail,
                at_least=15,
            )
    detail = f"the original: {original['fill']:.3f}" if original else ""
    show("Real tokens / (batches x batch_tokens)", local["fill"], detail, at_least=0.97)
    show("Rate, same host / grain", local["rate"] / results["grain"]["rate"])
    show("Rate, same host / plain copy", local["rate"] / results["plain copy"]["rate"])
    show("Rate, TCP / bare ZeroMQ", tcp["rate"] / results["bare ZeroMQ"]["rate"])


def _from_raw_files(root):
    shutil.rmtree(root / ".shardfeed", ignore_errors=True)
    os.sync()
    since, daemon = time.time(), Daemon(root).launch()
    try:
        return consume("shardfeed", root, since, epochs=1)["first_batch"]
    finally:
        daemon.stop()


def _export_for_grain(snapshot, folder):
    file = CalibrationFile(str(snapshot), stamp_at(snapshot))
    queries, documents = np.split(file.embeddings, 2)
    arrays = {
        "tokens": file.tokens,
        "starts": file.starts,
        "queries": queries,
        "documents": documents,
    }
    for name, array in arrays.items():
        np.save(folder / name, array)
    os.sync()


def _longest_wait(daemon, target, samples, seed):
    """Take paced steps while the set is rebuilt, until an epoch on the new snapshot has begun.

    The trainer is one rank of 64, so that epochs end often, and it pins each of them.
    """
    write_set(Root(daemon.root / "next"), samples, seed=seed)
    stream = Client(target).calibration(
        "v6", BATCH_TOKENS, epochs=None, rank=0, world_size=64, run=f"pace-{seed}"
    )
    first = next(stream).info
    for file in (daemon.root / "next").glob("*v6*"):
        os.replace(file, daemon.root / file.name)
    longest, steps_on_new = 0, 0
    while steps_on_new < 40:
        time.sleep(STEP_SECONDS)
        asked = time.perf_counter()
        batch = next(stream)
        longest = max(longest, time.perf_counter() - asked)
        steps_on_new += batch.info.snapshot != first.snapshot
    stream.close()
    return longest


def _over_curve(daemon, endpoint, runs):
    root = daemon.root
    for name in ("server", "allowed/client"):
        shardfeed("keygen", root / name)
    server = {
        "secret_key": "server.key_secret",
        "allowed_keys": "allowed",
        "curve_on_loopback": True,
    }
    root.configure(server={"bind": [endpoint], **server})
    daemon.reload()
    keys = {
        "server_key": str(root / "server.key"),
        "secret_key": str(root / "allowed/client.key_secret"),
    }
    return medians(runs, curve=lambda: consume("shardfeed", endpoint, keys=keys))["curve"]

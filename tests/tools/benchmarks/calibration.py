"""Warm calibration batches: against the original loader, a release, grain and the limits."""

import os
import shutil
import time

import numpy as np

from tests.support.daemon import Daemon, shardfeed
from tests.support.root import Root
from tests.tools.benchmarks import limits
from tests.tools.benchmarks.measuring import consume, medians, show
from tests.tools.benchmarks.page_cache import make_warm
from tests.tools.benchmarks.ways import OURS, daemons, ways_to
from tests.tools.benchmarks.workloads import DIM, bind_tcp, write_set

AGAINST_ORIGINAL = {"same host": 16, "TCP": 8}


def run(folder, options):
    return {"Calibration samples, warm": _rates(folder / "set", options.samples // 2, options)}


def _rates(folder, samples, options):
    print(f"  {samples:,} samples", flush=True)
    root = Root(folder / "data")  # the original loader reads ./data
    write_set(root, samples)
    ways = ways_to(root, options.release)
    from_raw = medians(options.runs, first=lambda: _from_raw_files(root))["first"]
    with daemons(ways) as daemon:
        measures = {
            name: _warmed(way.root.stored("calibration"), way.consume) for name, way in ways.items()
        }
        results = medians(options.runs, **measures, **_others(root, options.originals))
        results["CURVE"] = _over_curve(daemon, options.runs)
    shutil.rmtree(folder)

    rates = {name: result["rate"] for name, result in results.items()}
    for name, rate in rates.items():
        print(f"  {name}: {rate:,.0f} samples/s")
    if options.originals:
        _show_against_original(results, from_raw)
    if options.release:
        for way in OURS:
            _show_against_released(way, results[way], results[f"released, {way}"])
    show("Real tokens / (batches x batch_tokens)", results["same host"]["fill"], at_least=0.97)
    for ours, other in (
        ("same host", "grain"),
        ("same host", "plain copy"),
        ("TCP", "bare ZeroMQ"),
        ("CURVE", "TCP"),
    ):
        show(f"Rate, {ours} / {other}", rates[ours] / rates[other])
    return rates


def _warmed(files, measure):
    def turn():
        make_warm(files)
        return measure()

    return turn


def _others(root, originals):
    arrays = root.path.parent / "grain"
    _export_for_grain(root, arrays)
    copied = arrays / "queries.npy"
    like = consume("shardfeed", root)
    measures = {
        "grain": _warmed(list(arrays.iterdir()), lambda: consume("grain", arrays)),
        "plain copy": _warmed([copied], lambda: {"rate": limits.copy_rate(copied, like)}),
        "bare ZeroMQ": lambda: {"rate": limits.zeromq_rate(like)},
    }
    if originals:
        inputs = list(root.path.glob("*v6*"))
        measures["original"] = _warmed(
            inputs, lambda: consume("original", root, originals=originals)
        )
    return measures


def _show_against_original(results, from_raw):
    original = results["original"]
    for way, target in AGAINST_ORIGINAL.items():
        show(f"Rate, {way} / original", results[way]["rate"] / original["rate"], at_least=target)
    theirs = original["first_batch"]
    for start, ours, target in (
        ("daemon running", results["same host"]["first_batch"], 15),
        ("raw files", from_raw, 2),
    ):
        detail = f"{ours:.2f} s against {theirs:.2f} s"
        show(f"First batch sooner than original, {start}", theirs / ours, detail, at_least=target)
    for way in OURS:
        ours, theirs = results[way]["memory"], original["memory"]
        detail = f"{ours / 1e6:.0f} MB against {theirs / 1e6:.0f} MB"
        show(f"Private memory less than original, {way}", theirs / ours, detail, at_least=15)
    show("The original's real tokens / (batches x batch_tokens)", original["fill"])


def _show_against_released(way, ours, theirs):
    for name, field, scale, unit, target in (
        ("Rate", "rate", 1e-3, "thousand samples/s", {"at_least": 1}),
        ("Trainer's private memory", "memory", 1e-6, "MB", {"at_most": 1}),
        ("Time to the first batch", "first_batch", 1e3, "ms", {"at_most": 1}),
        ("Use of the budget", "fill", 100, "%", {"at_least": 1}),
    ):
        detail = f"{ours[field] * scale:,.1f} against {theirs[field] * scale:,.1f} {unit}"
        show(f"{name} / released, {way}", ours[field] / theirs[field], detail, **target)


def _from_raw_files(root):
    shutil.rmtree(root / ".shardfeed", ignore_errors=True)
    os.sync()
    since, daemon = time.time(), Daemon(root).launch()
    try:
        return consume("shardfeed", root, since, epochs=1)["first_batch"]
    finally:
        daemon.stop()


def _export_for_grain(root, folder):
    """The set as plain arrays, with the embeddings already cut and at unit length, as ours are."""
    folder.mkdir()
    with open(root / "v6_tokenize.txt") as text:
        lines = [np.fromstring(line, np.int32, sep=" ")[1:] for line in text]
    np.save(folder / "tokens", np.concatenate(lines))
    np.save(folder / "starts", np.cumsum([0, *map(len, lines)]))
    for name, role in (("queries", "q"), ("documents", "d")):
        rows = np.load(root / f"cal_v6_{role}.npz")["embeddings"][:, :DIM]
        np.save(folder / name, rows / np.linalg.norm(rows, axis=1, keepdims=True))
    os.sync()


def _over_curve(daemon, runs):
    root = daemon.root
    for name in ("server", "allowed/client"):
        shardfeed("keygen", root / name)
    server = {"secret_key": "server.key_secret", "allowed_keys": "allowed"}
    endpoint = bind_tcp(root.configure(server=server))
    daemon.reload()
    keys = {
        "server_key": str(root / "server.key"),
        "secret_key": str(root / "allowed/client.key_secret"),
    }
    turn = _warmed(root.stored("calibration"), lambda: consume("shardfeed", endpoint, keys=keys))
    return medians(runs, curve=turn)["curve"]

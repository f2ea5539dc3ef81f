"""`python -m tests.benchmarks`: ratios measured side by side, as medians of several runs. Linux only."""

import argparse
import os
import tempfile
from pathlib import Path

from tests.benchmarks import calibration, scaling, shards

PARTS = {
    "calibration": calibration.run,
    "landing": shards.landing,
    "tokens": shards.tokens,
    "corpus": shards.corpus,
    "scaling": scaling.run,
}


def draw(rates, path):
    from matplotlib.figure import Figure

    ours = {
        "same host": "shardfeed, same host",
        "TCP": "shardfeed, TCP",
        "CURVE": "shardfeed, CURVE",
    }
    limits = {"plain copy": "limit: plain copy", "bare ZeroMQ": "limit: bare ZeroMQ"}
    names = sorted(rates, key=rates.get)
    colours = ["#1f6fb2" if n in ours else "#c9ced4" if n in limits else "#6b7580" for n in names]
    figure = Figure(figsize=(7, 3), layout="constrained")
    axes = figure.subplots()
    labels = [{**ours, **limits}.get(name, name) for name in names]
    bars = axes.barh(labels, [rates[name] / 1000 for name in names], color=colours)
    axes.bar_label(bars, fmt="{:,.0f}", padding=3)
    axes.set_xlabel("Thousands of samples a second")
    axes.margins(x=0.1)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.benchmarks", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument(
        "--originals", type=os.path.abspath, help="the folder of the original scripts"
    )
    parser.add_argument("--samples", type=int, default=200_000)
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--chart", help="draw the calibration rates into this image")
    options = parser.parse_args()
    for name in options.only:
        print(f"== {name}", flush=True)
        with tempfile.TemporaryDirectory(prefix="shardfeed-benchmark-") as folder:
            rates = PARTS[name](Path(folder), options)
        if name == "calibration" and options.chart:
            draw(rates, options.chart)


main()

"""The benchmarks: ratios measured side by side, as medians of several runs. They need Linux."""

import argparse
import compileall
import os
import tempfile
import time
from pathlib import Path

from tests.support.repository import REPOSITORY
from tests.tools.benchmarks import (
    calibration,
    chart,
    cold_calibration,
    corpus,
    encoder,
    index,
    landing,
    mixing,
    packing,
    parts,
    ranks,
    scaling,
    sharing,
    text,
    tokens,
    wait,
)

PARTS = {
    "calibration": calibration.run,
    "cold-calibration": cold_calibration.run,
    "tokens": tokens.run,
    "mixing": mixing.run,
    "index": index.run,
    "packing": packing.run,
    "text": text.run,
    "parts": parts.run,
    "ranks": ranks.run,
    "landing": landing.run,
    "wait": wait.run,
    "encoder": encoder.run,
    "sharing": sharing.run,
    "corpus": corpus.run,
    "scaling": scaling.run,
}
"""Each takes an empty folder and the options, and may return panels for the chart."""
ON_REQUEST = "sharing", "corpus", "scaling"
CHARTED = "calibration", "cold-calibration", "tokens"


def parse_options():
    parser = argparse.ArgumentParser(prog="python -m tests.tools.benchmarks", description=__doc__)
    add = parser.add_argument
    add(
        "--only",
        nargs="+",
        choices=PARTS,
        default=[name for name in PARTS if name not in ON_REQUEST],
        metavar="PART",
        help=f"of {', '.join(PARTS)}; by default, all but {', '.join(ON_REQUEST)}",
    )
    add("--originals", type=os.path.abspath, help="the folder of the original scripts")
    add("--release", type=os.path.abspath, help="the Python of an environment with a release")
    add("--newest-tokenizers", type=os.path.abspath, help="a folder that pip installed it into")
    add(
        "--samples",
        type=int,
        default=200_000,
        help="in a calibration set; the part calibration takes half",
    )
    add("--shards", type=int, default=16, help="of 200 MB each, in the part tokens")
    add(
        "--ranks",
        type=int,
        default=512,
        choices=[2**n for n in range(4, 13)],
        help="in a large job",
    )
    add("--runs", type=int, default=3, help="the turns behind each median")
    add("--chart", help="draw the rates into this image")
    options = parser.parse_args()
    if options.chart and not set(CHARTED) & set(options.only):
        parser.error(f"--chart needs one of the parts {', '.join(CHARTED)}")
    return options


def main():
    options, panels = parse_options(), {}
    # An installed package has its bytecode. Without that, each first batch would wait for a compiler.
    for part in ("clients", "daemon", "protocol"):
        compileall.compile_dir(REPOSITORY / part, quiet=1)
    for name in options.only:
        print(f"== {name}", flush=True)
        started = time.monotonic()
        with tempfile.TemporaryDirectory(prefix="shardfeed-benchmark-") as folder:
            panels |= PARTS[name](Path(folder), options) or {}
        print(f"  {name} took {time.monotonic() - started:.0f} s", flush=True)
    if options.chart:
        chart.draw(panels, options.chart)


main()

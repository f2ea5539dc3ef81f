"""`python -m tests.tools.encoder`: the long runs of the C reader. The tests include a short one of each."""

import argparse
import sys
import tempfile
from pathlib import Path

from tests.encoder import pipelines
from tests.encoder.agreement import mismatches
from tests.support.c_reader import CReader
from tests.tools.encoder.fuzzing import fuzz


def compare(options):
    failed = False
    for name in options.only:
        reader, tokenizer = CReader(pipelines.encoder_file(name)), pipelines.loaded(name).backend
        wrong = list(mismatches(reader, tokenizer, options.seed, options.texts))
        shortest = f", such as {min(wrong, key=len)!a}" if wrong else ""
        print(f"{name}: {len(wrong):,} mismatches in {options.texts:,} texts{shortest}", flush=True)
        failed = failed or bool(wrong)
    sys.exit(failed)


def fuzz_for_long(options):
    with tempfile.TemporaryDirectory(prefix="shardfeed-fuzz-") as folder:
        counts = fuzz(Path(folder), options.seed, 1 << 30, round(60 * options.minutes))
    print(
        "No fault: {opened:,} files opened, {refused:,} refused, {texts:,} texts".format(**counts)
    )


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.tools.encoder", description=__doc__)
    commands = parser.add_subparsers(required=True)
    comparing = commands.add_parser("compare", help="with the tokenizer, for each pipeline")
    comparing.add_argument("--texts", type=int, default=100_000)
    comparing.add_argument("--only", nargs="+", choices=pipelines.NAMES, default=pipelines.NAMES)
    fuzzing = commands.add_parser("fuzz", help="under the sanitizers")
    fuzzing.add_argument("--minutes", type=float, default=30)
    for command, run in (comparing, compare), (fuzzing, fuzz_for_long):
        command.add_argument("--seed", type=int, default=1)
        command.set_defaults(run=run)
    options = parser.parse_args()
    options.run(options)


main()

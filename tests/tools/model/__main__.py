"""The model-based test, for as long as you like.

python -m tests.tools.model --minutes 30 --seed 1
python -m tests.tools.model --replay FILE    # the lines of JSON that a failure printed
"""

import argparse
import itertools
import json
import logging
import sys
import tempfile
import time
import traceback
from pathlib import Path

from tests.tools.model.histories import history
from tests.tools.model.hosts import Hosts
from tests.tools.model.replay import replay, shrink


def search_for(hosts, minutes, first_seed):
    deadline = time.monotonic() + minutes * 60
    for seed in itertools.count(first_seed):
        steps = history(seed)
        print(f"Seed {seed}: {len(steps)} steps", file=sys.stderr, flush=True)
        failure = replay(hosts, steps)
        if failure or time.monotonic() > deadline:
            break
    return failure


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--seed", type=int, default=1, help="the first of the seeds that are tried")
    parser.add_argument("--shrink-seconds", type=float, default=120)
    parser.add_argument("--replay", type=Path, metavar="FILE")
    options = parser.parse_args()
    logging.getLogger("shardfeed").addHandler(logging.NullHandler())
    with tempfile.TemporaryDirectory() as folder, Hosts(Path(folder)) as hosts:
        if options.replay:
            lines = options.replay.read_text().splitlines()
            failure = replay(hosts, [json.loads(line) for line in lines if line.startswith("{")])
        else:
            failure = search_for(hosts, options.minutes, options.seed)
        if not failure:
            print("No fault was found.")
            return 0
        traceback.print_exception(failure.error)
        print(f"It failed at step {len(failure.steps)}.", file=sys.stderr)
        print(shrink(hosts, failure, options.shrink_seconds))
        return 1


if __name__ == "__main__":
    sys.exit(main())

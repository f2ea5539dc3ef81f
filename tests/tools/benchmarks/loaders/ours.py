"""shardfeed, current or released, with its default settings.

Only it holds out validation tokens, notices a shard that changes, takes in new shards as it goes,
and has a position that resumes at any number of ranks. Its daemon has surveyed the files beforehand.
"""

from shardfeed import Client
from tests.tools.benchmarks.consumer import BATCH_TOKENS
from tests.tools.benchmarks.workloads import BATCH_SIZE, SEQ_LEN


def tokens(target, seed, batch_size=BATCH_SIZE, **more):
    with Client(target).tokens(SEQ_LEN, batch_size, seed=seed, epochs=None, **more) as stream:
        for batch in stream:
            yield batch["tokens"]


def calibration(target, seed):
    with Client(target).calibration("v6", BATCH_TOKENS, seed=seed, epochs=None) as stream:
        for batch in stream:
            yield batch["embedding"]

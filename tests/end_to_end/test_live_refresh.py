"""The whole product at once: two trainers run while all three kinds of input change."""

import json
import subprocess
import sys
from contextlib import ExitStack

import pytest

from tests.support import tokenizers
from tests.support.daemon import until
from tests.support.root import documents, val_of

pytestmark = pytest.mark.slow

TRAINERS = {
    "client": """
stream = Client(sys.argv[1]).calibration("v6", 500, epochs=None)
def epoch():
    first = stream.epoch
    while stream.epoch == first:
        yield next(stream)
""",
    "mlx": """
stream = get_cali_stream("v6", 500, target=sys.argv[1])
def epoch():
    stream.reset()
    return stream
""",
}
PROGRAM = """
import json, sys, time
from shardfeed import Client
from shardfeed.clients.mlx import get_cali_stream
{}
while True:
    seen = [index for batch in epoch() for index in time.sleep(0.01) or batch["idx"].tolist()]
    print(json.dumps(sorted(seen)), flush=True)
"""


def test_all_three_outputs_refresh_under_two_trainers(root, tcp, serve):
    pytest.importorskip("mlx.data")
    first = root.shard("a.bin", documents(1))
    tokenizers.save(root, tokenizers.byte_level())
    root.calibration(samples=200)
    daemon = serve(root)
    table = (root / "tokenizer.bpe.bin").read_bytes()
    with ExitStack() as stack:
        trainers = []
        for loader, target in zip(TRAINERS.values(), (tcp, root), strict=True):
            command = [sys.executable, "-P", "-c", PROGRAM.format(loader), target]
            trainers.append(stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE)))
            stack.callback(trainers[-1].kill)
            assert json.loads(trainers[-1].stdout.readline()) == list(range(200))

        second = root.shard("b.bin", documents(2))
        root.calibration(seed=1, samples=150)
        tokenizers.save(root, tokenizers.byte_level("quite other words"))

        for trainer in trainers:
            while (epoch := json.loads(trainer.stdout.readline())) != list(range(150)):
                assert epoch == list(range(200))
    until(
        lambda: (
            root.val == val_of(first, second) and (root / "tokenizer.bpe.bin").read_bytes() != table
        )
    )
    assert daemon.status()["pid"] == daemon.process.pid

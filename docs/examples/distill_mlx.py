"""Distil a small embedding model from calibration batches, in mlx.

    mlx.launch -n 2 python docs/examples/distill_mlx.py data

Kill it at any point and run it again: it ends with the same weights.
"""

import argparse
import hashlib
import json
import os
from pathlib import Path

import mlx.core as mx
from mlx import nn, optimizers
from mlx.utils import tree_flatten, tree_unflatten

from shardfeed import Client
from shardfeed.clients.mlx import to_mlx

BUCKETS, HIDDEN = 16_384, 64


class Student(nn.Module):
    """The mean of a text's token vectors, projected to the teacher's width."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.table = nn.Embedding(BUCKETS, HIDDEN)
        self.project = nn.Linear(HIDDEN, width)

    def __call__(self, tokens: mx.array, eos_pos: mx.array) -> mx.array:
        real = (mx.arange(tokens.shape[1]) <= eos_pos[:, None])[..., None]
        projected = self.project((self.table(tokens % BUCKETS) * real).sum(1) / real.sum(1))
        return projected / mx.linalg.norm(projected, axis=1, keepdims=True)


parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("target", help="a data root, or tcp://HOST:PORT")
parser.add_argument("--name", default="distill-mlx", help="of the run and of its checkpoint")
parser.add_argument("--set", default="teacher", help="the calibration set")
parser.add_argument("--epochs", type=int, default=5)
parser.add_argument("--batch-tokens", type=int, default=2000)
options = parser.parse_args()
checkpoint = Path(f"{options.name}.safetensors")

world = mx.distributed.init()
client = Client(options.target, autostart="://" not in options.target)
width = next(client.calibration(options.set, rank=0, world_size=1))["embedding"].shape[1]
stream = client.calibration(
    options.set,
    options.batch_tokens,
    epochs=options.epochs,
    rank=world.rank(),
    world_size=world.size(),
    run=options.name,
)

mx.random.seed(0)
model, optimizer = Student(width), optimizers.Adam(learning_rate=0.01)
if checkpoint.exists():
    arrays, metadata = mx.load(str(checkpoint), return_metadata=True)
    saved = tree_unflatten(list(arrays.items()))
    model.update(saved["model"])
    optimizer.state = saved["optimizer"]
    stream.load_state_dict(json.loads(metadata["data"]))


def weighted_loss(batch: dict[str, mx.array], weight: float) -> mx.array:
    predicted = model(batch["tokenized"], batch["eos_pos"])
    return (1 - (predicted * batch["embedding"]).sum(1)).mean() * weight


for batch in stream:
    # With the weight, the average over ranks is the mean over all the step's samples.
    loss, gradients = nn.value_and_grad(model, weighted_loss)(
        dict(to_mlx(batch)), batch.info.weight
    )
    optimizer.update(model, nn.average_gradients(gradients))
    loss = mx.distributed.all_sum(loss) / world.size()
    mx.eval(model.parameters(), optimizer.state, loss)
    if world.rank() == 0 and batch.info.step % 10 == 0:
        # The stream's state is the same on every rank, so one checkpoint serves all.
        arrays = dict(tree_flatten({"model": model.parameters(), "optimizer": optimizer.state}))
        temporary = f"{options.name}.tmp.safetensors"
        mx.save_safetensors(temporary, arrays, {"data": json.dumps(stream.state_dict())})
        os.replace(temporary, checkpoint)
        print(f"epoch {batch.info.epoch} step {batch.info.step} loss {loss.item():.4f}", flush=True)

if world.rank() == 0:
    weights = b"".join(bytes(array) for _, array in tree_flatten(model.parameters()))
    print("weights", hashlib.sha256(weights).hexdigest())

"""Distil a small embedding model from calibration batches, in torch.

    torchrun --standalone --nproc-per-node 2 docs/examples/distill_torch.py data

Kill it at any point and run it again: it ends with the same weights.
"""

import argparse
import hashlib
import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

from shardfeed import Client
from shardfeed.clients.torch import Loader

BUCKETS, HIDDEN = 16_384, 64


class Student(nn.Module):
    """The mean of a text's token vectors, projected to the teacher's width."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.table = nn.Embedding(BUCKETS, HIDDEN)
        self.project = nn.Linear(HIDDEN, width)

    def forward(self, tokens: torch.Tensor, eos_pos: torch.Tensor) -> torch.Tensor:
        real = (torch.arange(tokens.shape[1]) <= eos_pos[:, None])[..., None]
        mean = (self.table(tokens % BUCKETS) * real).sum(1) / real.sum(1)
        return nn.functional.normalize(self.project(mean), dim=1)


parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("target", help="a data root, or tcp://HOST:PORT")
parser.add_argument("--name", default="distill-torch", help="of the run and of its checkpoint")
parser.add_argument("--set", default="teacher", help="the calibration set")
parser.add_argument("--epochs", type=int, default=5)
parser.add_argument("--batch-tokens", type=int, default=2000)
options = parser.parse_args()
checkpoint = Path(f"{options.name}.pt")

dist.init_process_group("gloo")
rank, world_size = dist.get_rank(), dist.get_world_size()
client = Client(options.target, autostart="://" not in options.target)
width = next(client.calibration(options.set, rank=0, world_size=1))["embedding"].shape[1]
loader = Loader(
    client.calibration(
        options.set,
        options.batch_tokens,
        epochs=options.epochs,
        rank=rank,
        world_size=world_size,
        run=options.name,
    )
)

torch.manual_seed(0)
model = nn.parallel.DistributedDataParallel(Student(width))
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
parts = {"model": model, "optimizer": optimizer, "data": loader}
if checkpoint.exists():
    for name, state in torch.load(checkpoint).items():
        parts[name].load_state_dict(state)

for batch in loader:
    predicted = model(batch["tokenized"], batch["eos_pos"])
    loss = (1 - (predicted * batch["embedding"]).sum(1)).mean()
    optimizer.zero_grad()
    # DDP averages over ranks. The weight makes that the mean over all the step's samples.
    (loss * batch["weight"]).backward()
    optimizer.step()
    if rank == 0 and batch.info.step % 10 == 0:
        # The stream's state is the same on every rank, so one checkpoint serves all.
        torch.save({name: part.state_dict() for name, part in parts.items()}, f"{checkpoint}.tmp")
        os.replace(f"{checkpoint}.tmp", checkpoint)
        print(f"epoch {batch.info.epoch} step {batch.info.step} loss {loss.item():.4f}", flush=True)

if rank == 0:
    weights = b"".join(parameter.detach().numpy().tobytes() for parameter in model.parameters())
    print("weights", hashlib.sha256(weights).hexdigest())
dist.destroy_process_group()

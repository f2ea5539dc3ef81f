"""Train a tiny language model on `tokens` while a shard lands, with a validation loss for each source.

    python docs/examples/tiny_lm.py data --land /elsewhere/news__000.bin

After the first report it copies that shard into the root, as a tokenizing job would. The shard
joins the running epoch, and its source joins the validation. Needs torch.
"""

import argparse
import shutil
from collections import Counter
from pathlib import Path

import torch
from torch import nn

from shardfeed import Client
from shardfeed.clients.torch import Loader

SEQ_LEN, HIDDEN = 64, 32


class TinyModel(nn.Module):
    def __init__(self, vocabulary: int) -> None:
        super().__init__()
        self.table = nn.Embedding(vocabulary, HIDDEN)
        self.memory = nn.GRU(HIDDEN, HIDDEN, batch_first=True)
        self.head = nn.Linear(HIDDEN, vocabulary)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        """The loss at each target."""
        logits = self.head(self.memory(self.table(tokens[:, :-1]))[0])
        targets = tokens[:, 1:]
        losses = nn.functional.cross_entropy(
            logits.flatten(0, 1), targets.flatten(), reduction="none"
        )
        return losses.view_as(targets)


@torch.no_grad()
def validate(model: TinyModel, client: Client) -> str:
    """On the newest val.bin. Pass `run=` to keep to the first version instead."""
    losses, targets = Counter(), Counter()
    for batch in Loader(client.validation(SEQ_LEN, 8)):
        rows = zip(
            batch["source"], model(batch["tokens"]) * batch["mask"], batch["mask"], strict=True
        )
        for source, loss, mask in rows:
            losses[batch.info.sources[source]] += loss.sum().item()
            targets[batch.info.sources[source]] += mask.sum().item()
    return "  ".join(f"{name} {losses[name] / targets[name]:.3f}" for name in losses)


parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("root", type=Path)
parser.add_argument("--land", type=Path, help="a shard to copy into ROOT/tokenized during the run")
parser.add_argument("--steps", type=int, default=300)
parser.add_argument("--vocabulary", type=int, default=50_304)
options = parser.parse_args()

torch.manual_seed(0)
model = TinyModel(options.vocabulary)
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
with Client(options.root) as client:
    # New shards join after each round of 256 windows. A real run would keep the default.
    stream = client.tokens(SEQ_LEN, 8, refresh_windows=256, epochs=None)
    for step, batch in enumerate(Loader(stream)):
        if step % (options.steps // 3) == 0:
            print(
                f"step {step}  corpus {batch.info.snapshot[:8]}  {validate(model, client)}",
                flush=True,
            )
        if step == 0 and options.land:
            shutil.copy(options.land, options.root / "tokenized")
        if step == options.steps:
            break
        optimizer.zero_grad()
        model(batch["tokens"]).mean().backward()
        optimizer.step()

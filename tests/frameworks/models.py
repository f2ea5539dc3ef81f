"""Small models that record the rows that they train on, and losses that are worked out directly."""

from itertools import islice

import torch
from torch import nn

VOCABULARY, SAMPLES = 64, 41


class Bigram(nn.Module):
    """A model with large logits, so that wrong targets give a clearly different loss."""

    def __init__(self):
        super().__init__()
        weights = 3 * torch.randn(
            VOCABULARY, VOCABULARY, generator=torch.Generator().manual_seed(0)
        )
        self.table, self.rows = nn.Embedding.from_pretrained(weights, freeze=False), []

    def forward(self, input_ids):
        if self.training:
            self.rows += input_ids.tolist()
        return {"logits": self.table(input_ids)}


def losses(model, tokens):
    """Return the model's loss for each target of a batch's `tokens`."""
    tokens = torch.as_tensor(tokens).long()
    chances = model(tokens[:, :-1])["logits"].log_softmax(-1)
    return -chances.gather(-1, tokens[:, 1:, None])[..., 0]


@torch.no_grad()
def validation_loss(model, stream):
    model.eval()
    scored = [losses(model, batch["tokens"])[torch.as_tensor(batch["mask"])] for batch in stream]
    return torch.cat(scored).mean().item()


def rows_of(stream, batches=None):
    """Return the model's input rows in the next `batches` of a stream, or in all of them."""
    return [row[:-1] for batch in islice(stream, batches) for row in batch["tokens"].tolist()]


def same_weights(first, second):
    return first.keys() == second.keys() and all(first[k].equal(second[k]) for k in first)


class Tally(nn.Module):
    """A model with one weight for each calibration sample.

    After SGD at a rate of 1, that weight is what the sample has counted for.
    """

    def __init__(self):
        super().__init__()
        self.counts = nn.Parameter(torch.zeros(SAMPLES))

    def forward(self, idx):
        return {"loss": -self.counts[idx.long()].mean()}


def equal_counts(sets, ranks, lengths):
    """Return the weights that `Tally` must end with, if the optimizer's steps have `lengths` batches."""
    counts, batches = (
        torch.zeros(SAMPLES),
        zip(*(sets(rank=r, world_size=ranks) for r in range(ranks)), strict=True),
    )
    for length in lengths:
        step = [batch for on_ranks in islice(batches, length) for batch in on_ranks]
        samples = [idx for batch in step if batch.info.weight for idx in batch["idx"].tolist()]
        if not samples:
            break
        counts[samples] += 1 / len(samples)
    return counts


def llama():
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY, num_hidden_layers=1, initializer_range=0.5, **sizes
    )
    return transformers.LlamaForCausalLM(config)

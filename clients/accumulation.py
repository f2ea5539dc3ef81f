"""The weights of the batches whose gradients are accumulated into one optimizer step."""

from collections.abc import Sequence

import torch

from shardfeed.clients.batch import Batch


def weigh_step(batches: Sequence[Batch], rows: int, parts: int) -> None:
    """Set each batch's weight so that every row of the optimizer step counts equally.

    The step has `rows` rows on all ranks together. Its gradient is the sum of the weighted mean losses
    of all its batches, divided by `parts`: the ranks times the accumulated batches. A filler batch, which
    a rank gets when a step has too few samples for all, keeps its weight of 0.
    """
    for batch in batches:
        if batch.info.weight:
            weight = len(next(iter(batch.values()))) * parts / rows
            batch.info = batch.info._replace(weight=weight)
            batch["weight"] = torch.full_like(batch["weight"], weight)

"""The weights of the batches whose gradients are accumulated into one optimizer step."""

from collections.abc import Sequence

import torch

from shardfeed.clients.batch import Batch


def weigh_step(batches: Sequence[Batch], rows: int, accumulation: int, world_size: int) -> None:
    """Set each batch's weight so that every row of the optimizer step counts equally.

    If the rows are packed, every counted target does. The step has `rows` rows on all ranks together. Its
    gradient is the sum of the weighted mean losses of all its batches, divided by `accumulation` and by the
    ranks. A batch with nothing to count, as a rank gets when a step has too little for all, keeps its
    weight of 0.
    """
    positions = [batch.position for batch in batches]
    targets = sum([one.totals.targets for one in positions if one and one.totals])
    for batch, position in zip(batches, positions, strict=True):
        if not batch.info.weight:
            continue
        if position and position.totals:
            weight = position.weight * position.totals.targets * accumulation / targets
        else:
            weight = len(next(iter(batch.values()))) * accumulation * world_size / rows
        batch.info = batch.info._replace(weight=weight)
        batch["weight"] = torch.full_like(batch["weight"], weight)

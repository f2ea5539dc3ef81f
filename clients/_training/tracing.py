"""What a model computes within a subclass's `compute_loss`, seen so that two calls can be compared."""

import random
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import numpy as np
import torch

from shardfeed.clients._training.losses import count_of
from shardfeed.clients.batch import Batch


@contextmanager
def same_randomness(model: Any) -> Iterator[None]:
    """Puts the global generators back. So each pass draws alike, and the training's draws stay."""
    devices = {parameter.device for parameter in model.parameters()}
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.enter_context(torch.random.fork_rng([]))
        for device in devices:
            if hasattr(getattr(torch, device.type, None), "get_rng_state"):
                stack.enter_context(torch.random.fork_rng([device], device_type=device.type))
        yield


def outputs_within(compute_loss: Callable[..., Any], model: Any, probe: Batch) -> list[Any]:
    """What the model first returns to `compute_loss`, or else what its parts return, or else the loss.

    What came before an error counts, since `compute_loss` may need the gradients that a probe lacks.
    """
    items = count_of(probe["shift_labels"])

    def losses() -> list[Any]:
        with suppress(Exception):  # a real fault shows in the step itself
            return [compute_loss(model, probe.holding(probe), num_items_in_batch=items)]
        return []

    outputs: list[Any] = []
    with model.register_forward_hook(lambda _model, _inputs, output: outputs.append(output)):
        losses()
    if outputs:
        return outputs[:1]
    # Only now, since hooks within a compiled model would have it compiled again.
    with _states_of_parts(model, probe["input_ids"].shape) as states:
        loss = losses()
    return states or loss


@contextmanager
def _states_of_parts(model: Any, shape: torch.Size) -> Iterator[list[torch.Tensor]]:
    """Collects the logits or hidden states of each module that is not called by another."""
    states: list[torch.Tensor] = []
    depth = 0

    def enter(*_: Any) -> None:
        nonlocal depth
        depth += 1

    def leave(_module: Any, _inputs: Any, output: Any) -> None:
        nonlocal depth
        depth -= 1
        items = list(output.values()) if isinstance(output, Mapping) else output
        for one in items if isinstance(items, tuple | list) else [items]:
            if not depth and torch.is_tensor(one) and one.shape[:-1] == shape:
                states.append(one)
                return

    with ExitStack() as stack:
        for module in model.modules():
            if not isinstance(module, torch.jit.ScriptModule):  # these take no hooks
                stack.enter_context(module.register_forward_pre_hook(enter))
                stack.enter_context(module.register_forward_hook(leave))
        yield states

"""Trainings with accumulated batches, and the weights that they must end with."""

import os
from functools import partial

import lightning
import torch
from accelerate import Accelerator
from torch import distributed
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.functional import cross_entropy
from transformers import TrainingArguments

from shardfeed.clients.lightning import StreamDataModule
from shardfeed.clients.torch import Loader
from shardfeed.clients.transformers import StreamTrainer
from tests.frameworks.lit import QUIET
from tests.frameworks.models import Tally, llama, losses

ACCUMULATED, ROWS_PER_STEP, STEPS, RATE = 3, 12, 2, 0.1


def trained(model, train, folder, kind=StreamTrainer, rate=RATE, **args):
    """Train `model` by plain SGD under a trainer of the class `kind`, and return the trainer."""
    plain = {"optim": "sgd", "lr_scheduler_type": "constant", "max_grad_norm": 0}
    quiet = {"use_cpu": True, "disable_tqdm": True, "save_strategy": "no"}
    args = {"max_steps": STEPS, "gradient_accumulation_steps": ACCUMULATED, **args}
    args = TrainingArguments(folder, learning_rate=rate, **plain, **quiet, **args)
    trainer = kind(model=model, args=args, train_stream=train)
    trainer.train()
    return trainer


def penalties(logits):
    return 0.1 * logits.logsumexp(-1) ** 2


class AddsASum(StreamTrainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        loss, outputs = super().compute_loss(model, inputs, True, num_items_in_batch)
        return loss + penalties(outputs.logits).sum() / num_items_in_batch


class AddsAMean(StreamTrainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        loss, outputs = super().compute_loss(model, inputs, True, num_items_in_batch)
        return loss + penalties(outputs.logits).mean()


class SaysThatItScales(AddsASum):
    loss_is_scaled_for_ga = True


class CallsTheModel(StreamTrainer):
    """A loss that, like the Trainer's own, makes up for a count of targets that covers all ranks."""

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        outputs = model(**inputs, num_items_in_batch=num_items_in_batch)
        loss = outputs.loss + penalties(outputs.logits).sum() / num_items_in_batch
        return loss * (self.args.world_size if self.args.average_tokens_across_devices else 1)


WITH_A_TERM = AddsASum, AddsAMean, SaysThatItScales, CallsTheModel


def worked_out(client, with_term):
    """Return the weights that Llama ends with if each step is one batch, with no framework."""
    model, stream = llama(), client.tokens(8, ROWS_PER_STEP, run="r1")
    for _ in range(STEPS):
        tokens = torch.tensor(next(stream)["tokens"]).long()
        logits = model(tokens[:, :-1]).logits
        loss = cross_entropy(logits.transpose(1, 2), tokens[:, 1:])
        loss = loss + penalties(logits).mean() if with_term else loss
        gradients = torch.autograd.grad(loss, list(model.parameters()))
        for parameter, gradient in zip(model.parameters(), gradients, strict=True):
            parameter.data -= RATE * gradient
    return model.state_dict()


class TallyModule(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = Tally()

    def training_step(self, batch):
        assert batch["weight"].item() == torch.tensor(batch.info.weight).item()
        return self.net(batch["idx"])["loss"] * batch["weight"]

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1.0)


def tally_of_lightning(sets, **options):
    module = TallyModule()
    options = {"max_epochs": 1, "accumulate_grad_batches": ACCUMULATED, **QUIET, **options}
    lightning.Trainer(enable_checkpointing=False, **options).fit(module, StreamDataModule(sets))
    return module.net.counts.detach()


def tally_of_accelerate(stream):
    accelerator, model = Accelerator(cpu=True), Tally()
    parallel, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 1.0))
    for batches in Loader(stream).steps(ACCUMULATED):
        for batch in batches:
            accelerator.backward(parallel(batch["idx"])["loss"] * batch["weight"] / len(batches))
        optimizer.step()
        optimizer.zero_grad()
    return model.counts.detach()


def weights_of_fsdp2(stream):
    model, mesh = llama(), init_device_mesh("cpu", (distributed.get_world_size(),))
    for part in [*model.model.layers, model]:
        fully_shard(part, mesh=mesh)
    optimizer = torch.optim.SGD(model.parameters(), RATE)
    for _, batches in zip(range(STEPS), Loader(stream).steps(ACCUMULATED), strict=False):
        for batch in batches:
            (losses(model, batch["tokens"]).mean() * batch["weight"] / len(batches)).backward()
        optimizer.step()
        optimizer.zero_grad()
    return {name: sharded.full_tensor() for name, sharded in model.state_dict().items()}


def sets_with_filler(client, ranks):
    """Return a function that opens a calibration stream whose epoch ends with a short optimizer step.

    In that step, the last rank has one real batch and one of filler.
    """
    for batch_tokens in range(60, 400):
        sets = partial(client.calibration, "v6", batch_tokens, run="r1")
        with sets(rank=ranks - 1, world_size=ranks) as stream:
            batches = list(stream)
        if batches[-1].info.weight == 0 and len(batches) % ACCUMULATED == 2:
            return sets
    raise AssertionError("No budget ends the epoch so.")


def train_in_every_way(client, folder):
    """Run each training as one rank under torchrun, and return the weights by the training's name."""
    ranks = int(os.environ["WORLD_SIZE"])
    share = {"rank": int(os.environ["RANK"]), "world_size": ranks}
    sets = sets_with_filler(client, ranks)
    tokens = partial(client.tokens, 8, ROWS_PER_STEP // ACCUMULATED // ranks, run="r1")
    results = {"accelerate": tally_of_accelerate(sets(**share))}
    results["FSDP2"] = weights_of_fsdp2(tokens(**share))
    trainer = trained(Tally(), sets, folder, rate=1.0, max_steps=1000)
    results["transformers"] = trainer.model.counts.detach()
    results["metrics"] = trainer.state.log_history[-1] | trainer.evaluate(sets)
    for kind in WITH_A_TERM:
        results[kind.__name__] = trained(llama(), tokens, folder, kind).model.state_dict()
    results["lightning"] = tally_of_lightning(sets, strategy="ddp", devices=ranks)
    return results

"""One rank of a job under torchrun. Its arguments are TARGET FOLDER SCENARIO...

It runs each scenario in turn, and leaves the result in FOLDER/SCENARIO/RANK.pt. One launch runs many
scenarios because importing the frameworks takes far longer than any of them.
"""

import gc
import os
import sys
import time
from functools import partial
from pathlib import Path
from unittest import mock

import torch
from accelerate import Accelerator, DataLoaderConfiguration
from lightning import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader
from transformers import TrainingArguments

from shardfeed import Client, UsageError
from shardfeed.clients.lightning import StreamDataModule
from shardfeed.clients.torch import Loader, StreamDataset
from shardfeed.clients.transformers import StreamTrainer
from tests.frameworks.accumulating import train_in_every_way
from tests.frameworks.lit import QUIET, Module
from tests.frameworks.models import Bigram, losses

STEPS, ACCUMULATED, SAVE_EVERY = 6, 2, 2


def with_accelerate(model, train, val, checkpoints, step):
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=ACCUMULATED)
    share = {"rank": accelerator.process_index, "world_size": accelerator.num_processes}
    model, optimizer, loader, val_loader = accelerator.prepare(
        model,
        torch.optim.AdamW(model.parameters(), 0.05),
        Loader(train(**share)),
        Loader(val(**share)),
    )
    accelerator.register_for_checkpointing(loader)
    if step:
        accelerator.load_state(checkpoints / f"checkpoint-{step}")
    for batch in loader:
        with accelerator.accumulate(model):
            accelerator.backward(losses(model, batch["tokens"]).mean() * batch["weight"])
            optimizer.step()
            optimizer.zero_grad()
        step += accelerator.sync_gradients
        if accelerator.sync_gradients and step % SAVE_EVERY == 0:
            accelerator.save_state(checkpoints / f"checkpoint-{step}")
        if step == STEPS:
            break
    model.eval()
    with torch.no_grad():
        scored = torch.cat([losses(model, one["tokens"])[one["mask"]] for one in val_loader])
    total, count = accelerator.reduce(torch.tensor([scored.sum(), len(scored)]), "sum")
    return (total / count).item()


def with_transformers(model, train, val, checkpoints, step):
    args = TrainingArguments(
        checkpoints,
        use_cpu=True,
        learning_rate=0.05,
        max_steps=STEPS,
        gradient_accumulation_steps=ACCUMULATED,
        save_steps=SAVE_EVERY,
        eval_strategy="steps",
        eval_steps=3,
        disable_tqdm=True,
    )
    trainer = StreamTrainer(model=model, args=args, train_stream=train, eval_stream=val)
    trainer.train(resume_from_checkpoint=str(checkpoints / f"checkpoint-{step}") if step else None)
    return trainer.evaluate()["eval_loss"]


def with_lightning(model, train, val, checkpoints, step):
    module, devices = Module(), int(os.environ["LOCAL_WORLD_SIZE"])
    module.net = model
    trainer = Trainer(
        max_steps=STEPS,
        accumulate_grad_batches=ACCUMULATED,
        val_check_interval=3 * ACCUMULATED,
        strategy="ddp",
        devices=devices,
        num_nodes=int(os.environ["WORLD_SIZE"]) // devices,
        callbacks=ModelCheckpoint(checkpoints, every_n_train_steps=SAVE_EVERY, save_top_k=-1),
        **QUIET,
    )
    checkpoint = checkpoints / f"epoch=0-step={step}.ckpt" if step else None
    trainer.fit(module, StreamDataModule(train, val), ckpt_path=checkpoint)
    return trainer.callback_metrics["val_loss"].item()


# Lightning comes first, so that it sets up the process group itself, as it does when it runs alone.
FRAMEWORKS = {
    "lightning": with_lightning,
    "accelerate": with_accelerate,
    "transformers": with_transformers,
}


def train_under(framework, client, folder):
    """Train to step 6, and return the rows that reached the model, its weights and the validation loss.

    A step has two batches, and every second step is saved in `folder`. With $RESUME_AT, the training
    resumes from that step's checkpoint there. With $HANG_AT, it waits to be killed after that many
    batches.
    """
    model = Bigram()

    def hang(*_):
        if len(model.rows) == 2 * int(os.environ.get("HANG_AT", -1)) and model.training:
            (folder / "hanging").touch()
            time.sleep(600)

    model.register_forward_pre_hook(hang)
    train = partial(client.tokens, 8, 2, refresh_windows=20, epochs=None, run="r1")
    val = partial(client.validation, 8, 3, run="r1")
    step = int(os.environ.get("RESUME_AT", 0))
    loss = FRAMEWORKS[framework](model, train, val, folder / "checkpoints", step)
    return {"rows": model.rows, "weights": model.state_dict(), "loss": loss}


def shard_twice(client, _folder):
    """Have accelerate shard one rank's dataset again, in both of its ways, and return the errors."""
    errors = []
    for dispatch in (True, False):
        config = DataLoaderConfiguration(dispatch_batches=dispatch)
        accelerator = Accelerator(cpu=True, dataloader_config=config)
        stream = client.tokens(8, 2, rank=accelerator.process_index, world_size=2, run="r1")
        try:
            next(iter(accelerator.prepare(DataLoader(StreamDataset(stream), batch_size=1))))
        except UsageError as error:
            errors.append(str(error))
    return errors


def forget_the_rank(client, _folder):
    """Open a stream with no rank, where only the process group shows others, and return the error."""
    with mock.patch.dict(os.environ):
        del os.environ["WORLD_SIZE"]
        try:
            client.tokens()
        except UsageError as error:
            return str(error)
    return None


SCENARIOS = {
    **{framework: partial(train_under, framework) for framework in FRAMEWORKS},
    "accumulation": train_in_every_way,
    "sharded_twice": shard_twice,
    "forgotten_rank": forget_the_rank,
}


def main(target, folder, *scenarios):
    gc.freeze()  # each training collects garbage, which need not visit the frameworks' own objects
    for name in scenarios:
        own_folder = Path(folder, name)
        own_folder.mkdir(exist_ok=True)
        result = SCENARIOS[name](Client(target), own_folder)
        torch.save(result, own_folder / f"{os.environ['RANK']}.pt")
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])

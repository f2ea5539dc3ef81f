"""One rank of a job under torchrun: FRAMEWORK TARGET FOLDER CHECKPOINTS [STEP].

It trains to step 6, from the checkpoint of STEP in CHECKPOINTS if that is given, with two batches
to a step, and saves every second step. In FOLDER it leaves what reached the model, the weights, and
the validation loss. With $HANG_AT it waits to be killed once it has trained on that many batches.
"""

import os
import sys
import time
from functools import partial
from pathlib import Path

import torch

from shardfeed import Client
from shardfeed.clients.torch import Loader
from tests.frameworks.models import Bigram, losses

STEPS, ACCUMULATED, SAVE_EVERY = 6, 2, 2


def with_accelerate(model, train, val, checkpoints, step):
    from accelerate import Accelerator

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
    from transformers import TrainingArguments

    from shardfeed.clients.transformers import StreamTrainer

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
    from lightning import Trainer
    from lightning.pytorch.callbacks import ModelCheckpoint

    from shardfeed.clients.lightning import StreamDataModule
    from tests.frameworks.lit import QUIET, Module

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


def main(framework, target, folder, checkpoints, step="0"):
    rank, client, model = os.environ["RANK"], Client(target), Bigram()

    def hang(*_):
        if len(model.rows) == 2 * int(os.environ.get("HANG_AT", -1)) and model.training:
            Path(folder, "hanging").write_text(str(os.getpid()))
            time.sleep(600)

    model.register_forward_pre_hook(hang)
    train = partial(client.tokens, 8, 2, refresh_windows=20, epochs=None, run="r1")
    val = partial(client.validation, 8, 3, run="r1")
    loss = globals()[f"with_{framework}"](model, train, val, Path(checkpoints), int(step))
    result = {"rows": model.rows, "weights": model.state_dict(), "loss": loss}
    torch.save(result, Path(folder, f"{rank}.pt"))
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])

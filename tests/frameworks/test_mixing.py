"""`documents`, the loss for each source, and `allow`, in the frameworks."""

from functools import partial

import pytest

from shardfeed import StateError, cu_seqlens

pytest.importorskip("accelerate")

import torch
import torch.distributed.checkpoint as dcp
from transformers import TrainingArguments

from shardfeed.clients._training.packing import Packing
from shardfeed.clients.torch import Loader
from shardfeed.clients.transformers import StreamTrainer
from tests.frameworks.models import Bigram, llama, losses, rows_of

pytestmark = pytest.mark.slow

MIX = {"0.bin": 1, "1.bin": 3}


def trainer_of(model, folder, steps=2, **streams):
    args = TrainingArguments(folder, use_cpu=True, max_steps=steps, save_steps=2, disable_tqdm=True)
    return StreamTrainer(model=model, args=args, **streams)


@pytest.mark.parametrize("documents", [True, False])
def test_changing_one_document_leaves_the_next_ones_logits_alone(streams, tmp_path, documents):
    train = partial(streams.client.tokens, 48, 2, documents=documents, mix=MIX, epochs=None)
    trainer = trainer_of(llama(), tmp_path, train_stream=train)
    inputs = next(iter(trainer.get_train_dataloader()))
    second = 1 + inputs["input_ids"][0].tolist().index(4)
    _, before = trainer.compute_loss(trainer.model, inputs, return_outputs=True)
    inputs["input_ids"][0, :second] = 9
    _, after = trainer.compute_loss(trainer.model, inputs, return_outputs=True)
    assert not torch.allclose(before.logits[0, :second], after.logits[0, :second])
    assert torch.allclose(before.logits[0, second:], after.logits[0, second:]) == documents


def test_flash_attention_is_given_the_bounds(streams):
    batch, model = next(iter(Loader(streams.train(documents=True)))), llama()
    model.config._attn_implementation_internal = "flash_attention_2"
    keywords = Packing(model, lambda _: True).keywords(batch["position_ids"])
    assert keywords["cu_seq_lens_k"].dtype == torch.int32
    assert keywords["cu_seq_lens_q"].tolist() == cu_seqlens(batch).tolist()
    assert keywords["max_length_q"] == int(batch["position_ids"].max()) + 1


def test_the_validation_loss_is_reported_for_each_source(streams, tmp_path):
    model, scored = Bigram(), {"0.bin": [], "1.bin": []}
    for batch in streams.val():
        each = losses(model, batch["tokens"]).detach()
        for row, source in enumerate(batch["source"]):
            scored[batch.info.sources[source]] += each[row][batch["mask"][row]].tolist()
    trainer = trainer_of(model, tmp_path, eval_stream=streams.val)
    for prefix, metrics in (
        ("eval", trainer.evaluate()),
        ("test", trainer.predict(streams.val).metrics),
    ):
        for name, values in scored.items():
            assert metrics[f"{prefix}_{name}_loss"] == pytest.approx(sum(values) / len(values))


def doubled(streams):
    return partial(streams.client.tokens, 8, 4, refresh_windows=20, epochs=None, run="r1")


def test_the_trainer_resumes_with_another_batch_size(streams, tmp_path):
    trainer_of(Bigram(), tmp_path, train_stream=streams.train).train()
    with pytest.raises(StateError, match=r'allow=\["batch_size"\]'):
        trainer_of(Bigram(), tmp_path, 4, train_stream=doubled(streams)).train(True)
    model = Bigram()
    trainer_of(model, tmp_path, 4, train_stream=doubled(streams), allow=["batch_size"]).train(True)
    assert model.rows == rows_of(streams.train(), 6)[4:]


def test_lightning_resumes_with_another_batch_size(streams, tmp_path):
    lightning = pytest.importorskip("lightning")
    from shardfeed.clients.lightning import StreamDataModule
    from tests.frameworks.lit import QUIET, Module

    options = {"enable_checkpointing": False, "limit_val_batches": 0, **QUIET}
    first, module = lightning.Trainer(max_steps=2, **options), Module()
    first.fit(Module(), StreamDataModule(streams.train))
    first.save_checkpoint(tmp_path / "saved.ckpt")
    data = StreamDataModule(doubled(streams), allow=["batch_size"])
    lightning.Trainer(max_steps=4, **options).fit(module, data, ckpt_path=tmp_path / "saved.ckpt")
    assert module.net.rows == rows_of(streams.train(), 6)[4:]


def test_a_loader_takes_another_mix_through_torchs_checkpoint(streams, tmp_path):
    first = Loader(streams.train(mix=MIX))
    trained = rows_of(first, 3)
    dcp.save({"data": first}, checkpoint_id=tmp_path)
    second = Loader(streams.train(mix={"0.bin": 1}), allow=["mix"])
    dcp.load({"data": second}, checkpoint_id=tmp_path)
    later = rows_of(second, 20)
    assert len({tuple(row) for row in trained + later}) == 46
    assert list(second.stream.progress()) == ["0.bin"]


def test_a_held_out_split_is_a_validation_stream(streams):
    loader = Loader(streams.client.calibration("v6", 100, holdout=0.5, split="val"))
    next(iter(loader))
    first, second = ([batch["idx"].tolist() for batch in loader] for _ in range(2))
    assert (
        first
        == second
        == [
            one["idx"].tolist()
            for one in streams.client.calibration("v6", 100, holdout=0.5, split="val")
        ]
    )

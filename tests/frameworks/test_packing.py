"""Under `documents=True`, `StreamTrainer` trains only a model that keeps documents apart."""

from functools import partial

import pytest

from shardfeed import UsageError

pytest.importorskip("accelerate")

import torch
import transformers
from torch.nn.functional import cross_entropy
from transformers import TrainingArguments

from shardfeed.clients.transformers import StreamTrainer
from tests.frameworks.models import VOCABULARY, Bigram, llama

SIZES = {"vocab_size": VOCABULARY, "hidden_size": 32, "num_hidden_layers": 2}
MIXES = "lets documents see each other"


@pytest.fixture
def trainer_of(streams, tmp_path):
    def make(model, kind=StreamTrainer):
        args = TrainingArguments(tmp_path, use_cpu=True, max_steps=1, save_strategy="no")
        train, val = (partial(one, documents=True) for one in (streams.train, streams.val))
        return kind(model=model, args=args, train_stream=train, eval_stream=val)

    return make


def bloom():
    torch.manual_seed(0)
    return transformers.BloomForCausalLM(transformers.BloomConfig(n_head=2, **SIZES))


def mixtral():
    """How many tokens an expert gets, and so how its sums are rounded, depends on other documents."""
    torch.manual_seed(0)
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.MixtralConfig(intermediate_size=32, **heads, **SIZES)
    return transformers.MixtralForCausalLM(config)


class Own(Bigram):
    """It has no `config`. Each logit gets `leak` times the row's first, and `noise` at random."""

    def __init__(self, leak=0.0, noise=0.0):
        super().__init__()
        self.leak, self.noise = leak, noise

    def forward(self, input_ids, position_ids):
        logits = super().forward(input_ids)["logits"]
        return {"logits": logits + self.leak * logits[:, :1] + self.noise * torch.rand_like(logits)}


class GivesOnlyALoss(Own):
    def forward(self, input_ids, position_ids, labels, shift_labels):
        logits = super().forward(input_ids, position_ids)["logits"]
        return {"loss": cross_entropy(logits.transpose(1, 2), shift_labels)}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_the_verdict_is_the_same_in_each_dtype(trainer_of, dtype):
    for make in (llama, mixtral, Own):
        assert trainer_of(make().to(dtype)).train().global_step == 1
    for make in (bloom, partial(Own, leak=0.002)):
        with pytest.raises(UsageError, match=MIXES):
            trainer_of(make().to(dtype)).train()


def test_a_model_is_refused_each_time_and_in_an_evaluation(trainer_of):
    trainer = trainer_of(Own(leak=1))
    for call in (trainer.train, trainer.train, trainer.evaluate):
        with pytest.raises(UsageError, match=f"Own {MIXES}"):
            call()
    assert not trainer.model.rows


def test_a_model_that_takes_no_positions_is_refused(trainer_of):
    with pytest.raises(UsageError, match="takes no position_ids"):
        trainer_of(Bigram()).train()


def test_results_that_vary_from_call_to_call_are_no_leak(trainer_of):
    assert trainer_of(Own(noise=0.01)).train().global_step == 1
    with pytest.raises(UsageError, match=MIXES):
        trainer_of(Own(leak=0.1, noise=0.01)).train()


def test_a_model_with_no_logits_is_judged_by_its_loss(trainer_of):
    assert trainer_of(GivesOnlyALoss()).train().global_step == 1
    with pytest.raises(UsageError, match=MIXES):
        trainer_of(GivesOnlyALoss(leak=0.1)).train()


def test_the_model_is_checked_as_a_subclass_calls_it(trainer_of):
    def with_loss(loss_of):
        class Subclass(StreamTrainer):
            def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
                return loss_of(model, inputs)

        return Subclass

    def with_mask(model, inputs):
        document = (inputs["position_ids"] == 0).cumsum(1)
        mask = (document[:, :, None] == document[:, None]).tril()
        return model(inputs["input_ids"], attention_mask=mask[:, None]).logits.mean()

    def needing_gradients(model, inputs):
        (loss := model(**inputs).loss).retain_grad()
        return loss

    plain = with_loss(lambda model, inputs: model(**inputs).loss)
    without_positions = with_loss(lambda model, inputs: model(inputs["input_ids"]).logits.mean())
    for kind in (plain, with_loss(with_mask), with_loss(needing_gradients)):
        assert trainer_of(llama(), kind).train().global_step == 1
    for make, kind in [
        (bloom, plain),
        (bloom, with_loss(needing_gradients)),
        (bloom, partial(StreamTrainer, compute_loss_func=lambda out, *_, **__: out.logits.mean())),
        (llama, without_positions),
    ]:
        with pytest.raises(UsageError, match=MIXES):
            trainer_of(make(), kind).train()


def test_each_model_of_model_init_is_checked(trainer_of):
    models = iter([Own(), Own(), Own(leak=1)])
    trainer = trainer_of(None, partial(StreamTrainer, model_init=lambda: next(models)))
    assert trainer.train().global_step == 1
    with pytest.raises(UsageError, match=MIXES):
        trainer.train()

"""Under `documents=True`, `StreamTrainer` trains only a model that keeps documents apart."""

import random
from functools import partial

import pytest

from shardfeed import UsageError

pytest.importorskip("accelerate")

import torch
import transformers
from torch import nn
from torch.nn.functional import cross_entropy, scaled_dot_product_attention
from transformers import TrainingArguments

from shardfeed.clients.transformers import StreamTrainer
from tests.frameworks.models import VOCABULARY, Bigram, llama

pytestmark = pytest.mark.slow

SIZES = {"vocab_size": VOCABULARY, "hidden_size": 32, "num_hidden_layers": 2}
MIXES = "lets documents see each other"


@pytest.fixture
def trainer_of(streams, tmp_path):
    def make(model, kind=StreamTrainer, seq_len=8, evaluates=True, **args):
        args = TrainingArguments(
            tmp_path, use_cpu=True, save_strategy="no", **{"max_steps": 1, **args}
        )
        train = partial(streams.client.tokens, seq_len, 2, documents=True, run="r1")
        val = partial(streams.client.validation, seq_len, 3, documents=True, run="r1")
        val = val if evaluates else None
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
        self.leak, self.noise, self.draws = leak, noise, torch.Generator().manual_seed(0)

    def forward(self, input_ids, position_ids):
        logits = super().forward(input_ids)["logits"]
        noise = self.noise * torch.rand(logits.shape, generator=self.draws).to(logits.dtype)
        return {"logits": logits + self.leak * logits[:, :1] + noise}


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


def with_loss(loss_of):
    class Subclass(StreamTrainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            return loss_of(model, inputs)

    return Subclass


def test_the_model_is_checked_as_a_subclass_calls_it(trainer_of):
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


def dropping_tokens(draw):
    def loss_of(model, inputs):
        ids = inputs["input_ids"]
        ids.masked_fill_(draw(ids.shape) < 0.15, 3)
        return model(**inputs).loss

    return loss_of


def of_trunk_and_head(model, inputs):
    ids = inputs["input_ids"]
    states = model.base_model(ids, position_ids=inputs["position_ids"], use_cache=False)[0]
    return cross_entropy(model.lm_head(states)[:, :-1].transpose(1, 2), ids[:, 1:])


@pytest.mark.parametrize(
    "loss_of",
    [
        dropping_tokens(torch.rand),
        dropping_tokens(lambda shape: torch.tensor([random.random() for _ in range(shape[1])])),
        of_trunk_and_head,
    ],
    ids=["torch's draws", "Python's draws", "trunk and head"],
)
def test_no_loss_of_a_subclass_hides_a_leak(trainer_of, loss_of):
    options = {"kind": with_loss(loss_of), "seq_len": 16, "evaluates": False}
    assert trainer_of(llama(), **options).train().global_step == 1
    with pytest.raises(UsageError, match=MIXES):
        trainer_of(bloom(), **options).train()


def test_a_loss_that_needs_a_real_batch_cannot_withhold_the_positions(trainer_of):
    def loss_of(model, inputs):
        assert inputs.info.step == 0
        ramp = torch.ones(16, 1) * torch.ones_like(inputs["input_ids"])[..., None]
        (loss := (model(inputs["input_ids"]).logits * ramp).mean()).retain_grad()
        return loss

    with pytest.raises(UsageError, match=MIXES):
        trainer_of(llama(), with_loss(loss_of), seq_len=16, evaluates=False).train()


class Attending(nn.Module):
    """It takes rows of 16 tokens only. The layers in `zeroed` start at zero."""

    def __init__(self, masks, zeroed=()):
        super().__init__()
        torch.manual_seed(0)
        self.masks, self.table = masks, nn.Embedding(VOCABULARY, 8)
        self.projection = nn.Linear(8, 8, bias=False)
        self.head = nn.Linear(8, VOCABULARY, bias=False)
        self.register_buffer("causal", torch.ones(16, 16).tril().bool())
        for name in zeroed:
            nn.init.zeros_(getattr(self, name).weight)

    def forward(self, input_ids, position_ids, mask=True):
        states, mask = self.table(input_ids), self.causal & mask
        mask = mask & same_document(position_ids) if self.masks else mask
        seen = scaled_dot_product_attention(states, states, states, attn_mask=mask)
        return {"logits": self.head(states + self.projection(seen))}


def same_document(position_ids):
    document = (position_ids == 0).cumsum(1)
    return document[:, :, None] == document[:, None]


@pytest.mark.parametrize("zeroed", [[], ["head"], ["projection"], ["head", "projection"]], ids=str)
def test_weights_that_start_at_zero_hide_no_leak_at_a_fixed_length(trainer_of, zeroed):
    options = {"seq_len": 16, "max_steps": 8, "warmup_steps": 2, "learning_rate": 0.01}
    assert trainer_of(Attending(True, zeroed), **options).train().global_step == 8
    with pytest.raises(UsageError, match=MIXES):
        trainer_of(Attending(False, zeroed), **options).train()


def test_results_that_are_all_zero_are_no_pass(trainer_of):
    trainer = trainer_of(model := Attending(False, ["head"]), seq_len=16)
    trainer.evaluate()
    model.head.reset_parameters()
    with pytest.raises(UsageError, match=MIXES):
        trainer.evaluate()


def test_a_mask_that_an_evaluation_would_lack_is_refused_before_the_first_step(trainer_of):
    def loss_of(model, inputs):
        positions = inputs["position_ids"]
        return model(inputs["input_ids"], positions, same_document(positions))["logits"].mean()

    make = partial(trainer_of, kind=with_loss(loss_of), seq_len=16, max_steps=2)
    assert make(Attending(False), evaluates=False).train().global_step == 2
    assert make(Attending(True), eval_strategy="steps", eval_steps=2).train().global_step == 2
    for strategy in ("steps", "no"):
        trainer = make(Attending(False), eval_strategy=strategy, eval_steps=2)
        with pytest.raises(UsageError, match=r"evaluation stream.*inside the model's forward"):
            trainer.train()
        assert trainer.state.global_step == 0

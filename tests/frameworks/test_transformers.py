"""`StreamTrainer` in one process: its losses, its ends, and its errors."""

import json
from functools import partial
from itertools import islice

import pytest

from shardfeed import StateError, UsageError

pytest.importorskip("accelerate")

import torch
import transformers
from transformers import TrainerCallback, TrainingArguments

from shardfeed.clients.transformers import StreamTrainer
from tests.frameworks.models import (
    VOCABULARY,
    Bigram,
    llama,
    losses,
    rows_of,
    same_weights,
    validation_loss,
)

pytestmark = pytest.mark.slow


@pytest.fixture
def trainer_of(streams, tmp_path):
    def make(
        model=None, kind=StreamTrainer, train=streams.train, val=streams.val, callbacks=(), **args
    ):
        args = {"use_cpu": True, "max_steps": 4, "logging_steps": 1, "disable_tqdm": True, **args}
        return kind(
            model=model or Bigram(),
            args=TrainingArguments(tmp_path, **args),
            train_stream=train,
            eval_stream=val,
            callbacks=list(callbacks),
        )

    return make


def gpt2(dropout=0.0):
    torch.manual_seed(0)
    drops = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], dropout)
    sizes = {"vocab_size": VOCABULARY, "n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 16}
    ids = {"bos_token_id": 0, "eos_token_id": 0}
    return transformers.GPT2LMHeadModel(
        transformers.GPT2Config(initializer_range=1.0, **sizes, **drops, **ids)
    )


def bart():
    """Its own loss takes `labels` as they are, with no shift, and passes over `shift_labels`."""
    torch.manual_seed(0)
    sizes = {
        "vocab_size": VOCABULARY,
        "d_model": 16,
        "decoder_layers": 1,
        "decoder_attention_heads": 2,
    }
    return transformers.BartForCausalLM(transformers.BartConfig(init_std=1.0, dropout=0.0, **sizes))


class WithExtraLoss(Bigram):
    def forward(self, input_ids, labels=None, shift_labels=None):
        logits = super().forward(input_ids)["logits"]
        if shift_labels is None:
            return (logits,)
        return torch.nn.functional.cross_entropy(logits.transpose(1, 2), shift_labels) + 100, logits


def logged(trainer, name):
    return [entry[name] for entry in trainer.state.log_history if name in entry]


@pytest.mark.parametrize("make", [Bigram, gpt2, bart])
def test_losses_and_the_update_are_those_worked_out_directly(trainer_of, streams, make):
    model, direct, expected = make(), make(), []
    plain = {
        "optim": "sgd",
        "learning_rate": 0.1,
        "lr_scheduler_type": "constant",
        "max_grad_norm": 0,
    }
    trainer = trainer_of(model, max_steps=2, gradient_accumulation_steps=3, **plain)
    trainer.train()
    stream, optimizer = streams.train(), torch.optim.SGD(direct.parameters(), 0.1)
    for _ in range(2):
        loss = torch.cat([losses(direct, batch["tokens"]) for batch in islice(stream, 3)]).mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        expected.append(loss.item())
    assert logged(trainer, "loss") == pytest.approx(expected, rel=1e-4)
    torch.testing.assert_close(model.state_dict(), direct.state_dict(), rtol=1e-3, atol=1e-4)
    first, second = (trainer.evaluate()["eval_loss"] for _ in range(2))
    assert first == second == pytest.approx(validation_loss(model, streams.val()), rel=1e-5)


def test_a_models_addition_to_its_loss_counts_in_training_alone(trainer_of, streams):
    trainer = trainer_of(WithExtraLoss(), max_steps=2, learning_rate=0)
    trainer.train()
    plain = [
        losses(Bigram(), batch["tokens"]).mean().item() for batch in islice(streams.train(), 2)
    ]
    assert logged(trainer, "loss") == pytest.approx([loss + 100 for loss in plain])
    assert trainer.evaluate()["eval_loss"] == pytest.approx(
        validation_loss(Bigram(), streams.val())
    )


def test_label_smoothing_applies_to_all_targets(trainer_of, streams):
    trainer = trainer_of(gpt2(), max_steps=1, label_smoothing_factor=0.3)
    trainer.train()
    tokens = torch.tensor(next(streams.train())["tokens"]).long()
    logits = gpt2()(tokens[:, :-1]).logits.transpose(1, 2)
    expected = torch.nn.functional.cross_entropy(logits, tokens[:, 1:], label_smoothing=0.3)
    assert logged(trainer, "loss") == pytest.approx([expected.item()], rel=1e-5)


@pytest.mark.parametrize("make", [Bigram, gpt2])
def test_a_loss_function_is_told_how_many_targets_its_labels_hold(trainer_of, streams, make):
    def loss_of(outputs, labels, num_items_in_batch):
        logits = outputs["logits"][:, :-1].transpose(1, 2)
        total = torch.nn.functional.cross_entropy(logits, labels[:, 1:], reduction="sum")
        return total / num_items_in_batch

    kind = partial(StreamTrainer, compute_loss_func=loss_of)
    trainer = trainer_of(make(), kind, max_steps=1, gradient_accumulation_steps=2)
    trainer.train()
    direct = [losses(make(), batch["tokens"][:, :-1]) for batch in islice(streams.train(), 2)]
    assert logged(trainer, "loss") == pytest.approx([torch.cat(direct).mean().item()], rel=1e-5)


def test_metrics_by_the_batch_are_told_which_is_the_last(trainer_of, streams):
    rows = []

    def count_rows(result, compute_result):
        rows.append(len(result.label_ids))
        return {"rows": sum(rows)} if compute_result else {}

    kind = partial(StreamTrainer, compute_metrics=count_rows)
    for val in (streams.val, partial(streams.train, epochs=1)):
        rows.clear()
        metrics = trainer_of(kind=kind, val=val, batch_eval_metrics=True).evaluate()
        assert metrics["eval_rows"] == len(rows_of(val()))


def test_metrics_get_the_logits_with_their_targets(trainer_of, streams):
    def cross_entropy(result):
        logits, targets = torch.tensor(result.predictions), torch.tensor(result.label_ids)
        return {"mine": torch.nn.functional.cross_entropy(logits.transpose(1, 2), targets).item()}

    metrics = trainer_of(kind=partial(StreamTrainer, compute_metrics=cross_entropy)).evaluate()
    assert metrics["eval_mine"] == pytest.approx(metrics["eval_loss"])


class Student(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = torch.nn.Parameter(torch.ones(()))

    def forward(self, eos_pos, embedding):
        return {"loss": self.scale * (eos_pos + embedding[:, 0]).mean()}


class OwnLoss(StreamTrainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return model(inputs["eos_pos"], inputs["embedding"])["loss"]


@pytest.mark.parametrize("kind", [StreamTrainer, OwnLoss])
def test_calibration_batches_keep_their_keys_and_are_weighted(
    trainer_of, streams, monkeypatch, kind
):
    sets = partial(streams.client.calibration, "v6", 300, run="r1")
    trainer = trainer_of(Student(), kind, sets, sets, max_steps=2, learning_rate=0)
    whole = torch.cat([torch.tensor(b["eos_pos"] + b["embedding"][:, 0]) for b in sets()])
    assert trainer.evaluate()["eval_loss"] == pytest.approx(whole.mean().item())
    monkeypatch.setattr(StreamTrainer, "_world", sets(rank=1, world_size=2).options.world)
    trainer.train()
    batches = list(islice(sets(rank=1, world_size=2), 2))
    assert all(batch.info.weight != 1 for batch in batches)
    expected = [(b["eos_pos"] + b["embedding"][:, 0]).mean() * b.info.weight for b in batches]
    assert logged(trainer, "loss") == pytest.approx(expected, rel=1e-5)


def test_evaluations_of_calibration_are_equal_and_leave_filler_out(
    trainer_of, streams, monkeypatch
):
    opened = []

    def sets(**share):
        opened.append(share)
        return streams.client.calibration("v6", 100, run="r1", **share)

    stream = sets(rank=4, world_size=5)
    batches = list(stream)
    real = [torch.tensor(b["eos_pos"] + b["embedding"][:, 0]) for b in batches if b.info.weight]
    assert 0 < len(real) < len(batches)
    monkeypatch.setattr(StreamTrainer, "_world", stream.options.world)
    trainer = trainer_of(Student(), val=sets)
    first, second = (trainer.evaluate()["eval_loss"] for _ in range(2))
    assert first == second == pytest.approx(torch.cat(real).mean().item())
    assert len(opened) == 2  # one stream for both, since a new one may read newer data


def test_processes_that_split_one_model_read_alike(trainer_of, monkeypatch):
    trainer = trainer_of()
    trainer.model._tp_size = 2
    monkeypatch.setattr(TrainingArguments, "process_index", 3)
    monkeypatch.setattr(TrainingArguments, "world_size", 6)
    assert "rank=1, world_size=3" in repr(trainer.get_train_dataloader())


def test_a_resume_with_dropout_gives_the_same_weights_and_reads_nothing_twice(trainer_of, tmp_path):
    unbroken, resumed = (
        trainer_of(gpt2(0.3), save_steps=2, gradient_accumulation_steps=2) for _ in "ab"
    )
    unbroken.train()
    resumed.train(tmp_path / "checkpoint-2")
    assert same_weights(unbroken.model.state_dict(), resumed.model.state_dict())
    finished = trainer_of(gpt2(0.3))
    assert finished.train(resume_from_checkpoint=True).global_step == 4


def test_batches_that_were_read_for_a_step_that_never_came_are_not_counted(
    trainer_of, streams, tmp_path
):
    class StopWithinAStep(TrainerCallback):
        def on_substep_end(self, args, state, control, **_):
            control.should_training_stop = control.should_save = state.global_step == 1

    trainer_of(gradient_accumulation_steps=3, callbacks=[StopWithinAStep()]).train()
    resumed = trainer_of(gradient_accumulation_steps=3, max_steps=2)
    resumed.train(resume_from_checkpoint=True)
    assert resumed.model.rows == rows_of(streams.train(), 6)[6:]


def test_a_checkpoint_on_preemption_has_the_position_of_its_step(trainer_of, streams):
    class Preempt(TrainerCallback):
        def on_optimizer_step(self, args, state, control, **_):
            jit.jit_manager.is_checkpoint_requested = state.global_step == 1  # as SIGTERM does

    stopped = trainer_of(enable_jit_checkpoint=True, callbacks=[Preempt()])
    (jit,) = (one for one in stopped.callback_handler.callbacks if hasattr(one, "jit_manager"))
    assert stopped.train().global_step == 2
    resumed = trainer_of()
    resumed.train(resume_from_checkpoint=True)
    assert stopped.model.rows + resumed.model.rows == rows_of(streams.train(), 4)


def test_the_training_ends_with_the_stream_and_says_so(trainer_of, streams, tmp_path, caplog):
    once = partial(streams.train, epochs=1)
    trainer = trainer_of(train=once, max_steps=10**9, gradient_accumulation_steps=50)
    steps = trainer.train().global_step
    assert trainer.model.rows == rows_of(once())
    assert f"ended after {steps} of the 1,000,000,000 steps" in caplog.text
    state = json.loads((tmp_path / f"checkpoint-{steps}/stream_state.json").read_text())
    assert state["cursor"]["epoch"] == 1


def test_a_checkpoint_with_no_position_is_no_restart(trainer_of, tmp_path):
    trainer_of().train()
    file, trainer = tmp_path / "checkpoint-4/stream_state.json", trainer_of(max_steps=8)
    file.write_text("{")
    with pytest.raises(StateError, match=r"stream_state\.json is damaged"):
        trainer.train(resume_from_checkpoint=True)
    file.unlink()
    with pytest.raises(StateError, match=r"has taken 4 steps.*Write: "):
        trainer.train(resume_from_checkpoint=True)
    assert not trainer.model.rows


@pytest.mark.parametrize("role", ["train", "eval"])
def test_a_dataset_beside_a_stream_is_refused(streams, tmp_path, role):
    both = {"train_stream": streams.train, "eval_stream": streams.val, f"{role}_dataset": [{}]}
    with pytest.raises(UsageError, match=f"takes {role}_stream in place of {role}_dataset"):
        StreamTrainer(Bigram(), TrainingArguments(tmp_path, use_cpu=True, max_steps=1), **both)


def test_a_wrong_use_shows_the_line_to_write(trainer_of, streams):
    for wrong, line in [
        ({"train": streams.train()}, r"train_stream=functools\.partial\(client\.tokens"),
        ({"train": lambda: streams.train()}, r"train_stream=functools"),
        ({"train": lambda **_: streams.train(rank=1, world_size=2)}, r"train_stream=functools"),
        ({"train": streams.val}, r"train_stream=functools"),
        ({"val": streams.val()}, r"eval_stream=functools\.partial\(client\.validation"),
        ({"val": streams.train, "eval_strategy": "steps"}, r"eval_stream=functools"),
        ({"max_steps": -1}, r"TrainingArguments\(\.\.\., max_steps="),
    ]:
        model = Bigram()
        with pytest.raises(UsageError, match=f"Write: {line}"):
            trainer_of(model, **wrong).train()
        assert not model.rows


@pytest.mark.parametrize("saving", ["steps", "best"])
def test_the_streams_last_step_is_evaluated_and_can_be_the_best(
    trainer_of, streams, tmp_path, saving
):
    once = partial(streams.client.tokens, 8, 32, run="r1")
    last = len(list(once()))
    when = {"eval_strategy": "steps", "eval_steps": last - 1, "save_steps": last - 1}
    best = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "save_total_limit": 1}
    trainer = trainer_of(
        train=once, max_steps=1000, learning_rate=0.1, save_strategy=saving, **when, **best
    )
    trainer.train()
    earlier, final = logged(trainer, "eval_loss")
    assert earlier > final == pytest.approx(validation_loss(trainer.model, streams.val()))
    assert [one.name for one in tmp_path.glob("checkpoint-*")] == [f"checkpoint-{last}"]


def test_a_last_step_that_was_due_is_not_evaluated_twice(trainer_of, streams):
    once = partial(streams.client.tokens, 8, 32, run="r1")
    trainer = trainer_of(train=once, max_steps=1000, eval_strategy="steps", eval_steps=1)
    assert trainer.train().global_step == len(logged(trainer, "eval_loss"))


def test_the_epochs_are_the_streams(trainer_of, streams, tmp_path):
    twice = partial(streams.client.tokens, 8, 32, epochs=2, run="r1")
    steps = len(list(twice())) // 2
    by_epoch = {"eval_strategy": "epoch", "save_strategy": "epoch"}
    trainer = trainer_of(train=twice, max_steps=1000, **by_epoch)
    assert trainer.train().metrics["epoch"] == 2
    history = trainer.state.log_history
    expected = [step / steps for step in range(1, 2 * steps + 1)]
    assert [one["epoch"] for one in history if "loss" in one] == pytest.approx(expected)
    assert [one["epoch"] for one in history if "eval_loss" in one] == [1, 2]
    saved = {one.name for one in tmp_path.glob("checkpoint-*")}
    assert saved == {f"checkpoint-{steps}", f"checkpoint-{2 * steps}"}


def test_the_rates_count_the_streams_rows_and_steps(trainer_of, streams):
    def rows_a_step(metrics, prefix):
        return metrics[f"{prefix}_samples_per_second"] / metrics[f"{prefix}_steps_per_second"]

    trainer = trainer_of(gradient_accumulation_steps=3)
    assert rows_a_step(trainer.train().metrics, "train") == pytest.approx(6, rel=0.02)
    rows = [batch["mask"].any(1).sum() for batch in streams.val()]
    expected = pytest.approx(sum(rows) / len(rows), rel=0.02)
    assert rows_a_step(trainer.evaluate(), "eval") == expected
    assert rows_a_step(trainer.predict(streams.val).metrics, "test") == expected


def test_each_stream_of_a_dict_is_evaluated_under_its_name(trainer_of, streams):
    val = {"short": partial(streams.client.validation, 4, 3), "long": streams.val}
    trainer = trainer_of(val=val, eval_strategy="steps", eval_steps=4)
    trainer.train()
    for name, one in val.items():
        expected = validation_loss(trainer.model, one())
        assert logged(trainer, f"eval_{name}_loss") == [pytest.approx(expected)]


@pytest.mark.parametrize("by_batch", [False, True])
def test_metrics_get_each_rows_inputs_and_loss(trainer_of, streams, by_batch):
    inputs, row_losses = [], []

    def note(result, compute_result=True):
        inputs.extend((result.inputs["input_ids"] if by_batch else result.inputs).tolist())
        row_losses.extend(result.losses.tolist())
        return {}

    kind = partial(StreamTrainer, compute_metrics=note)
    options = {"include_for_metrics": ["inputs", "loss"], "batch_eval_metrics": by_batch}
    trainer_of(kind=kind, **options).evaluate()
    assert inputs == rows_of(streams.val())
    expected = [
        row[mask].mean().item() if mask.any() else 0
        for batch in streams.val()
        for row, mask in zip(losses(Bigram(), batch["tokens"]), batch["mask"], strict=True)
    ]
    assert row_losses == pytest.approx(expected)


class Prompted(torch.nn.Module):
    """As PEFT's prompt tuning does, it pads `labels` to match its prompt, and not `shift_labels`."""

    def __init__(self):
        super().__init__()
        self.base, self.prompt = llama(), torch.nn.Parameter(torch.ones(1, 3, 16))

    def forward(self, input_ids, labels=None, **more):
        embedded = self.base.get_input_embeddings()(input_ids)
        embedded = torch.cat([self.prompt.expand(len(embedded), -1, -1), embedded], 1)
        labels = None if labels is None else torch.nn.functional.pad(labels, (3, 0), value=-100)
        return self.base(inputs_embeds=embedded, labels=labels, **more)


class WithoutPromptLogits(Prompted):
    def forward(self, input_ids):
        return {"logits": super().forward(input_ids).logits[:, 3:]}


@pytest.mark.parametrize("smoothing", [0, 1e-9], ids=["the model's loss", "from its logits"])
def test_a_learnt_prompt_has_no_targets(trainer_of, streams, smoothing):
    model, direct = Prompted(), WithoutPromptLogits()
    model.config = model.base.config
    trainer = trainer_of(model, max_steps=2, learning_rate=0, label_smoothing_factor=smoothing)
    trainer.train()
    expected = [losses(direct, one["tokens"]).mean().item() for one in islice(streams.train(), 2)]
    assert logged(trainer, "loss") == pytest.approx(expected, rel=1e-5)
    assert trainer.evaluate()["eval_loss"] == pytest.approx(validation_loss(direct, streams.val()))


def test_processes_that_the_trainer_has_not_joined_are_refused(trainer_of, monkeypatch):
    trainer = trainer_of(Bigram(), max_steps=1)
    monkeypatch.setenv("SLURM_PROCID", "0")
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "2")
    with pytest.raises(UsageError, match=r"started 2 processes.*use_cpu=True.*os.environ"):
        trainer.train()
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "1")
    assert trainer.train().global_step == 1


def test_an_option_that_cannot_work_is_refused_by_name(trainer_of, streams):
    sets = partial(streams.client.calibration, "v6", 300)
    evaluating = {"eval_strategy": "steps", "eval_steps": 2}
    for wrong, name in [
        ({"auto_find_batch_size": True}, "auto_find_batch_size"),
        ({"kind": partial(StreamTrainer, data_collator=list)}, "data_collator"),
        ({"val": sets, "include_for_metrics": ["inputs"], **evaluating}, "include_for_metrics"),
        ({"val": {}}, "eval_stream is a dict"),
        ({"val": {1: streams.val}}, "eval_stream is a dict"),
        ({"val": {"a": streams.val()}}, "eval_stream takes a function"),
        ({"val": {"a": streams.val, "b": streams.train}, **evaluating}, "epochs=None"),
    ]:
        model = Bigram()
        with pytest.raises(UsageError, match=name):
            trainer_of(model, **wrong).train()
        assert not model.rows


def test_only_a_collator_that_changes_nothing_is_taken(trainer_of):
    class MasksPrompts(transformers.DataCollatorForLanguageModeling):
        pass

    for collator in (
        transformers.DefaultDataCollator(),
        transformers.DataCollatorWithPadding(None),
        transformers.DataCollatorForSeq2Seq(None),
        transformers.DataCollatorForTokenClassification(None),
        transformers.DataCollatorForLanguageModeling(None, mlm=False),
    ):
        trainer = trainer_of(Bigram(), kind=partial(StreamTrainer, data_collator=collator))
        assert trainer.train().global_step == trainer.args.max_steps
    for collator in (MasksPrompts(None, mlm=False), transformers.DataCollatorWithFlattening()):
        with pytest.raises(UsageError, match="data_collator"):
            trainer_of(Bigram(), kind=partial(StreamTrainer, data_collator=collator))

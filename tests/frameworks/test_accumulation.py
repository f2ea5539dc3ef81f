"""Every sample and target of an optimizer step counts equally, however the step is cut.

These tests run in one process. test_ranks.py has the same trainings on two ranks.
"""

from functools import partial
from itertools import chain, repeat

import pytest

from shardfeed import UsageError
from tests.support.repository import REPOSITORY

pytest.importorskip("accelerate")
pytest.importorskip("lightning")

import torch
from lightning import Trainer
from lightning.pytorch.callbacks import GradientAccumulationScheduler

from shardfeed.clients.lightning import StreamDataModule
from shardfeed.clients.torch import Loader
from shardfeed.clients.transformers import StreamTrainer
from tests.frameworks.accumulating import (
    ACCUMULATED,
    ROWS_PER_STEP,
    WITH_A_TERM,
    TallyModule,
    sets_with_filler,
    tally_of_lightning,
    trained,
    worked_out,
)
from tests.frameworks.lit import QUIET
from tests.frameworks.models import SAMPLES, Tally, equal_counts, llama, rows_of

pytestmark = pytest.mark.slow

same = partial(torch.testing.assert_close, rtol=1e-4, atol=1e-5)


@pytest.fixture
def sets(streams):
    sets = partial(streams.client.calibration, "v6", 150, run="r1")
    assert len({len(batch["idx"]) for batch in sets()}) > 2
    return sets


@pytest.mark.parametrize("ranks", [2, 5])
def test_a_loaders_steps_share_each_step_among_its_samples(streams, ranks):
    sets, counts = sets_with_filler(streams.client, ranks), torch.zeros(SAMPLES)
    for rank in range(ranks):
        for batches in Loader(sets(rank=rank, world_size=ranks)).steps(ACCUMULATED):
            for batch in batches:
                rows = batch["idx"].long()
                counts[rows] += batch["weight"] / len(rows) / len(batches) / ranks
    same(counts, equal_counts(sets, ranks, repeat(ACCUMULATED)))


def test_a_step_that_could_not_be_read_whole_comes_again(streams):
    class Interrupted(Loader):
        def convert(self, batch):
            if batch.info.step == 4:
                raise KeyboardInterrupt
            return super().convert(batch)

    loader = Interrupted(streams.train())
    steps = loader.steps(3)
    first = rows_of(next(steps))
    with pytest.raises(KeyboardInterrupt):
        next(steps)
    resumed = Loader(streams.train())
    resumed.load_state_dict(loader.state_dict())
    assert first + rows_of(resumed, 3) == rows_of(streams.train(), 6)


def test_steps_checks_what_it_is_given(streams):
    for accumulation in (0, 1.5, True):
        with pytest.raises(UsageError, match="accumulation"):
            Loader(streams.train()).steps(accumulation)
    with pytest.raises(UsageError, match="validation stream"):
        Loader(streams.val()).steps(2)
    with pytest.raises(UsageError, match="not one for validation"):
        (stream := streams.val()).step_rows(next(stream))


@pytest.mark.parametrize("function", [None, lambda outputs, labels, **_: outputs["loss"]])
def test_the_trainer_counts_calibration_samples_equally(sets, tmp_path, function):
    kind = partial(StreamTrainer, compute_loss_func=function)
    model = trained(Tally(), sets, tmp_path, kind, rate=1.0, max_steps=1000).model
    same(model.counts.detach(), equal_counts(sets, 1, repeat(ACCUMULATED)))


class Scales(StreamTrainer):
    loss_is_scaled_for_ga = True


class DividesASum(Scales):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return model(inputs["idx"])["loss"] * len(inputs["idx"]) / num_items_in_batch


class DividesAMean(Scales):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return model(inputs["idx"])["loss"] / self.current_gradient_accumulation_steps


@pytest.mark.parametrize("kind", [Scales, DividesASum, DividesAMean])
def test_a_subclass_that_scales_counts_calibration_samples_equally(sets, tmp_path, kind):
    model = trained(Tally(), sets, tmp_path, kind, rate=1.0, max_steps=1000).model
    same(model.counts.detach(), equal_counts(sets, 1, repeat(ACCUMULATED)))


def test_step_rows_is_the_same_for_a_batch_that_was_weighed(sets):
    ranks = [list(sets(rank=rank, world_size=2)) for rank in range(2)]
    expected = [
        sum(len(one["idx"]) for one in step if one.info.weight) for step in zip(*ranks, strict=True)
    ]
    loader = Loader(sets(rank=1, world_size=2))
    assert list(map(loader.stream.step_rows, chain(*loader.steps(ACCUMULATED)))) == expected


def test_the_manuals_step_for_manual_optimization_counts_samples_equally(sets):
    manual, names = (REPOSITORY / "docs/4-reference/adapters.md").read_text(), {}
    start = manual.index("def training_step(self, batch, batch_idx)")
    exec(manual[start : manual.index("```", start)], names)

    class Manual(TallyModule):
        training_step, samples = names["training_step"], 0

        def mean_loss(self, batch):
            return self.net(batch["idx"])["loss"]

    module = Manual()
    module.automatic_optimization = False
    Trainer(max_epochs=1, enable_checkpointing=False, **QUIET).fit(module, StreamDataModule(sets))
    same(module.net.counts.detach(), equal_counts(sets, 1, repeat(3)))


@pytest.mark.parametrize("kind", WITH_A_TERM)
def test_a_subclasss_term_weighs_the_same_in_one_batch_and_in_three(streams, tmp_path, kind):
    for parts in (1, 3):
        train = partial(streams.client.tokens, 8, ROWS_PER_STEP // parts, run="r1")
        trainer = trained(llama(), train, tmp_path, kind, gradient_accumulation_steps=parts)
        same(trainer.model.state_dict(), worked_out(streams.client, with_term=True))
        assert trainer.args.average_tokens_across_devices


@pytest.mark.parametrize(
    ("options", "lengths"),
    [
        ({}, repeat(3)),
        ({"limit_train_batches": 5, "max_epochs": 100}, [3, 2] * 100),
        ({"limit_train_batches": 1000, "accumulate_grad_batches": 100}, [100]),
        (
            {
                "limit_train_batches": 4,
                "max_epochs": 100,
                "accumulate_grad_batches": 1,
                "callbacks": GradientAccumulationScheduler({0: 2, 1: 4}),
            },
            chain([2, 2], repeat(4)),
        ),
    ],
    ids=["one epoch", "epochs that end within a step", "a stream that does", "a schedule"],
)
def test_lightning_counts_calibration_samples_equally(sets, options, lengths):
    same(tally_of_lightning(sets, **options), equal_counts(sets, 1, lengths))

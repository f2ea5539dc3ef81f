"""With `pack=True`, each adapter's loss is the one that is worked out for each document by itself."""

from functools import partial
from itertools import islice, pairwise

import numpy as np
import pytest

from shardfeed import Client
from tests.support import shards
from tests.support.daemon import serving
from tests.support.root import SEP, Root, documents, flat

pytest.importorskip("accelerate")
pytest.importorskip("lightning")

import lightning
import torch
from torch.nn.functional import cross_entropy

from shardfeed.clients.lightning import StreamDataModule
from shardfeed.clients.torch import Loader
from shardfeed.clients.transformers import StreamTrainer
from tests.frameworks.accumulating import RATE, WITH_A_TERM, trained
from tests.frameworks.lit import QUIET
from tests.frameworks.models import llama

pytestmark = pytest.mark.slow

same = partial(torch.testing.assert_close, rtol=1e-4, atol=1e-5)
SEQ_LEN, HELD_OUT = 24, 6
DOCS = documents(3, count=HELD_OUT + 14, longest=SEQ_LEN, vocabulary=64)
MASKS = [[at > len(doc) // 2 for at in range(len(doc) + 1)] for doc in DOCS]
DOCS[-1], MASKS[-1] = [30] * SEQ_LEN, [False] * (SEQ_LEN + 1)  # a row that is masked whole


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    root = Root(tmp_path_factory.mktemp("packed"))
    root.configure(
        shards={"separator": SEP}, val={"docs_per_source": HELD_OUT}, server={"feeders": 1}
    )
    shards.put(root, shards.olmo(DOCS, mask=np.concatenate(MASKS)))
    with serving(root), Client(root) as client:
        yield client


@pytest.fixture
def train(client):
    """Opens a stream whose whole epoch has fewer than 20 batches of one row."""
    return partial(client.tokens, SEQ_LEN, 1, pack=True, run="r1")


def loss_by_document(model, part):
    """Return the mean loss over the trained targets of these documents. The model sees each alone."""
    losses = []
    for doc, mask in zip(DOCS[part], MASKS[part], strict=True):
        ids = torch.tensor(flat([doc]))
        own = cross_entropy(model(ids[None, :-1]).logits[0], ids[1:], reduction="none")
        losses.append(own[torch.tensor(mask[1:])])
    return torch.cat(losses).mean()


def after_one_step_on_all_documents():
    loss_by_document(model := llama(), slice(HELD_OUT, None)).backward()
    return {name: one.detach() - RATE * one.grad for name, one in model.named_parameters()}


def mean_loss(model, batch):
    """The loss as the manual writes it."""
    tokens, mask = batch["tokens"], batch["mask"]
    logits = model(tokens[:, :-1], position_ids=batch["position_ids"], use_cache=False).logits
    losses = cross_entropy(logits.transpose(1, 2), tokens[:, 1:], reduction="none")
    return (losses * mask).sum() / mask.sum().clamp(min=1)


@pytest.mark.parametrize("ranks", [1, 4])
def test_a_loaders_steps(train, ranks):
    model, weights = llama(), []
    for rank in range(ranks):
        (batches,) = Loader(train(rank=rank, world_size=ranks)).steps(20)
        for batch in batches:
            (mean_loss(model, batch) * batch["weight"] / len(batches) / ranks).backward()
            weights.append(batch.info.weight)
    assert (min(weights), len(set(weights)) > 3) == (0, True)
    torch.optim.SGD(model.parameters(), RATE).step()
    same(dict(model.named_parameters()), after_one_step_on_all_documents())


class CallsTheModel(StreamTrainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return model(**inputs, num_items_in_batch=num_items_in_batch).loss


class Scales(CallsTheModel):
    loss_is_scaled_for_ga = True


@pytest.mark.parametrize("kind", [StreamTrainer, CallsTheModel, Scales])
def test_the_trainer(train, tmp_path, kind):
    trainer = trained(llama(), train, tmp_path, kind, max_steps=1, gradient_accumulation_steps=20)
    same(dict(trainer.model.named_parameters()), after_one_step_on_all_documents())
    expected = loss_by_document(llama(), slice(HELD_OUT, None)).item()
    assert trainer.state.log_history[-1]["train_loss"] == pytest.approx(expected, rel=1e-4)


def test_a_batch_that_is_masked_whole_spoils_no_loss(train, tmp_path):
    for kind in WITH_A_TERM:
        trainer = trained(
            llama(), train, tmp_path, kind, max_steps=20, gradient_accumulation_steps=1
        )
        assert np.isfinite(trainer.state.log_history[-1]["train_loss"])


@pytest.mark.parametrize("part", ["validation", "tokens"])
def test_the_trainers_evaluation(client, train, tmp_path, part):
    trainer = trained(llama(), train, tmp_path, max_steps=1)
    stream = partial(getattr(client, part), SEQ_LEN, 2, pack=True, run="r1")
    docs = slice(HELD_OUT) if part == "validation" else slice(HELD_OUT, None)
    expected = loss_by_document(trainer.model, docs).item()
    assert trainer.evaluate(stream)["eval_loss"] == pytest.approx(expected, rel=1e-4)


def test_lightning(train):
    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = llama()

        def training_step(self, batch):
            return mean_loss(self.net, batch) * batch["weight"]

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), RATE)

    options = {"max_epochs": 1, "accumulate_grad_batches": 20, "enable_checkpointing": False}
    lightning.Trainer(**options, **QUIET).fit(module := Module(), StreamDataModule(train))
    same(dict(module.net.named_parameters()), after_one_step_on_all_documents())


def test_mlx(train):
    mx = pytest.importorskip("mlx.core")
    from shardfeed.clients.mlx import to_mlx

    losses = np.random.default_rng(0).random((64, 64), np.float32)  # by input and target
    table, total, targets = mx.array(losses), 0.0, 0
    for batch in map(to_mlx, islice(train(), 20)):
        total += (
            (table[batch["tokens"][:, :-1], batch["tokens"][:, 1:]] * batch["mask"]).sum().item()
        )
        targets += batch["mask"].sum().item()
    expected = [
        losses[pair]
        for doc, mask in zip(DOCS[HELD_OUT:], MASKS[HELD_OUT:], strict=True)
        for pair, is_trained in zip(pairwise(flat([doc])), mask[1:], strict=True)
        if is_trained
    ]
    assert total / targets == pytest.approx(np.mean(expected), rel=1e-5)

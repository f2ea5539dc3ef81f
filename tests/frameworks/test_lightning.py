"""`StreamDataModule` in one process: the ways in which Lightning reads ahead, stops and restores."""

import itertools
import pickle
from functools import partial

import pytest

from shardfeed import StateError, UsageError

pytest.importorskip("lightning")

import torch
from lightning import Fabric, Trainer
from lightning.pytorch.callbacks import LearningRateFinder, ModelCheckpoint
from lightning.pytorch.strategies import SingleDeviceStrategy
from lightning.pytorch.tuner import Tuner
from torch.utils.data import DataLoader

from shardfeed.clients.lightning import StreamDataModule
from shardfeed.clients.torch import Loader, StreamDataset
from tests.frameworks.lit import QUIET, Module
from tests.frameworks.models import rows_of, same_weights, validation_loss

pytestmark = pytest.mark.slow


class RestoresLate(SingleDeviceStrategy):
    """As FSDP and DeepSpeed do."""

    restore_checkpoint_after_setup = True


@pytest.fixture
def fit(streams, tmp_path):
    def run(checkpoint=None, train=streams.train, module=None, **options):
        options = {"enable_checkpointing": "callbacks" in options, **QUIET, **options}
        trainer, module = Trainer(default_root_dir=tmp_path, **options), module or Module()
        trainer.fit(module, StreamDataModule(train, streams.val), ckpt_path=checkpoint)
        return trainer, module.net

    return run


def saving(folder, **when):
    return ModelCheckpoint(folder, "{step}", save_top_k=-1, **when)


@pytest.mark.parametrize(
    ("when", "options"),
    [
        ({"every_n_train_steps": 2}, {}),
        ({"every_n_train_steps": 2}, {"strategy": RestoresLate}),
        ({"save_on_train_epoch_end": False}, {"val_check_interval": 6}),
        ({"save_on_train_epoch_end": False}, {"val_check_interval": 7}),
        ({"save_on_train_epoch_end": True}, {"limit_train_batches": 6}),
    ],
    ids=["at a step", "restored late", "at a validation", "within a step", "at an epoch's end"],
)
def test_a_resume_ends_with_the_same_weights(fit, streams, tmp_path, when, options):
    def run(checkpoint):
        own = {name: value() if callable(value) else value for name, value in options.items()}
        return fit(
            checkpoint,
            max_steps=6,
            accumulate_grad_batches=3,
            callbacks=saving(tmp_path, **when),
            **own,
        )[1]

    unbroken = run(None)
    resumed = run(tmp_path / "step=2.ckpt")
    assert unbroken.rows == rows_of(streams.train(), 18)
    assert resumed.rows == unbroken.rows[2 * 6 :]
    assert same_weights(resumed.state_dict(), unbroken.state_dict())


class Manual(Module):
    """It steps after every third batch."""

    def __init__(self, is_counted):
        super().__init__()
        self.automatic_optimization, self.is_counted = False, is_counted

    def training_step(self, batch, batch_idx):
        self.manual_backward(super().training_step(batch))
        if batch_idx % 3 == 2:
            optimizer = self.optimizers(use_pl_optimizer=self.is_counted)
            optimizer.step()
            optimizer.zero_grad()


@pytest.mark.parametrize(("is_counted", "resumed_at"), [(True, 6), (False, 7)])
def test_manual_optimization_resumes_from_its_last_step_if_lightning_saw_it(
    fit, streams, tmp_path, is_counted, resumed_at
):
    options = {"limit_train_batches": 12, "max_epochs": 1, "val_check_interval": 7}
    when = ModelCheckpoint(tmp_path, "a", save_on_train_epoch_end=False)
    when._last_global_step_saved = -1  # else it saves nothing while global_step is 0
    fit(module=Manual(is_counted), callbacks=when, **options)
    resumed = fit(tmp_path / "a.ckpt", module=Manual(is_counted), **options)[1]
    assert resumed.rows == rows_of(streams.train(), 12)[2 * resumed_at :]


def test_each_validation_is_whole_after_the_sanity_check(fit, streams):
    trainer, model = fit(max_steps=4, val_check_interval=2)
    expected = validation_loss(model, streams.val())
    assert trainer.callback_metrics["val_loss"].item() == pytest.approx(expected)
    first, second = (
        trainer.validate(trainer.model, trainer.datamodule, verbose=False) for _ in "ab"
    )
    assert first == second == [{"val_loss": pytest.approx(expected)}]


def test_a_second_fit_goes_on_and_a_new_trainer_starts_afresh(fit, streams):
    trainer, model = fit(max_steps=3)
    trainer.fit_loop.epoch_loop.max_steps = 5
    trainer.fit_loop.max_epochs = -1
    trainer.fit(trainer.model, trainer.datamodule)
    assert model.rows == rows_of(streams.train(), 5)
    module = Module()
    Trainer(max_steps=2, enable_checkpointing=False, **QUIET).fit(module, trainer.datamodule)
    assert module.net.rows == model.rows[:4]


def test_the_training_ends_with_the_stream_and_says_so(fit, streams, tmp_path, caplog):
    once = partial(streams.train, epochs=1)
    trainer, model = fit(train=once, max_epochs=1, accumulate_grad_batches=7)
    assert model.rows == rows_of(once())
    assert "The stream has ended" not in caplog.text
    trainer.save_checkpoint(tmp_path / "end.ckpt")
    assert fit(tmp_path / "end.ckpt", once, max_steps=1000)[1].rows == []
    assert fit(train=once, max_epochs=3)[1].rows == model.rows
    assert caplog.text.count("The stream has ended") == 2


def test_a_stream_that_ends_before_min_steps_ends_the_training(fit, streams):
    once = partial(streams.train, epochs=1)
    trainer, model = fit(train=once, min_steps=1000, min_epochs=3, max_epochs=5)
    assert (model.rows, trainer.current_epoch) == (rows_of(once()), 1)


def test_a_trainer_that_failed_at_the_streams_end_can_go_back(streams, tmp_path):
    once = partial(streams.train, epochs=1)
    expected = rows_of(once())

    class FailsOnce(Module):
        has_failed = False

        def on_train_epoch_end(self):
            if not self.has_failed:
                self.has_failed = True
                raise ArithmeticError

    module, data = FailsOnce(), StreamDataModule(once)
    trainer = Trainer(max_epochs=1, callbacks=saving(tmp_path, every_n_train_steps=20), **QUIET)
    with pytest.raises(ArithmeticError):
        trainer.fit(module, data)
    module.net.rows.clear()
    trainer.fit(module, data, ckpt_path=tmp_path / "step=20.ckpt")
    assert module.net.rows == expected[2 * 20 :]


def test_a_checkpoint_that_is_only_evaluated_does_not_move_a_training(fit, streams, tmp_path):
    fit(max_steps=2)[0].save_checkpoint(tmp_path / "a.ckpt")
    data, module = StreamDataModule(streams.train, streams.val), Module()
    options = {"max_steps": 2, "enable_checkpointing": False, **QUIET}
    Trainer(**options).validate(Module(), ckpt_path=tmp_path / "a.ckpt", datamodule=data)
    Trainer(**options).fit(module, data)
    assert module.net.rows == rows_of(streams.train(), 2)


def test_a_finished_checkpoint_does_not_move_the_next_training(fit, streams, tmp_path):
    fit(max_steps=2)[0].save_checkpoint(tmp_path / "a.ckpt")
    data, module = fit(tmp_path / "a.ckpt", max_steps=2)[0].datamodule, Module()
    Trainer(max_steps=2, enable_checkpointing=False, **QUIET).fit(module, data)
    assert module.net.rows == rows_of(streams.train(), 2)


@pytest.mark.parametrize("is_callback", [False, True])
def test_a_search_for_the_learning_rate_does_not_move_the_training(streams, tmp_path, is_callback):
    module, data = Module(), StreamDataModule(streams.train)
    module.lr = 0.05
    callbacks = [LearningRateFinder(num_training_steps=15)] if is_callback else []
    trainer = Trainer(default_root_dir=tmp_path, max_steps=3, callbacks=callbacks, **QUIET)
    if not is_callback:
        Tuner(trainer).lr_find(module, datamodule=data, num_training=15)
    trainer.fit(module, data)
    assert module.net.rows == rows_of(streams.train(), 15) + rows_of(streams.train(), 3)


def test_a_checkpoint_with_no_position_is_no_restart(fit, tmp_path):
    fit(max_steps=2)[0].save_checkpoint(file := tmp_path / "a.ckpt")
    checkpoint, module = torch.load(file), Module()
    del checkpoint["StreamDataModule"]
    torch.save(checkpoint, file)
    with pytest.raises(StateError, match=r"has taken 2 steps.*Write: module\.load_state_dict"):
        fit(file, module=module, max_steps=4)
    assert not module.net.rows


def test_a_wrong_use_shows_the_line_to_write(fit, streams):
    class ReadsItself(Module):
        def training_step(self, dataloader_iter):
            raise AssertionError

    with pytest.raises(UsageError, match=r"Write: train=functools\.partial"):
        StreamDataModule(streams.train())
    late = {"limit_train_batches": 1, "check_val_every_n_epoch": 2, "num_sanity_val_steps": 0}
    with pytest.raises(UsageError, match=r"epochs=None.*Write: val=functools\.partial"):
        Trainer(enable_checkpointing=False, **late, **QUIET).fit(
            module := Module(), StreamDataModule(streams.train, streams.train)
        )
    assert not module.net.rows
    with pytest.raises(UsageError, match=r"Write: Trainer\(max_steps="):
        fit(max_epochs=2)
    with pytest.raises(UsageError, match=r"Write: def training_step\(self, batch\)"):
        fit(module=ReadsItself(), max_steps=1)


def test_what_lightning_would_read_ahead_of_its_state_is_refused(streams):
    options = {"max_steps": 1, "enable_checkpointing": False, **QUIET}
    with pytest.raises(UsageError, match="Use StreamDataModule"):
        Trainer(**options).validate(Module(), DataLoader(StreamDataset(streams.val()), None))
    for train in (
        DataLoader(StreamDataset(streams.train()), None),
        Loader(streams.train()),
        streams.train(),
    ):
        with pytest.raises(UsageError, match="Use StreamDataModule"):
            Trainer(**options).fit(Module(), train)
    with pytest.raises(UsageError, match="cannot read a bare stream"):
        Trainer(**options).fit(Module(), [next(iter(Loader(streams.train())))], streams.val())
    (metrics,) = Trainer(**options).validate(Module(), Loader(streams.val()), verbose=False)
    assert metrics["val_loss"] == pytest.approx(validation_loss(Module().net, streams.val()))
    fabric = Fabric(accelerator="cpu")
    with pytest.raises(UsageError, match=r"Loader\(stream, fabric\.device\)"):
        next(iter(fabric.setup_dataloaders(DataLoader(StreamDataset(streams.train()), None))))


@pytest.mark.parametrize("precision", ["32-true", "64-true"])
def test_steps_get_each_batchs_info_whatever_rebuilds_the_batch(fit, streams, precision):
    infos = {"train": [], "val": []}

    class Noting(Module):
        def transfer_batch_to_device(self, batch, device, dataloader_idx):
            return type(batch)({**batch, "is_moved": True})  # as DDP does on a GPU

        def training_step(self, batch):
            assert batch["is_moved"]
            infos["train"].append(pickle.loads(pickle.dumps(batch)).info)
            return super().training_step(batch)

        def validation_step(self, batch):
            infos["val"].append(batch.info)

    options = {"val_check_interval": 3, "num_sanity_val_steps": 0, "precision": precision}
    fit(module=Noting(), max_steps=3, **options)
    assert infos["train"] == [batch.info for batch in itertools.islice(streams.train(), 3)]
    assert infos["val"] == [batch.info for batch in streams.val()]


@pytest.mark.parametrize("limit", [None, 3], ids=["read ahead", "not read ahead"])
def test_a_kept_batch_keeps_its_info(fit, streams, limit):
    kept = {"train": [], "val": []}

    class Keeping(Module):
        def training_step(self, batch):
            kept["train"].append(batch)
            return super().training_step(batch)

        def validation_step(self, batch):
            kept["val"].append(batch)

    fit(module=Keeping(), max_steps=4, val_check_interval=4, limit_val_batches=limit)
    val = [batch.info for batch in streams.val()]
    assert [batch.info.step for batch in kept["train"]] == [0, 1, 2, 3]
    assert [batch.info for batch in kept["val"]] == val[:2] + val[:limit]
    assert len(set(map(type, kept["val"]))) == 2


def test_a_compiled_step_is_compiled_once(streams):
    graphs = []

    class Plain(Module):
        def training_step(self, batch):
            return self.net.table(batch["tokens"]).mean() * batch["weight"]

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    module = torch.compile(Plain(), backend=backend, fullgraph=True)
    trainer = Trainer(max_steps=12, enable_checkpointing=False, **QUIET)
    trainer.fit(module, StreamDataModule(streams.train))
    assert (trainer.global_step, len(graphs)) == (12, 1)


def test_processes_that_the_trainer_has_not_joined_are_refused(fit, monkeypatch):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(UsageError, match=r"started 2 processes.*devices="):
        fit(max_steps=1)


def test_overfit_batches_is_refused_with_a_remedy_that_works(fit, streams):
    options = {"overfit_batches": 2, "max_epochs": 3, "enable_checkpointing": False}
    with pytest.raises(UsageError, match=r"overfit_batches.*write: DataLoader") as refusal:
        fit(**options)
    names = {"DataLoader": DataLoader, "Loader": Loader, "itertools": itertools}
    remedy = eval(str(refusal.value).split("write: ")[1], {**names, "stream": streams.train()})
    Trainer(**options, **QUIET).fit(module := Module(), remedy)
    assert module.net.rows == rows_of(streams.train(), 2) * 3


def test_each_stream_of_a_dict_is_validated(streams):
    rows = [[], []]

    class Noting(Module):
        def validation_step(self, batch, batch_idx, dataloader_idx):
            rows[dataloader_idx] += rows_of([batch])

    val = {"short": partial(streams.client.validation, 4, 3), "long": streams.val}
    Trainer(**QUIET).validate(Noting(), StreamDataModule(val=val), verbose=False)
    assert rows == [rows_of(one()) for one in val.values()]
    with pytest.raises(UsageError, match="needs one name or more"):
        StreamDataModule(val={})


@pytest.mark.parametrize(
    "options",
    [
        {"val_check_interval": 1000},
        {"limit_train_batches": 20, "check_val_every_n_epoch": 1000},
    ],
    ids=["by steps", "by epochs"],
)
def test_the_streams_last_step_is_validated_and_saved(fit, streams, tmp_path, options):
    once = partial(streams.train, epochs=1)
    saver = saving(tmp_path, every_n_train_steps=1000, save_last=True)
    trainer, model = fit(train=once, max_steps=5000, callbacks=saver, **options)
    expected = validation_loss(model, streams.val())
    assert trainer.callback_metrics["val_loss"].item() == pytest.approx(expected)
    assert trainer.check_val_every_n_epoch == options.get("check_val_every_n_epoch", 1)
    for name in ("last", f"step={len(list(once()))}"):
        saved = torch.load(tmp_path / f"{name}.ckpt")
        assert saved["state_dict"]["net.table.weight"].equal(model.table.weight)
    assert fit(tmp_path / "last.ckpt", once, max_steps=5000, **options)[1].rows == []

"""`Loader`, and what `StreamDataset` does under frameworks, in one process."""

import pytest

from shardfeed import Client, StreamExhaustedError, UsageError
from tests.support.daemon import until
from tests.support.root import documents

torch = pytest.importorskip("torch")

import torch.distributed.checkpoint as dcp  # noqa: E402
from torch.utils.data import DataLoader  # noqa: E402

from shardfeed.clients.torch import Loader, StreamDataset  # noqa: E402
from tests.frameworks.models import rows_of  # noqa: E402

pytestmark = pytest.mark.slow


def test_batches_are_the_streams_with_int64_ids_and_a_weight(streams):
    def opened():
        return streams.client.calibration("v6", 300, rank=1, world_size=3, run="r1")

    pairs = list(zip(Loader(opened()), opened(), strict=True))
    assert len({arrays.info.weight for _, arrays in pairs}) > 1
    for tensors, arrays in pairs:
        assert tensors.pop("weight").item() == pytest.approx(arrays.info.weight)
        assert (tensors.info, tensors["tokenized"].dtype) == (arrays.info, torch.int64)
        assert {k: v.tolist() for k, v in tensors.items()} == {
            k: v.tolist() for k, v in arrays.items()
        }


@pytest.mark.parametrize("device", ["meta", "cuda"])
def test_every_tensor_goes_to_the_device(streams, device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("there is no GPU")
    batch = next(iter(Loader(streams.val(), device)))
    assert {tensor.device.type for tensor in batch.values()} == {device}
    assert batch["tokens"].dtype == torch.int64


def test_a_copy_to_cuda_is_from_pinned_memory_and_does_not_block(streams, monkeypatch):
    pinned, copies = [], []
    monkeypatch.setattr(
        torch.Tensor, "pin_memory", lambda self: pinned.append(self.clone()) or pinned[-1]
    )
    monkeypatch.setattr(
        torch.Tensor,
        "to",
        lambda self, to, **how: copies.append((self is pinned[-1], to.type, how)) or self,
    )
    batch = next(iter(Loader(streams.train(), "cuda")))
    assert copies == [(True, "cuda", {"non_blocking": True})] * len(batch)


def test_a_training_loop_goes_on_after_a_break_and_can_go_back(streams):
    loader, expected = Loader(streams.train(epochs=1)), rows_of(streams.train(epochs=1))
    first = next(iter(loader))
    assert rows_of(loader) == expected[2:]
    with pytest.raises(StreamExhaustedError):
        iter(loader)
    loader.load_state_dict(loader.state_dict(after=first))
    assert rows_of(loader) == expected[2:]


def test_every_validation_loop_is_the_same_whole_pass(root, serve):
    root.shard("a.bin", documents(1))
    daemon = serve(root)
    expected = rows_of(Client(root).validation(8, 2))
    loaders = [Loader(Client(root).validation(8, 2, run=run)) for run in (None, "r1")]
    for loader in loaders:
        assert rows_of(loader, 2) == expected[:4]
    before = root.val
    root.shard("b.bin", documents(2))
    until(lambda: root.val != before)
    daemon.settle()
    assert rows_of(Client(root).validation(8, 2)) != expected
    for loader in loaders:
        assert rows_of(loader) == rows_of(loader) == expected


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("wrap", [Loader, StreamDataset])
@pytest.mark.parametrize("taken", [0, 3, 10])
def test_a_state_loads_through_distributed_checkpoint(streams, tmp_path, wrap, taken):
    saved, loaded = wrap(streams.train()), wrap(streams.train())
    rows_of(saved, taken)
    dcp.save({"data": saved}, checkpoint_id=tmp_path)
    dcp.load({"data": loaded}, checkpoint_id=tmp_path)
    assert rows_of(loaded, 15) == rows_of(saved, 15)


def test_a_wrong_argument_shows_the_line_to_write(streams):
    with pytest.raises(UsageError, match=r"Write: Loader\(client"):
        Loader(streams.train)
    for device in ("gpu", ["batch_size"], -1):
        with pytest.raises(UsageError, match=r"device is .*Write: Loader\(stream"):
            Loader(streams.train(), device)
    for wrong in (streams.train, Loader(streams.train()), "data"):
        with pytest.raises(UsageError, match=r"Write: StreamDataset\(client"):
            StreamDataset(wrong)


def test_a_dataset_starts_only_a_finished_validation_pass_again(streams, caplog):
    loader, expected = DataLoader(StreamDataset(streams.val()), None), rows_of(streams.val())
    assert rows_of(loader, 1) + rows_of(loader) == expected
    assert rows_of(loader, len(expected) // 3) == rows_of(loader) == expected
    assert not caplog.records


@pytest.mark.parametrize("dispatch", [None, False])
def test_a_dataset_is_refused_under_accelerate(streams, dispatch):
    accelerate = pytest.importorskip("accelerate")
    config = accelerate.DataLoaderConfiguration(dispatch_batches=dispatch)
    accelerator = accelerate.Accelerator(cpu=True, dataloader_config=config)
    loader = accelerator.prepare(DataLoader(StreamDataset(stream := streams.train()), None))
    with pytest.raises(UsageError, match=r"write Loader\(stream\).*use StreamTrainer"):
        next(iter(loader))
    assert rows_of(accelerator.prepare(Loader(stream)), 2) == rows_of(streams.train(), 2)

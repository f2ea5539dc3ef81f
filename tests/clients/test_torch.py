"""The adapter for torch's datasets and loaders."""

from itertools import islice

import pytest

from shardfeed import Client, StreamExhaustedError, UsageError

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def torch():
    """Import torch only when a test runs, since that takes seconds."""
    return pytest.importorskip("torch")


def as_dataset(stream):
    from shardfeed.clients.torch import StreamDataset

    return StreamDataset(stream)


def dataset(served):
    return as_dataset(Client(served.tcp).calibration("v6", 400, epochs=2))


def order(batches):
    return [(batch.info, batch["idx"].tolist()) for batch in batches]


def test_tensors_share_the_arrays_memory(served):
    batch = next(Client(served.root).validation(16, 2))
    (tensors,) = as_dataset([batch])
    assert {name: tensor.data_ptr() for name, tensor in tensors.items()} == {
        name: array.ctypes.data for name, array in batch.items()
    }


def test_in_a_data_loader(served, torch):
    loader = torch.utils.data.DataLoader(dataset(served), batch_size=None)
    batches = list(loader)
    assert batches[0]["embedding"].dtype == torch.float32
    assert order(batches) == order(dataset(served).stream)
    with pytest.raises(StreamExhaustedError):
        list(loader)


@pytest.mark.parametrize("taken", [0, 3, 1000])
def test_in_a_stateful_data_loader(served, taken):
    loaders = pytest.importorskip("torchdata.stateful_dataloader")
    first, second = (loaders.StatefulDataLoader(dataset(served), batch_size=None) for _ in range(2))
    start = order(islice(first, taken))
    second.load_state_dict(first.state_dict())
    assert start + order(second) == order(dataset(served))


@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_workers_are_refused(served, torch, context):
    loader = torch.utils.data.DataLoader(
        dataset(served), batch_size=None, num_workers=1, multiprocessing_context=context
    )
    with pytest.raises(UsageError, match="daemon already does"):
        next(iter(loader))

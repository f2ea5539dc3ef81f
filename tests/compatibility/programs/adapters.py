"""Reads through the mlx or the torch adapter, from the start and from a saved `state`."""

import hashlib
from itertools import islice

import numpy as np

from shardfeed import Client
from tests.compatibility.programs import run


def plain(batches):
    return [
        {
            name: [str(array.dtype), [*array.shape], hashlib.sha256(np.array(array)).hexdigest()]
            for name, array in batch.items()
        }
        for batch in batches
    ]


def with_mlx(root, state):
    from shardfeed.clients.mlx import cali_stream_state, get_cali_stream, to_mlx

    stream = get_cali_stream("v6", 300, seed=5, target=root, timeout=60, pad_to_multiple=4)
    first = plain(map(to_mlx, islice(stream, 2)))
    state = state or cali_stream_state(stream)
    stream.reset()
    resumed = get_cali_stream(
        version="v6", batch_size=300, state=state, target=root, pad_to_multiple=4
    )
    return {"state": state, "batches": [first, plain(stream), plain(resumed)]}


def with_torch(root, state):
    from torch.utils.data import DataLoader

    from shardfeed.clients.torch import StreamDataset

    client = Client(root)
    dataset, resumed = StreamDataset(client.tokens(32, 4)), StreamDataset(client.tokens(32, 4))
    first = plain(islice(DataLoader(dataset, batch_size=None), 2))
    state = state or dataset.state_dict()
    resumed.load_state_dict(state)
    return {"state": state, "batches": [first, plain(DataLoader(resumed, batch_size=None))]}


def main(adapter, root, state=None):
    return {"mlx": with_mlx, "torch": with_torch}[adapter](root, state)


if __name__ == "__main__":
    run(main)

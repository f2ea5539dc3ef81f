"""The machine's own limits: random rows of `size` bytes, with no plan, no checks and no widening."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np

_GROUP = 512


def from_memory(paths, size, seed):
    """Rows are gathered from maps, one file at a time, which is faster than any `pread`."""
    files = [np.memmap(path, np.uint8, "r").view(np.ndarray) for path in paths]
    tables = [data[: len(data) // size * size].reshape(-1, size) for data in files]
    random = np.random.default_rng(seed)
    while True:
        for table in tables:
            yield table.take(random.integers(len(table), size=_GROUP), axis=0)


def from_disk(paths, size, rows, depth, threads, seed):
    """One batch of all `rows`. Each thread tells the kernel of `depth` rows before it reads them."""
    files = [os.open(path, os.O_RDONLY) for path in paths]
    ends = len(files), min(map(os.path.getsize, paths)) // size
    places = np.random.default_rng(seed).integers(ends, size=(rows, 2)).tolist()

    def read(first):
        group = [(files[file], row * size) for file, row in places[first : first + depth]]
        for file, at in group:
            os.posix_fadvise(file, at, size, os.POSIX_FADV_WILLNEED)
        for file, at in group:
            os.pread(file, size, at)

    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(read, range(0, rows, depth)))
    yield places


DISK_SETTINGS = [
    {"depth": depth, "threads": threads}
    for depth, threads in ((512, 1), (8192, 1), (512, 2), (4096, 2), (512, 4))
]

"""One trainer's process: open a loader, read its batches, and print what that took as JSON.

Nothing heavy is imported before the loader is chosen, since imports count towards the first batch.
"""

import io
import json
import os
import sys
import time

BATCH_TOKENS = 10_000


def shardfeed_batches(job):
    from shardfeed import Client

    client = Client(job["target"], timeout=600, **job.get("keys", {}))
    return client.calibration("v6", BATCH_TOKENS, epochs=job["epochs"], seed=job.get("seed", 0))


def original_batches(job):
    sys.path.insert(0, job["originals"])
    os.chdir(os.path.dirname(job["target"]))
    sys.stdout = io.StringIO()  # it prints its progress
    from cali_data_loader_eos import get_cali_stream

    stream = get_cali_stream("v6", BATCH_TOKENS)
    for _ in range(job["epochs"]):
        yield from stream
        stream.reset()


def grain_batches(job):
    """grain shuffles and reads samples from mapped arrays; they are then sorted and cut as ours are."""
    import grain
    import numpy as np

    tokens, starts, *roles = (
        np.load(f"{job['target']}/{name}.npy", mmap_mode="r").view(np.ndarray)
        for name in ("tokens", "starts", "documents", "queries")
    )
    random = np.random.default_rng(0)
    is_query = random.integers(0, 2, len(starts) - 1).tolist()

    def sample(index):
        role = is_query[index]
        return index, role, tokens[starts[index] : starts[index + 1]], roles[role][index]

    def batch(rows):
        tokenized = np.zeros((len(rows), len(rows[0][2]) + 3), np.int32)
        for row, (_, role, text, _) in zip(tokenized, rows, strict=True):
            row[0], row[1], row[len(text) + 2] = 2, 7 - role, 1
            row[2 : len(text) + 2] = text
        return {
            "tokenized": tokenized,
            "embedding": np.stack([row[3] for row in rows]),
            "eos_pos": np.array([len(row[2]) + 2 for row in rows]),
            "idx": np.array([row[0] for row in rows], np.int32),
        }

    for epoch in range(job["epochs"]):
        samples = grain.MapDataset.range(len(is_query)).shuffle(epoch).map(sample)
        reading = grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)
        for window in samples.to_iter_dataset(reading).batch(65_536, batch_fn=list):
            window.sort(key=lambda row: -len(row[2]))
            cuts, start = [], 0
            while start < len(window):
                cuts.append(
                    (start, start := start + max(1, BATCH_TOKENS // (len(window[start][2]) + 3)))
                )
            for at in random.permutation(len(cuts)):
                yield batch(window[slice(*cuts[at])])


def private_memory():
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) * 1024 for line in status if line.startswith("RssAnon"))


def main(job):
    batches = iter(globals()[f"{job['loader']}_batches"](job))
    next(batches)
    first_batch = time.time()
    if job.get("together"):
        print(json.dumps("ready"), flush=True)
        sys.stdin.readline()
    samples = real_tokens = count = size = memory = checksum = 0
    started = time.time()
    for batch in batches:
        samples += len(batch["idx"])
        real_tokens += int(batch["eos_pos"].sum()) + len(batch["idx"])
        checksum += float(batch["embedding"][:, -1].sum()) + int(batch["tokenized"][:, -1].sum())
        size += batch["embedding"].nbytes + batch["tokenized"].nbytes
        count += 1
        if count % 100 == 1:
            memory = max(memory, private_memory())
    ended = time.time()
    result = {
        "first_batch": first_batch,
        "started": started,
        "ended": ended,
        "samples": samples,
        "rate": samples / (ended - started),
        "fill": real_tokens / (count * BATCH_TOKENS),
        "memory": memory,
        "batches": count,
        "bytes": size,
    }
    print(json.dumps(result), file=sys.__stdout__, flush=True)
    os._exit(0)  # mlx-data's threads can hang at exit


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))

"""The soak's shards, and what its token streams may serve of them."""

from collections import Counter
from itertools import groupby
from typing import NamedTuple

import numpy as np

from tests.support.root import SEP, flat
from tests.support.streaming import numbered

HEAD = 2
"""The documents that val.bin takes from each shard."""
RESERVED = "bench.bin"
_IDS_APART = 100_000
_BENCHMARK = numbered(100, [16, 40, 70])


class Landed(NamedTuple):
    targets: Counter
    """Those that an epoch of a packed stream counts. Each is known by the token before it."""
    masked: set
    """The tokens of its own whose targets its mask leaves out."""


class Shards:
    """Each shard has ids of its own, and among its documents copies of others.

    Most of those are of the benchmark and of the first shard's head, which every run holds out. One is of
    a document that nothing holds out, and so each copy of it counts.
    """

    def __init__(self, root, chance):
        self._root, self._chance, self._landed = root, chance, {}
        self._copied = []
        self._held_out = {token for doc in _BENCHMARK for token in doc}
        root.shard(RESERVED, _BENCHMARK, "<u4")

    def land(self, *, has_mask):
        chance, number = self._chance, len(self._landed) + 1
        lengths = [chance.randint(16, 60) for _ in range(HEAD + 1)]
        lengths += [chance.randint(2, 90) for _ in range(chance.randint(40, 400))]
        docs = numbered(number * _IDS_APART, lengths)
        self._held_out.update(*docs[:HEAD])
        self._copied = self._copied or [*_BENCHMARK, *docs[: HEAD + 1]]
        for copy in self._copied:
            docs.insert(chance.randint(HEAD, len(docs)), copy)
        ids = np.array(flat(docs), "<u4")
        is_trained = (np.arange(len(ids)) % 7 > 2) | (not has_mask)
        name = f"{'chat' if has_mask else 'web'}_{number}.bin"
        if has_mask:
            self._root.land(f"tokenized/{name}.loss", is_trained.tobytes())
        self._root.land(f"tokenized/{name}", ids.tobytes())

        inputs, counts = ids[:-1], is_trained[1:]
        is_served = (inputs != SEP) & ~np.isin(inputs, list(self._held_out))
        masked = inputs[~counts & (inputs // _IDS_APART == number)]
        self._landed[number] = Landed(
            Counter(inputs[is_served & counts].tolist()), set(masked.tolist())
        )

    def judge(self, steps):
        """Judge a token job's steps, each a list of its ranks' batches. A packed job must not repeat."""
        masked = set().union(*(shard.masked for shard in self._landed.values()))
        for _, epoch in groupby(map(_agreed, steps), lambda step: step[0].info.epoch):
            counted = Counter()
            for step in epoch:
                rows = np.concatenate([batch["tokens"] for batch in step])
                leaked = self._held_out.intersection(rows.ravel().tolist())
                assert not leaked, f"a held-out document is served: {step[0].info}"
                inputs = rows[:, :-1]
                if is_packed := "mask" in step[0]:
                    inputs = inputs[np.concatenate([batch["mask"] for batch in step])]
                    counted.update(inputs.tolist())
                is_right = masked.isdisjoint(inputs.ravel().tolist())
                assert is_right, f"a masked token counts: {step[0].info}"
            if is_packed:
                self._judge_epoch(counted, step[0])

    def _judge_epoch(self, counted, last):
        """Shards only land, so an epoch reads all of them up to some point."""
        newest, due = max(counted, default=0) // _IDS_APART, Counter()
        for number in range(1, newest + 1):
            due.update(self._landed[number].targets)
        assert counted <= due, f"a target counts twice in an epoch: {last.info}"
        if ends_epoch(last):
            assert counted == due, f"an epoch leaves out targets: {last.info}"


def ends_epoch(batch):
    return batch.position.after.epoch != batch.info.epoch


def _agreed(step):
    """The ranks are at one place, and those of a packed stream have weights of one count of targets."""
    places = {(batch.info.epoch, batch.info.step, batch.info.snapshot) for batch in step}
    assert len(places) == 1, f"ranks part: {places}"
    if "mask" in step[0]:
        counts = np.array([batch["mask"].sum() for batch in step])
        weights = np.array([batch.info.weight for batch in step])
        assert np.allclose(weights * counts.sum(), counts * len(step)), f"ranks part: {weights}"
    return step

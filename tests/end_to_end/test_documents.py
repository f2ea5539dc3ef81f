"""The index, packing and masks, with a real daemon."""

import json
import shutil
from itertools import islice

import numpy as np
import pytest

from shardfeed import Client, ShardChangedError
from tests.support import shards
from tests.support.batches import digests
from tests.support.commands import shardfeed_in_process
from tests.support.daemon import shardfeed, until, with_hook
from tests.support.root import SEP, documents, flat
from tests.support.streaming import numbered

pytestmark = pytest.mark.slow

CHAT, WEB = numbered(1000, [20, 7, 45] * 20), numbered(9000, [30] * 80)
MASK = np.array(flat(CHAT)) % 10 > 3


@pytest.fixture
def daemon(shared):
    shared.root.configure(shards={"separator": SEP}, val={"docs_per_source": 3})
    shards.put(shared.root, shards.olmo(CHAT, mask=MASK))
    shared.root.shard("web.bin", [*WEB[:40], CHAT[0], *WEB[40:]])
    return shared.serve()


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("tokens", {"pack": True, "mix": {"token_ids*": 1, "web*": 2}, "refresh_windows": 20}),
        ("tokens", {"documents": True, "mix": {"web*": 1}}),
        ("validation", {"pack": True}),
    ],
)
def test_every_transport_and_any_number_of_ranks_give_the_same_rows(daemon, run, kind, settings):
    def opened(target=daemon.root, shortcut=True, size=4, **share):
        return getattr(Client(target, shortcut=shortcut), kind)(
            32, size, run=run, **settings, **share
        )

    batches = list(opened())
    assert digests(opened(shortcut=False)) == digests(opened(daemon.endpoint)) == digests(batches)
    assert (kind == "validation") == any(CHAT[0][5] in batch["tokens"] for batch in batches)
    (first := opened()).skip(1)
    ranks = [opened(daemon.endpoint, size=2, rank=rank, world_size=2) for rank in range(2)]
    for rank in ranks:
        rank.load_state_dict(first.state_dict(), allow=["batch_size"])

    def counted(batches):
        return [
            token
            for one in batches
            for token in one["tokens"][:, 1:][one.get("mask", ...)].ravel().tolist()
        ]

    assert counted(one for step in zip(*ranks, strict=True) for one in step) == counted(batches[1:])


def test_looking_into_a_packed_stream(daemon, run):
    stream = daemon.client.tokens(64, 7, pack=True, run=run)
    steps, batches = stream.steps_left(), list(stream)
    origins = [origin for batch in batches for origin in stream.origins(batch)]
    real = [origin for origin in origins if origin[0]]
    assert (len(batches), origins[-1]) == (steps, ("", 0))
    assert sum(map(stream.step_rows, batches)) == len(real)
    assert stream.progress()["*"]["tokens"] == 64 * len(real)
    firsts = np.concatenate([batch["tokens"][:, 0] for batch in batches]).tolist()
    for (name, offset), token in zip(real, firsts, strict=False):
        assert np.fromfile(daemon.root / "tokenized" / name, "<u2")[offset] == token


def test_show_prints_each_document_of_a_row_and_marks_what_is_masked(daemon, tmp_path):
    stream = daemon.client.validation(29, 1, pack=True)
    (tmp_path / "state.json").write_text(json.dumps(stream.state_dict()))
    printed = [
        shardfeed_in_process("show", daemon.root, tmp_path / "state.json", "--skip", step).stdout
        for step in range(3)
    ]
    lines = [
        "  [masked: 1000 1001 1002 1003] 1004 1005 1006 1007 1008 1009 [masked: 1010 1011 1012 1013] "
        "1014 1015 1016 1017 1018 1019 4",
        "  [masked: 1020 1021 1022 1023] 1024 1025 1026 4",
    ]
    assert any(one.splitlines()[-2:] == lines for one in printed), printed


@pytest.mark.parametrize("shortcut", [True, False])
@pytest.mark.parametrize("damage", ["removed", "altered"])
def test_a_stream_rides_out_damage_to_the_cache_and_the_index(daemon, shortcut, damage):
    # Each case packs other rows, so that no process has their pages from an earlier one.
    seq_len = 33 + 2 * shortcut + (damage == "removed")
    client = Client(daemon.root, shortcut=shortcut)
    stream = client.tokens(seq_len, 2, pack=True)
    stream.skip(1)
    for path in (*daemon.root.stored("cache"), *daemon.root.stored("index")):
        if damage == "removed":
            path.unlink()
        else:
            path.write_bytes(b"\xff" + path.read_bytes()[1:])
    assert digests(stream) == digests(client.tokens(seq_len, 2, pack=True))[1:]


@pytest.mark.parametrize("shortcut", [True, False])
def test_a_reader_learns_of_an_edit_that_it_cannot_see_and_the_remedy_works(shared, run, shortcut):
    docs = shared.root.configure(val={"sources": ["b.bin"]}).shard("a.bin", documents(1, 30_000))
    shared.root.shard("b.bin", documents(2, 300))
    client, before = Client(shared.root, shortcut=shortcut), shared.serve().corpus()
    stream = client.tokens(64, 4, run=run, prefetch=1)
    next(stream)
    docs[150][0] += 1
    shared.root.shard("a.bin", docs)
    until(lambda: shared.corpus() != before)
    with pytest.raises(ShardChangedError, match=r"a\.bin has changed"):
        list(islice(stream, 400))
    resumed = client.tokens(64, 4)
    resumed.load_state_dict(stream.state_dict())
    assert {name for batch in resumed for name, _ in resumed.origins(batch)} == {"b.bin"}


SLOW_INDEXING = """\
    if event == 'open' and str(details[0]).endswith('.bin') and '/tokenized/' in str(details[0]):
        frame = sys._getframe()
        while frame and frame.f_code.co_name != 'index_shard':
            frame = frame.f_back
        if frame:
            with open(os.environ['READS'], 'a') as log:
                print(os.path.basename(details[0]), file=log)
            __import__('time').sleep(0.1)"""


@pytest.fixture
def slow_root(root, tmp_path):
    """Forty shards, and an environment in which each takes a tenth of a second to index."""
    root.configure(val={"docs_per_source": 1, "group_by": "^()."})
    for number in range(40):
        root.shard(f"{number:02}.bin", documents(number, 20))
    return {**with_hook(tmp_path, SLOW_INDEXING), "READS": str(tmp_path / "reads")}


def test_the_timeout_does_not_run_while_the_index_makes_progress(root, slow_root, serve, caplog):
    shutil.move(root / "tokenized", root / "staged")
    daemon = serve(root, env=slow_root)
    shutil.move(root / "staged", root / "tokenized")
    until(lambda: daemon.status()["jobs"]["index"].get("progress", {}).get("done"))
    assert root.val
    assert "index" in shardfeed_in_process("status", root).stdout
    stream = Client(root, timeout=2).tokens(16, 1)
    assert len({name for batch in stream for name, _ in stream.origins(batch)}) == 40
    assert "The daemon is indexing the shards, and has read" in caplog.text


def test_a_kill_loses_at_most_one_shards_work_and_build_finishes_it(
    root, slow_root, serve, tmp_path
):
    shutil.move(root / "tokenized", root / "staged")
    daemon = serve(root, env=slow_root)
    shutil.move(root / "staged", root / "tokenized")
    until(lambda: daemon.status()["jobs"]["index"]["shards"] >= 10)
    daemon.kill()
    for _ in range(2):
        assert shardfeed("build", root, env=slow_root).returncode == 0
    reads = (tmp_path / "reads").read_text().split()
    assert (len(set(reads)), len(root.stored("index"))) == (40, 40)
    assert len(reads) <= 41

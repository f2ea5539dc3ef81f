"""`shardfeed inspect ROOT`."""

import json

import numpy as np
import pytest

from shardfeed import Client
from shardfeed.daemon.corpus import census
from tests.support.commands import shardfeed_in_process
from tests.support.daemon import shardfeed, until
from tests.support.raw_files import TEXTS, parquet, with_tokenizer
from tests.support.root import flat, val_of

pytestmark = pytest.mark.slow
COUNTS = "shards", "documents", "tokens", "duplicates", "validation_copies"


def document(number, length=19):
    return [1000 + number, *range(100, 99 + length)]


def inspected(root, *options, run=shardfeed_in_process):
    done = run("inspect", root, "--json", *options)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def counts_in(found):
    return {name: tuple(source[key] for key in COUNTS) for name, source in found["sources"].items()}


def test_the_counts_are_the_same_with_no_daemon_with_one_and_in_several_sweeps(
    root, serve, monkeypatch
):
    root.configure(
        val={
            "docs_per_source": 2,
            "group_by": "^(.+?)__",
            "reserved": ["quiz*"],
            "sources": ["code*", "web*"],
        }
    )
    root.shard("code__0.bin", map(document, [0, 1, 2, 10, 2, 2]))
    root.shard("quiz__0.bin", map(document, [20, 21]))
    root.shard("web__0.bin", [*map(document, [10, 11, 12, 0, 20]), [7, 8], [7, 8]])
    root.shard("web__1.bin", map(document, [13, 11, 14]))
    expected = {"code": (1, 6, 120, 2, 1), "quiz": (1, 2, 40, 0, 0), "web": (2, 10, 166, 5, 3)}
    alone = inspected(root, run=shardfeed)
    assert counts_in(alone) == expected
    lengths = alone["sources"]["web"]["lengths"]
    assert [tuple(one.values()) for one in lengths["histogram"]] == [
        (2, 3, 2),
        (4, 7, 0),
        (8, 15, 0),
        (16, 31, 8),
    ]
    assert (lengths["mean"], lengths["longest"]) == (16.6, 20)

    serve(root)
    monkeypatch.setattr(census, "_HASHES_AT_ONCE", 4)
    assert inspected(root) == alone


def test_a_copy_of_a_shard_has_copies_of_its_validation_documents(shared):
    shared.root.configure(val={"docs_per_source": 2, "group_by": "^(.+?)__"})
    for name in ("web__0.bin", "web__1.bin"):
        shared.root.shard(name, map(document, range(5)))
    assert counts_in(inspected(shared.serve().root)) == {"web": (2, 10, 200, 5, 2)}


def test_what_a_seq_len_does_is_what_streams_then_give(shared):
    lengths = np.random.default_rng(0).integers(16, 90, 200).tolist()
    shared.root.configure(val={"docs_per_source": 3})
    trained = shared.root.shard("a.bin", list(map(document, range(200), lengths)))[3:]
    source = inspected(shared.serve().root, "--seq-len", "64")["sources"]["a.bin"]
    tokens = np.array(flat(trained), np.uint16)
    windows = [tokens[at : at + 65].tobytes() for at in range(0, len(tokens), 64)]
    cut = [one for one in trained if not any(val_of([one]) in window for window in windows)]
    assert source["cut_by_windows"] == len(cut) / 197
    assert source["split_by_packing"] == sum(len(one) > 64 for one in trained) / 197
    rows = [batch["mask"].sum() for batch in Client(shared.root).tokens(64, 1, pack=True)]
    pieces = 197 + sum(len(one) > 64 for one in trained)
    assert source["packed_fill"] == (sum(rows) + pieces) / (len(rows) * 65)


def test_both_kinds_of_set_have_the_lengths_that_a_stream_gives(root, serve):
    with_tokenizer(root)
    root.calibration("old", samples=50, width=12)
    for part in (0, 1):
        root.land(
            f"sets/new/{part}.parquet", parquet({"text": TEXTS, "embedding": [[1.0, 2.0]] * 40})
        )
    client, sets = serve(root).client, inspected(root)["sets"]
    for name, samples, width in (("old", 50, 12), ("new", 80, 2)):
        lengths = np.concatenate(
            [batch["eos_pos"] + 1 for batch in client.calibration(name, role="doc")]
        )
        found = sets[name]
        assert (found["samples"], found["width"], found["tokens"], found["lengths"]["longest"]) == (
            samples,
            width,
            lengths.sum(),
            lengths.max(),
        )


def test_names_stay_text_and_a_rejected_shard_is_named(shared):
    shared.root.configure(val={"docs_per_source": 1})
    shared.root.shard("[red]\x1b[2J.bin", map(document, [0, 1, 1, 1]))
    shared.serve().root.land("tokenized/cut.bin", b"odd")
    until(shared.problems)
    done = shardfeed_in_process("inspect", shared.root, "--seq-len", "8")
    assert (done.returncode, "cut.bin" in done.stderr, "\x1b" in done.stdout) == (1, True, False)
    assert "[red]\\x1b[2J.bin 1 4 80 50.0% 0" in " ".join(done.stdout.split())


def test_a_folder_that_is_no_root_is_left_alone(root):
    root.shard("a.bin", [document(0)])
    done = shardfeed_in_process("inspect", root / "tokenized")
    assert (done.returncode, "Give a data root" in done.stderr) == (1, True)
    assert [path.name for path in (root / "tokenized").iterdir()] == ["a.bin"]


def test_a_root_with_no_index_is_refused_with_the_key(root):
    root.configure(shards={"index": False}).shard("a.bin", map(document, range(300)))
    done = shardfeed("inspect", root)
    assert (done.returncode, "shards.index" in done.stderr) == (2, True)

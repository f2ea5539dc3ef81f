"""Packing documents into rows, and the files that hold the result. No daemon takes part."""

import hashlib
from collections import Counter
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardfeed.protocol.streams import packing
from shardfeed.protocol.streams.packing import packed_rows
from shardfeed.protocol.streams.runs import Runs, mask_edges, ranges
from shardfeed.protocol.streams.tokens.tables import (
    TableLostError,
    TableWriter,
    count_rows,
    read_rows,
)
from shardfeed.protocol.streams.validation.piece import Piece, joined


def bounds_of(lengths):
    return np.array(list(pairwise([0, *np.cumsum(lengths).tolist()])))


def packed(lengths, seq_len, chunks=1):
    return Runs.joined(packed_rows(np.array_split(bounds_of(lengths), chunks), seq_len))


def offsets_in(runs, seq_len):
    """Return the rows, with each token's offset in its shard, and -1 for padding."""
    rows = np.full((len(runs.counts), seq_len + 1), -1)
    rows.flat[ranges(runs.places(seq_len + 1), runs.lengths)] = ranges(runs.starts, runs.lengths)
    return rows


def log_normal(count):
    return np.clip(np.random.default_rng(0).lognormal(6, 1, count).astype(int), 2, None)


@given(st.lists(st.integers(1, 40), min_size=1, max_size=40), st.integers(1, 16), st.data())
def test_every_trained_target_counts_once_and_has_its_own_input(lengths, seq_len, data):
    is_trained = np.array(
        data.draw(st.lists(st.booleans(), min_size=sum(lengths), max_size=sum(lengths)))
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(packing, "_BLOCK_PIECES", data.draw(st.integers(1, 12)))
        runs = packed(lengths, seq_len).masked(mask_edges(is_trained))
    rows, (positions, mask) = offsets_in(runs, seq_len), runs.positions_and_mask(seq_len)
    is_trained[bounds_of(lengths)[:, 0]] = False
    assert sorted(rows[:, 1:][mask].tolist()) == np.flatnonzero(is_trained).tolist()
    assert (rows[:, 1:][mask] == rows[:, :-1][mask] + 1).all()
    assert runs.targets().tolist() == mask.sum(axis=1).tolist()
    pieces = Counter()
    for row, own in zip(rows[:, :-1].tolist(), positions.tolist(), strict=True):
        for first, stop in pairwise([*np.flatnonzero(np.equal(own, 0)).tolist(), seq_len]):
            assert own[first:stop] == list(range(stop - first))
            owners = set(
                np.searchsorted(np.cumsum(lengths), row[first:stop], side="right").tolist()
            )
            assert len(owners) == 1
            pieces[owners.pop()] += row[first] >= 0
    assert all(pieces[at] <= 1 for at, length in enumerate(lengths) if length <= seq_len + 1)


@pytest.mark.parametrize("seq_len", [1024, 8192])
def test_rows_of_short_documents_are_nearly_full(seq_len):
    assert packed(log_normal(20_000), seq_len).tokens().mean() > 0.99 * (seq_len + 1)


@pytest.mark.parametrize("chunks", [1, 7])
def test_the_rows_never_change_however_the_documents_are_read(chunks):
    runs = packed(np.arange(20_000) * 7919 % 1500 + 1, 1024, chunks)
    columns = b"".join(one.astype("<i8").tobytes() for one in runs[:3])
    assert hashlib.sha256(columns).hexdigest()[:16] == "740d2b2eb7620719"


@pytest.fixture
def table(tmp_path):
    runs = packed(log_normal(900), 1024).masked(np.arange(0, 10**6, 301))
    with open(path := str(tmp_path / "table"), "wb") as file:
        writer = TableWriter(file, 1024)
        for rows in np.array_split(np.arange(len(runs.counts)), 3):
            writer.add(runs.take(rows))
        writer.finish()
    return path, runs


def test_a_table_gives_its_rows_in_any_order(table):
    path, runs = table
    order = np.random.default_rng(0).permutation(count_rows(path))
    read = read_rows([(path, row) for row in order.tolist()], 1024)
    assert [one.tolist() for one in read] == [one.tolist() for one in runs.take(order)]


@pytest.mark.parametrize("at", [0, 999, -30, -60])
def test_a_table_with_an_altered_byte_gives_no_rows(table, at):
    path, runs = table
    with open(path, "r+b") as file:
        data = bytearray(file.read())
        data[at] ^= 1
        file.seek(0)
        file.write(data)
    with pytest.raises(TableLostError):
        read_rows([(path, row) for row in range(len(runs.counts))], 1024)


def test_a_piece_has_the_first_format_unless_its_mask_leaves_something_out():
    plain = Piece(b"aabbccddee", np.array([2, 5]))
    assert (
        plain._replace(mask=np.ones(5, bool)).dump()
        == plain.tokens + np.array([2, 5, 2], "<u8").tobytes()
    )
    masked = Piece.parse(plain._replace(mask=np.array([0, 1, 0, 0, 1], bool)).dump())
    both = Piece.parse(joined([(Piece.parse(plain.dump()), 1), (masked, 2)], width=2).dump())
    assert (both.tokens, both.ends.tolist()) == (b"aabbaabbccddee", [2, 4, 7])
    assert both.mask.tolist() == [1, 1, 0, 1, 0, 0, 1]

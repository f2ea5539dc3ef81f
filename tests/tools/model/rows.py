"""What a token stream's step holds: which tokens of which shards, and how the stream has cut those."""

from typing import NamedTuple

import numpy as np

from shardfeed.protocol.streams.tokens.ledger import read_ledger
from shardfeed.protocol.streams.tokens.plan import plan_round
from tests.support.root import SEP
from tests.tools.model.contents import content_of, is_trained, places_in


class Row(NamedTuple):
    origin: int
    start: int
    """The position of its first token."""
    targets: list
    """The positions of the targets that count."""
    quotes: set
    """Those that it has a token of."""


class Entry(NamedTuple):
    """A part of a shard that the round takes rows from.

    Where it lies and how many rows it has is the stream's own word, since hold-outs are judged apart.
    """

    origin: int
    span: tuple


def entries_of(step):
    """Return the name of each entry that has been cut into rows."""
    ledger, seq_len = _ledger_of(step), step.settings["seq_len"]
    return {
        Entry(step.files.shards[shard.name].origin, ledger.table.span_of(at, seq_len)): shard.name
        for at, shard in enumerate(ledger.shards)
        if ledger.live[at] and at not in ledger.by_content.uncut
    }


def rows_of(step):
    """Return the step's rows, in the order of the ranks. The fillers of a packed stream are left out."""
    rows = step.column("tokens")
    if not step.settings.get("pack"):
        return [_window(_origin_of(step, at, row), row.tolist()) for at, row in enumerate(rows)]
    masks = step.column("mask")
    while rows and (rows[-1] == SEP).all():
        rows.pop()
        assert not masks.pop().any(), "a filler has a target"
    return [
        _packed(_origin_of(step, at, row), row.tolist(), masks[at].tolist())
        for at, row in enumerate(rows)
    ]


def _ledger_of(step):
    return read_ledger(step.position.settings, step.position.segment)


def _origin_of(step, slot, row):
    """A row that has nothing but quotes does not say where it is from, so the round's plan must."""
    if places := places_in(row):
        return places[0][0]
    cursor, ledger = step.position.start, _ledger_of(step)
    plan = plan_round(step.position.settings, cursor.epoch, cursor.round, ledger)
    entry = np.concatenate(list(plan.draws(cursor.offset)))[slot, 0]
    return step.files.shards[ledger.shards[entry].name].origin


def _window(origin, row):
    content, first = content_of(origin), int(row[0] == SEP)
    start = _positions(origin, row)[first] - first
    assert row == content.tokens[start : start + len(row)], f"a row is in no shard: {row}"
    return Row(origin, start, list(range(start + 1, start + len(row))), _quotes(origin, row))


def _packed(origin, row, mask):
    """Each token but a separator is followed by its own target. Any other target must not count."""
    positions, tokens, targets = _positions(origin, row), content_of(origin).tokens, []
    for position, following, counts in zip(positions, row[1:], mask, strict=False):
        if position is None:
            assert not counts, f"padding or a document's first token counts: {row}"
            continue
        assert following == tokens[position + 1], f"a row is in no shard: {row}"
        if is_trained(origin, position + 1):
            assert counts, f"a target does not count: {following} in {row}"
            targets.append(position + 1)
        else:
            assert not counts, f"a masked token counts: {following} in {row}"
    return Row(origin, positions[0], targets, _quotes(origin, row))


def _positions(origin, row):
    """Return the position of each token, or None for a separator."""
    places = content_of(origin).places
    assert places.keys() >= set(row) - {SEP}, f"a row is in no shard: {row}"
    return list(map(places.get, row))


def _quotes(origin, row):
    content = content_of(origin)
    positions = set(map(content.places.get, row))
    return {quote for quote, copy in content.quotes.items() if not positions.isdisjoint(copy)}

"""What a token stream's ledger makes of shards that are renamed, copied, grown or held out anew."""

import json
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardfeed.daemon.corpus.holdouts import with_holdouts_of
from shardfeed.daemon.corpus.identity import successors
from shardfeed.daemon.feeder.segments.tokens.join import join
from shardfeed.protocol.streams.cursor import Cursor
from shardfeed.protocol.streams.paged_ledger import PagedLedger
from shardfeed.protocol.streams.tokens.ledger import MAX_SHARDS, Ledger, read_ledger
from shardfeed.protocol.streams.tokens.plan import RoundPlan
from shardfeed.protocol.streams.tokens.settings import TokenSettings
from shardfeed.protocol.streams.tokens.shard import Shard

SETTINGS = TokenSettings(4, 1, 0, 7)


def shard(name, origin, tokens=100, held_out=10):
    return Shard(name, "<u2", 0, tokens, f"{origin}:{tokens}", held_out)


class GrowthByDigest:
    """A shard's digest names its origin."""

    def has_grown(self, before, now):
        return (
            now.tokens > before.tokens and now.digest.split(":")[0] == before.digest.split(":")[0]
        )

    def candidates(self, gone, new):
        return [range(len(gone))] * len(new)


GROWTH = GrowthByDigest()


def joined(ledger, *shards):
    """Return the new ledger, passed through JSON as a checkpoint is, and the warnings."""
    after, changes = join(SETTINGS, ledger, sorted(shards), GROWTH)
    paged = PagedLedger.of(json.loads(json.dumps(dict(after.paged()))))
    return read_ledger(SETTINGS, Cursor(ledger=paged)), " ".join(changes.warnings())


def holdouts(ledger):
    return {one.name: one.held_out for one in ledger.shards}


def epoch_of(snapshots):
    """The slots of a whole epoch, whose n-th round reads the n-th snapshot, or the last."""
    ledger, slots = Ledger(), []
    for round_ in range(99):
        ledger, _ = joined(ledger, *snapshots[min(round_, len(snapshots) - 1)])
        plan = RoundPlan(SETTINGS, 0, round_, ledger)
        slots += [slot for piece in plan.draws(0) for slot in piece.tolist()]
        if plan.ends_epoch:
            return slots
        ledger = plan.completed(plan.slots)
    raise AssertionError("the epoch never ends")


@pytest.mark.slow
@given(st.lists(st.permutations("abcde"), max_size=8))
def test_no_series_of_renames_changes_an_epoch(namings):
    def snapshot(names):
        return [shard(name, origin, 60 + 20 * origin) for origin, name in enumerate(names[:3])]

    assert epoch_of([snapshot("abc"), *map(snapshot, namings)]) == epoch_of([snapshot("abc")])


def test_a_shard_that_is_away_for_a_round_and_comes_back_renamed_and_grown():
    ledger = replace(joined(Ledger(), shard("a", 1), shard("z", 2))[0], taken=[5, 3])
    ledger, warned = joined(ledger, shard("z", 2))
    assert "gone or changed" in warned
    ledger, warned = joined(ledger, shard("b", 1, 200), shard("z", 2))
    assert list(ledger.shards) == [shard("b", 1, 200), shard("z", 2), shard("b", 1, 200)]
    assert (ledger.taken, ledger.live, warned) == ([5, 3, 0], [True] * 3, "")
    # The 22 windows that it had end at token 98, and the added ones go on from there.
    assert [span[:3] for span in ledger.table.spans.values()] == [(10, 100, 22), (98, 200, 25)]


def test_a_copy_is_not_taken_for_its_original():
    known = [shard("a", 1), shard("b", 1)]
    assert successors(known, [shard("b", 1)], GROWTH) == [None, shard("b", 1)]


@pytest.mark.parametrize(
    ("later", "expected"),
    [
        (shard("a", 1, held_out=3), 10),
        (shard("renamed", 1, held_out=0), 10),
        (shard("a", 1, 200, held_out=0), 10),
        (shard("renamed", 1, 200, held_out=0), 10),
        (shard("a", 1, held_out=30), 30),
        (shard("a", 2, held_out=3), 3),
        (shard("a", 2, 200, held_out=3), 3),
    ],
)
@pytest.mark.parametrize("epochs_away", [0, 2])
def test_a_holdout_never_shrinks_and_belongs_to_its_content(later, expected, epochs_away):
    ledger = joined(Ledger(), shard("a", 1))[0].for_next_epoch()
    for _ in range(epochs_away):
        ledger = joined(ledger, shard("z", 9))[0].for_next_epoch()
    ledger, warned = joined(ledger, later)
    assert holdouts(ledger) == {later.name: expected}
    assert ("may train on" in warned) == (expected == 30)
    assert with_holdouts_of([shard("a", 1)], [later], GROWTH)[0].held_out == expected


@pytest.mark.parametrize("size", [100, 200], ids=["as it joined", "grown"])
def test_a_copy_that_lands_after_val_was_lowered_holds_out_as_much_as_its_original(size):
    ledger, _ = joined(Ledger(), shard("a", 1))
    ledger, _ = joined(ledger, shard("a", 1, size, held_out=2), shard("copy", 1, size, held_out=2))
    assert holdouts(ledger) == {"a": 10, "copy": 10}


def test_a_shard_that_is_reserved_in_mid_epoch_is_never_drawn_again():
    ledger = replace(joined(Ledger(), shard("a", 1))[0], taken=[5], carry=[(0, 1)])
    ledger, warned = joined(ledger, shard("a", 1, held_out=100))
    assert "may train on" in warned
    for later in (ledger, ledger.for_next_epoch()):
        assert RoundPlan(SETTINGS, 0, 1, joined(later, shard("a", 1))[0]).slots == 0


def test_a_copy_that_joined_half_done_leaves_the_epoch_once_it_is_known_for_one():
    ledger, _ = joined(Ledger(), shard("a", 1), shard("copy", 1, 50, held_out=0))
    for _ in range(2):
        ledger, warned = joined(ledger, shard("a", 1), shard("copy", 1))
        assert ledger.live == [True, False]
        assert "copy has grown since it joined this epoch, and now has the content" in warned
    ledger, _ = joined(ledger.for_next_epoch(), shard("a", 1), shard("copy", 1))
    assert (holdouts(ledger), ledger.live) == ({"a": 10, "copy": 10}, [True, True])


@pytest.mark.slow
def test_no_holdout_is_forgotten_however_many_shards_have_gone():
    gone = [shard(f"s{number}", number) for number in range(MAX_SHARDS + 1)]
    assert Ledger(earlier=gone).for_next_epoch().earlier == gone

"""What a token stream owes to documents: no copy of a held-out one, and each packed target once."""

import math
from collections import defaultdict

from tests.support.root import SEP
from tests.tools.model.contents import content_of, is_trained


class CopyJudge:
    """No copy of a document of the validation version, or of a reserved shard, is served.

    A warning excuses the copies in the shards that it names, but only of the documents that have come to
    be held out since the epoch began.
    """

    def __init__(self):
        self._since_epoch_began, self.warned_of = set(), set()

    def judge(self, step, rows):
        held_out = step.validated_quotes | step.files.reserved_quotes()
        is_first_round = step.position.segment.round == 0
        self._since_epoch_began = held_out if is_first_round else self._since_epoch_began & held_out
        for row in rows:
            assert not row.quotes & self._since_epoch_began, f"a held-out copy is served: {row}"
            if row.quotes & held_out:
                assert row.origin in self.warned_of, f"a held-out copy is served, unwarned: {row}"


class EpochJudge:
    """In a packed stream that reads each source through once, every target counts in each epoch.

    That is owed for each shard that the epoch had no reason to pass over, however it has grown. The
    exceptions are its head, and the quotes that any stream has had a reason to hold out.
    """

    def __init__(self):
        self._epoch, self._rule, self._is_whole = None, None, False
        self._names, self._disturbed, self._counted = {}, set(), defaultdict(set)

    def judge(self, step, rule, rows, heads):
        """`heads` has, by origin, how many tokens the stream says that it holds out."""
        if step.info.epoch != self._epoch:
            self._epoch, self._is_whole = step.info.epoch, step.position.segment.round == 0
            self._names, self._disturbed, self._counted = {}, set(), defaultdict(set)
        # A mixture that has just changed may begin an epoch within a pass, which a shard may sit out.
        self._is_whole &= self._rule in (None, rule)
        self._rule = rule
        self._note_disturbances(step.files.shards)
        for row in rows:
            self._counted[row.origin].update(row.targets)
        if step.ends_epoch and self._is_whole and rule.exhausted in (None, "drop"):
            for name, shard in step.files.shards.items():
                if rule.reads(name) and shard.origin not in self._disturbed:
                    self._require_every_target(shard, heads, step.past)

    def _note_disturbances(self, shards):
        """A shard that takes another's name waits for the next pass."""
        for name, shard in shards.items():
            if self._names.setdefault(name, shard.origin) != shard.origin:
                self._disturbed.add(shard.origin)

    def _require_every_target(self, shard, heads, past):
        origin, content = shard.origin, content_of(shard.origin)
        head = min(heads.get(origin, math.inf), past.most_held_out(origin))
        spared = {at for quote in past.held_out_quotes for at in content.quotes.get(quote, ())}
        due = {
            at + 1
            for at in range(head, shard.size)
            if content.tokens[at] != SEP and at not in spared and is_trained(origin, at + 1)
        }
        lost = sorted(due - self._counted[origin])
        assert not lost, f"an epoch leaves out targets: {lost} of shard {origin}"


def judge_packed_step(step, rule, rows):
    """Only an epoch's last step is filled up, and the ranks' weights are of one count of targets."""
    may_be_filled = step.ends_epoch and not rule.may_repeat
    assert may_be_filled or len(rows) == len(step.column("tokens")), "a step has needless fillers"
    total = sum(len(row.targets) for row in rows)
    for rank, batch in step.batches.items():
        counted = batch["mask"].sum() * len(step.batches)
        assert math.isclose(batch.info.weight * total, counted, rel_tol=1e-6), (
            f"ranks part: rank {rank} has the weight {batch.info.weight}, for {counted} of {total}"
        )

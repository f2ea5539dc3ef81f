"""What a trainer is told about the shards as a round begins."""

from dataclasses import dataclass, field, replace
from itertools import compress

from shardfeed.daemon.corpus import holdouts
from shardfeed.protocol.streams.tokens.ledger import Ledger
from shardfeed.protocol.streams.tokens.settings import TokenSettings, names_read
from shardfeed.protocol.streams.tokens.shard import Shard
from shardfeed.protocol.text import listed


@dataclass
class Changes:
    """The names of the shards whose changes the trainer should hear of."""

    lost: list[str] = field(default_factory=list)
    exposed: list[str] = field(default_factory=list)
    """The shards of which validation now takes more than the stream held out."""
    copies: list[str] = field(default_factory=list)
    """The shards that joined while they were half copied."""
    stale: list[str] = field(default_factory=list)
    """The shards that still give copies of documents that have come to be held out."""

    def note(self, before: Shard, now: Shard) -> None:
        """Record how a shard has changed since it joined this epoch, or an earlier one."""
        if holdouts.is_exposed(before, now):
            self.exposed.append(now.name)

    def each_once(self) -> "Changes":
        """Return the changes without the repeats that a shard with several entries gives."""
        return Changes(*(list(dict.fromkeys(names)) for names in vars(self).values()))

    def of_concern(self, settings: TokenSettings, ledger: Ledger) -> "Changes":
        """Return the changes to the shards that the stream reads.

        A possible leak is also reported for a shard that the job may have read under an earlier mix.
        If the job has rows in its history, or from a shard that has gone, that can be any shard,
        since shards may have been renamed or copied.
        """
        kept = names_read(settings, [name for names in vars(self).values() for name in names])
        told = Changes(*([name for name in names if name in kept] for names in vars(self).values()))
        if kept.issuperset([*self.exposed, *self.copies]):
            return told
        has_given = ledger.served() > 0
        if ledger.history.paged or not all(compress(ledger.live, has_given)):
            return replace(told, exposed=self.exposed, copies=self.copies)
        kept = kept.union(compress(ledger.table.names, has_given))
        exposed, copies = (
            [name for name in one if name in kept] for one in (self.exposed, self.copies)
        )
        return replace(told, exposed=exposed, copies=copies)

    def warnings(self, *, is_mixture: bool = False) -> tuple[str, ...]:
        warnings = []
        if self.lost:
            warnings.append(
                f"These shards are gone or changed, and leave this epoch: {listed(self.lost)}. "
                "A changed shard rejoins "
                + ("with its source's next pass." if is_mixture else "in the next one.")
            )
        if self.exposed:
            warnings.append(
                f"[val] now asks for more of {listed(self.exposed)} than this stream held out, so "
                "newer versions of val.bin hold tokens that it may train on, or has trained on. "
                "Keep validating on the version that the run began with."
            )
        if self.copies:
            warnings.append(
                f"{listed(self.copies)} has grown since it joined this epoch, and now has the content "
                "of another shard with validation tokens, as a copy does that joined half done. The "
                "stream may have trained on those, and leaves it out until the next epoch. To be sure, "
                "go back to a checkpoint from before it landed, under a new run name."
            )
        if self.stale:
            warnings.append(
                f"There are copies in {listed(self.stale)} of documents that were not held out when this "
                "stream began to read there. They leave with "
                + ("their source's next pass." if is_mixture else "the next epoch.")
            )
        return tuple(warnings)

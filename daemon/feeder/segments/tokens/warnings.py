"""What a trainer is told as a round begins: which shards changed, and which sources have no shard."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import compress

from shardfeed.daemon.corpus import holdouts
from shardfeed.protocol.errors import NotReadyError, UsageError
from shardfeed.protocol.streams.tokens.ledger import Ledger
from shardfeed.protocol.streams.tokens.mixture import Mixture
from shardfeed.protocol.streams.tokens.names import NameMatcher
from shardfeed.protocol.streams.tokens.quotas import NO_STAGE, weights_at
from shardfeed.protocol.streams.tokens.settings import TokenSettings, names_read, sources_of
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
    grown_in_epoch: list[str] = field(default_factory=list)
    grown_before_epoch: list[str] = field(default_factory=list)

    def note(self, before: Shard, now: Shard, *, in_this_epoch: bool) -> None:
        """Record how a shard has changed since it joined this epoch, or an earlier one."""
        if holdouts.is_exposed(before, now):
            self.exposed.append(now.name)
        if now.tokens > before.tokens and not now.is_held_out_whole:
            (self.grown_in_epoch if in_this_epoch else self.grown_before_epoch).append(now.name)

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

    def warnings(self, epoch: int, *, is_mixture: bool = False) -> list[str]:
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
        for names, first in ((self.grown_before_epoch, epoch), (self.grown_in_epoch, epoch + 1)):
            if names:
                warnings.append(
                    f"These shards grew after they joined an epoch, as one does that is still being "
                    f"copied: {listed(names)}. That epoch reads them at their old size, and the rest "
                    f"is read from epoch {first} on. Land shards under a temporary name to avoid this."
                )
        return warnings


def require_sources(settings: TokenSettings, mixture: Mixture) -> None:
    """Raise if the mixture lacks a source that it needs.

    A new mixture needs a shard in every source that has weight. A new stage needs each of its sources to
    have had a shard at some time. After that, one source with a shard is enough.
    """
    empty, filled = _with_weight(settings, mixture)
    if empty and mixture.counts.stage == NO_STAGE:
        present = compress(mixture.ledger.table.names, mixture.ledger.live)
        raise UsageError(_no_shard(empty[0], list(present)))
    stage, _ = weights_at(settings, mixture.counts.rows)
    if stage != mixture.counts.stage and (absent := _never_had_a_shard(settings, mixture, empty)):
        assert settings.mix is not None
        raise NotReadyError(
            f"The stage of mix at {settings.mix[stage].tokens:,} tokens reads {_keys(absent)}, which "
            "has never had a shard. Land one, or load the state with another mix and "
            'allow=["mix"]. With snapshot=, or pins from before the shard landed, also take a new '
            "run name and no snapshot=."
        )
    if not filled:
        raise NotReadyError(
            f"No source that has weight in mix has a shard to read now: {_keys(empty)}. Land "
            'some, or load the state with another mix and allow=["mix"].'
        )


def source_warnings(settings: TokenSettings, mixture: Mixture) -> list[str]:
    """Return the warnings about sources that have no shard. A client shows each text only once."""
    empty, _ = _with_weight(settings, mixture)
    warnings = [
        f"The source {key!r} of mix has no shard to read, so the others take its share meanwhile."
        for key in empty
    ]
    if later := _never_had_a_shard(settings, mixture, _empty_later(settings, mixture)):
        warnings.append(
            f"A later stage of mix reads {_keys(later)}, which has no shard yet. Check the key, or "
            "land shards before that stage begins: the stream stops there without them."
        )
    return warnings


def _with_weight(settings: TokenSettings, mixture: Mixture) -> tuple[list[str], list[str]]:
    """Return the keys of the weighted sources that have no window, and those of the others."""
    _, weights = weights_at(settings, mixture.counts.rows)
    sources = zip(settings.sources, weights, mixture.counts.sizes, strict=True)
    sizes = {key: size for key, weight, size in sources if weight}
    return [key for key in sizes if not sizes[key]], [key for key in sizes if sizes[key]]


def _empty_later(settings: TokenSettings, mixture: Mixture) -> list[str]:
    """Return the keys of the sources that have no window, and that a later stage gives weight."""
    assert settings.mix is not None
    stage, _ = weights_at(settings, mixture.counts.rows)
    wanted = {key for later in settings.mix[stage + 1 :] for key, weight in later.weights if weight}
    sources = zip(settings.sources, mixture.counts.sizes, strict=True)
    return [key for key, size in sources if key in wanted and not size]


def _never_had_a_shard(settings: TokenSettings, mixture: Mixture, keys: list[str]) -> list[str]:
    if not keys:
        return []
    ledger = mixture.ledger
    known = (
        shard for shard in (*ledger.shards, *ledger.earlier) if shard.windows(settings.seq_len)
    )
    had = set(sources_of(tuple(shard.name for shard in known), settings.sources).tolist())
    had.update(source for source, rows in enumerate(mixture.rows_served()) if rows)
    return [key for key in keys if settings.sources.index(key) not in had]


def _no_shard(key: str, names: Sequence[str]) -> str:
    if matched := NameMatcher(set(names)).match(key).names:
        return (
            f"The source {key!r} of mix has nothing to read. It matches {listed(matched)}, but each "
            "of those belongs to an earlier key, is held out, or is shorter than a row. Put the "
            "narrower key first, or give this one the weight 0."
        )
    return (
        f"The key {key!r} of mix matches no shard. The names are {listed(sorted(names), 20)}. "
        'Give one of those, or a glob such as "web*".'
    )


def _keys(keys: list[str]) -> str:
    return listed(list(map(repr, keys)))


def unseparated_warnings(
    settings: TokenSettings, ledger: Ledger, unseparated: frozenset[str]
) -> tuple[str, ...]:
    """Warn a stream with `documents` of the shards in which only an index shows where documents end."""
    names = ledger.table.names
    indexes = [
        index
        for index, name in enumerate(names)
        if name in unseparated and not ledger.shards[index].is_held_out_whole
    ]
    if settings.mix:
        sources = sources_of(names, settings.sources)
        indexes = [index for index in indexes if sources[index] < len(settings.sources)]
    if not indexes:
        return ()
    return (
        f"documents=True goes by separators, and {listed([names[index] for index in indexes])} has an "
        "index but no shards.separator. So its documents are not kept apart. Check that key, or "
        "tokenize again with a separator after each document (Megatron's --append-eod).",
    )

"""Reasons not to begin training on a corpus.

An objection refuses a new token stream. A stream that is under way is warned of it and goes on.
`status` shows it as a warning and not as an error, since a user may want nothing but val.bin.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from shardfeed.daemon.corpus.snapshot import CorpusFacts
from shardfeed.protocol.streams.tokens.settings import (
    TokenSettings,
    names_read,
    shards_read,
)
from shardfeed.protocol.streams.tokens.shard import Shard
from shardfeed.protocol.text import listed

_RELOAD = "A daemon that you started yourself must then be reloaded"


class Objection(NamedTuple):
    cause: str
    remedy: str
    meanwhile: str = "This stream is under way, and goes on"
    """A sentence on what a stream that is under way does about this objection."""

    @property
    def refusal(self) -> str:
        return f"No new token stream starts while {self.cause}. {self.remedy}."

    @property
    def warning(self) -> str:
        return f"{self.refusal} {self.meanwhile}."


def objections_to_stream(
    settings: TokenSettings, corpus: Sequence[Shard], facts: CorpusFacts
) -> Iterator[Objection]:
    """Yield the objections that concern the shards which a stream with these settings reads."""
    if rejected := _problems_among_read(settings, facts.rejected):
        yield Objection(
            f"shards that it would read are rejected: {listed(rejected)}",
            f"{next(iter(rejected.values()))} To train without a shard, list it in shards.exclude. "
            + _RELOAD,
            "This stream goes on with the shards that can be read",
        )
    if unread := facts.rejected_reserved:
        yield Objection(
            f"the reserved shards {listed(unread)} are rejected, so copies of their documents cannot "
            "be held out",
            f"{next(iter(unread.values()))} If a shard need only stay unread, move it from "
            f"val.reserved to shards.exclude. {_RELOAD}",
        )
    if facts.orphaned_masks:
        yield Objection(
            "a shard may lack the loss mask that was meant for it",
            next(iter(facts.orphaned_masks.values())).removesuffix("."),
        )
    if settings.has_positions and (
        wrong := _problems_among_read(settings, facts.wrongly_separated)
    ):
        yield Objection(
            f"it needs the documents of {listed(wrong)}, and the default separator does not fit",
            f"{next(iter(wrong.values()))} {_RELOAD}",
        )
    read = shards_read(settings, corpus)
    if settings.documents and all(by_position := names_by_position(read, facts)):
        after, before = (listed(sorted(names)) for names in by_position)
        yield Objection(
            f"documents=True needs every shard to have its separators at one end of its documents, "
            f"and they come after them in {after} but before them in {before}",
            "Read the two kinds in separate streams, with mix=, or set shards.separator_position if "
            "they are all alike",
            "This stream goes on, and takes no new shard of the other kind",
        )
    if objection := objection_to_masks(settings, read, facts):
        yield objection
    yield from objections_to_settings(read, facts)


def objection_to_masks(
    settings: TokenSettings, shards: Sequence[Shard], facts: CorpusFacts
) -> Objection | None:
    if settings.pack or not facts.masked:
        return None
    masked = [one.name for one in shards if one.name in facts.masked and not one.is_held_out_whole]
    if not masked:
        return None
    needs = "" if facts.is_index_on else " and needs shards.index = true"
    return Objection(
        f"a loss mask leaves out tokens of {listed(masked)}, and windows cannot apply it",
        f"Pass pack=True, which gives the mask{needs}, or leave such shards out with mix=",
        "This stream goes on. It reads such a shard only to finish an epoch that has begun it, or to "
        "follow a snapshot that was chosen earlier",
    )


def names_by_position(shards: Sequence[Shard], facts: CorpusFacts) -> tuple[set[str], set[str]]:
    """Return the shards to train on whose separators follow their documents, and then the others."""
    names = {shard.name for shard in shards if not shard.is_held_out_whole}
    as_configured, others = names - facts.other_position, names & facts.other_position
    return (others, as_configured) if facts.separator.is_before else (as_configured, others)


def objections_to_settings(shards: Sequence[Shard], facts: CorpusFacts) -> Iterator[Objection]:
    """Yield the ways in which `[val]` does not fit these shards."""
    if facts.missing_reserved:
        yield Objection(
            f"val.reserved names {listed(facts.missing_reserved)}, and there is no such shard",
            "Land the shard, or correct the name. A glob may wait for a shard that comes later. "
            + _RELOAD,
        )
    if objection := objection_to_names(shards, facts):
        yield objection
    if facts.default_documents and (losers := if_mostly_held_out(shards, facts)):
        yield Objection(
            f"the default val.docs_per_source = {facts.default_documents} holds out more than half "
            f"of the tokens, most of all in {listed(losers)}",
            "Set val.docs_per_source in shardfeed.toml to a lower number, or to "
            f"{facts.default_documents} if this is meant. Shards in val.exclude are trained on whole. "
            + _RELOAD,
        )


def objection_to_names(shards: Sequence[Shard], facts: CorpusFacts) -> Objection | None:
    if not (named := [shard.name for shard in shards if shard.name in facts.named_as_validation]):
        return None
    return Objection(
        f"{listed(named)} may be meant for validation, going by the name, and val.reserved is not set",
        "List such shards in val.reserved in shardfeed.toml, or set val.reserved = [] to train on "
        f"them. {_RELOAD}",
        "This stream goes on. It reads such a shard only to finish an epoch that has begun it, to "
        "follow a snapshot that was chosen earlier, or if its source has nothing else",
    )


def shard_warnings(settings: TokenSettings, facts: CorpusFacts) -> list[str]:
    """Return one warning for all the shards that the stream reads and that the daemon warns of."""
    doubted = _problems_among_read(settings, facts.doubted)
    if len(doubted) < 2:
        return list(doubted.values())
    first, *others = doubted
    return [f"{doubted[first]} `shardfeed status` also warns of {listed(others)}."]


def reserved_among(
    settings: TokenSettings, corpus: Sequence[Shard], facts: CorpusFacts
) -> list[str]:
    """Return the shards that a stream would read from this corpus, and that are reserved today."""
    is_reserved = _ReservedShards(facts)
    return [
        shard.name
        for shard in shards_read(settings, corpus)
        if shard in is_reserved and settings.has_rows(shard)
    ]


class _ReservedShards:
    """The reserved shards and their copies."""

    def __init__(self, facts: CorpusFacts) -> None:
        self._names = facts.reserved
        self._contents = {shard.content for shard in facts.reserved_content}
        self._digests = {shard.full_digest for shard in facts.reserved_content} - {""}

    def __contains__(self, shard: Shard) -> bool:
        is_copy = shard.content in self._contents or shard.full_digest in self._digests
        return is_copy or shard.name in self._names


def _problems_among_read(settings: TokenSettings, problems: Mapping[str, str]) -> dict[str, str]:
    """Return the problems of the shards that the stream reads.

    A folder that cannot be listed always counts, since it may hold shards of any source.
    """
    read = names_read(settings, problems)
    return {name: problems[name] for name in sorted(problems) if name in read or name.endswith("/")}


def if_mostly_held_out(shards: Sequence[Shard], facts: CorpusFacts) -> list[str]:
    """Describe the shards that lose tokens to validation, those that lose most first.

    The list is empty unless more than half of all tokens are held out, reserved shards aside.
    """
    if 2 * sum([shard.held_out for shard in shards]) <= sum([shard.tokens for shard in shards]):
        return []  # reserved shards are held out whole, so the share is no larger without them
    reserved = _ReservedShards(facts)
    lost = {shard: min(shard.held_out, shard.tokens) for shard in shards if shard not in reserved}
    if 2 * sum(lost.values()) <= sum([shard.tokens for shard in lost]):
        return []
    losers = sorted(filter(lost.__getitem__, lost), key=lambda shard: -lost[shard])
    return [f"{shard.name} ({lost[shard]:,} of {shard.tokens:,})" for shard in losers]

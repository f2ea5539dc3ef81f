"""What a sample of the shards suggests for `[shards]`.

The shards are read twice: first for the dtype and the separator, and then for their heads, which
depend on that separator.
"""

from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from shardfeed.daemon.cli.init.document import Choice
from shardfeed.daemon.cli.init.tokenizer import SpecialIds
from shardfeed.daemon.config.schema import Val
from shardfeed.daemon.jobs.shards.contents.head import first_documents, held_out_tokens
from shardfeed.daemon.jobs.shards.contents.layout import NotAShardError, open_shard
from shardfeed.daemon.jobs.shards.contents.separator_position import (
    SeparatorPosition,
    first_of_each_series,
    shown_position,
)
from shardfeed.daemon.jobs.shards.contents.separators import SeparatorCandidate, likely_separator
from shardfeed.daemon.jobs.shards.formats import guess_dtype, recognise
from shardfeed.daemon.problems import InputChangedError, InputError
from shardfeed.protocol.text import listed

MOST_DOCUMENTS = Val().docs_per_source
"""The largest `val.docs_per_source` that `init` chooses."""
_SAMPLE_TOKENS = 1 << 16
NARROW_IDS = 1 << 16


@dataclass(frozen=True)
class ExaminedShard:
    """What one shard shows about its dtype and its separator."""

    name: str
    dtype: str
    """The `shards.dtype` that suits the shard: uint16 if its ids are that narrow, and else uint32."""
    has_header: bool
    has_index: bool
    highest: int
    """The highest id among the shard's first tokens."""
    separator: SeparatorCandidate


def examine_shard(folder: Path, name: str, special: Collection[int]) -> ExaminedShard | None:
    """Return what the shard shows, or None if it has no token. `special` has the likely separators."""
    with open_shard(folder / name, guess_dtype(folder / name)) as file:
        layout = recognise(file)
        if (separator := likely_separator(file, layout, special)) is None:
            return None
        return ExaminedShard(
            name,
            "uint16" if layout.dtype.itemsize <= 2 else "uint32",
            has_header=not layout.assumed,
            has_index=layout.documents is not None and not layout.is_chunked,
            highest=int(file.read(layout, 0, _SAMPLE_TOKENS).max()),
            separator=separator,
        )


def shard_choices(examined: list[ExaminedShard], tokenizer: SpecialIds | None) -> Iterator[Choice]:
    """Choose the dtype and the separator, and say if the tokenizer does not seem to be the shards'."""
    fitting = tokenizer if tokenizer and not _with_unknown_ids(examined, tokenizer) else None
    separator = _separator_choice(examined, fitting)
    yield _dtype_choice(examined, fitting, separator.value)
    yield separator
    if tokenizer and not fitting:
        evidence = (
            f"The tokenizer lacks ids that {listed(_with_unknown_ids(examined, tokenizer))} hold."
        )
        yield Choice("bpe.matches_shards", False, evidence)
    elif tokenizer and separator.is_sure and separator.value not in tokenizer.names:
        evidence = f"The shards' separator, {separator.value}, is no special id of the tokenizer."
        yield Choice("bpe.matches_shards", False, evidence, is_sure=False)


def _with_unknown_ids(examined: list[ExaminedShard], tokenizer: SpecialIds) -> list[str]:
    """Return the names of the shards that hold ids which the tokenizer lacks."""
    return [one.name for one in examined if tokenizer.size and one.highest >= tokenizer.size]


def _dtype_choice(
    examined: list[ExaminedShard], tokenizer: SpecialIds | None, separator: object
) -> Choice:
    """Let the shards with no header decide, since they are read by this key. The others need only fit."""
    if headerless := [one for one in examined if not one.has_header]:
        ((dtype, _),) = Counter(one.dtype for one in headerless).most_common(1)
        evidence = f"The bytes of the shards with no header look like {dtype} ids."
        odd = [
            one.name
            for one in examined
            if (one.dtype != dtype and not one.has_header)
            or (dtype == "uint16" and one.highest >= NARROW_IDS)
        ]
        if odd:
            evidence += f" These do not fit that, and will be rejected: {listed(odd)}."
        return Choice("shards.dtype", dtype, evidence, is_sure=not odd)
    if wide := [one.name for one in examined if one.dtype == "uint32"]:
        return Choice("shards.dtype", "uint32", f"The ids of {listed(wide)} have over 16 bits.")
    size = (tokenizer and tokenizer.size) or 0
    if (isinstance(separator, int) and separator >= NARROW_IDS) or size > NARROW_IDS:
        return Choice("shards.dtype", "uint32", "The tokenizer has ids that need over 16 bits.")
    if examined:
        return Choice("shards.dtype", "uint16", "The shards' headers or indexes say so.")
    return Choice("shards.dtype", "uint16", "There is no shard to show it.", is_sure=False)


def _separator_choice(examined: list[ExaminedShard], tokenizer: SpecialIds | None) -> Choice:
    """Let the shards vote with their points. If none shows a separator, fall back on the tokenizer."""
    key = "shards.separator"
    # A shard with an index may have no separator at all, and then some ordinary token looks like one.
    telling = [
        one
        for one in examined
        if one.separator.is_convincing and (one.separator.is_beyond_doubt or not one.has_index)
    ]
    if not telling:
        if tokenizer and "eos" in tokenizer.roles:
            eos = tokenizer.roles["eos"]
            evidence = f"No shard shows one. This is the tokenizer's {tokenizer.names[eos]}."
            return Choice(key, eos, evidence, is_sure=False)
        evidence = "No shard shows one. Set it to your tokenizer's end-of-text id."
        return Choice(key, None, evidence, is_sure=False)
    votes: Counter[int] = Counter()
    for one in telling:
        votes[one.separator.token] += one.separator.points
    ((token, _),) = votes.most_common(1)
    agreeing = [one for one in telling if one.separator.token == token]
    best = max(agreeing, key=lambda one: one.separator.points)
    evidence = f"In {best.name} it {', and '.join(best.separator.signs)}."
    if len(examined) > 1:
        evidence += f" {len(agreeing)} of the {len(examined)} shards examined agree."
    is_special = tokenizer is not None and token in tokenizer.names
    if tokenizer and is_special:
        evidence += f" It is the tokenizer's {tokenizer.names[token]}."
    others = [one for one in telling if one not in agreeing and one.separator.is_beyond_doubt]
    if others:
        suggested = [f"{one.separator.token} in {one.name}" for one in others]
        evidence += f" But it seems to be {listed(suggested)}."
    is_plain = is_special or best.separator.is_beyond_doubt or len(agreeing) > 2
    return Choice(key, token, evidence, is_sure=is_plain and not others)


@dataclass(frozen=True)
class ExaminedHead:
    """How one shard begins, going by the chosen separator."""

    name: str
    position: SeparatorPosition | None
    held_out: list[int]
    """The tokens that the shard would hold out for a head of 1, 2 and up to `MOST_DOCUMENTS` documents."""
    token_bytes: int


def examine_heads(
    folder: Path, examined: list[ExaminedShard], names: list[str], separator: int
) -> list[ExaminedHead]:
    """Return how each shard begins. One with no whole document is left out, and the daemon will say why."""
    heads, firsts = [], first_of_each_series(names)
    for one in examined:
        with (
            suppress(NotAShardError, InputError, InputChangedError, OSError),
            open_shard(folder / one.name, one.dtype) as file,
        ):
            layout = recognise(file)
            position = shown_position(file, layout, separator, one.name in firsts)
            before = position is not None and position.is_before
            if documents := first_documents(file, layout, separator, before, MOST_DOCUMENTS):
                counts = range(1, MOST_DOCUMENTS + 1)
                held_out = [held_out_tokens(layout, documents, count) for count in counts]
                heads.append(ExaminedHead(one.name, position, held_out, layout.dtype.itemsize))
    return heads


def position_choices(heads: list[ExaminedHead]) -> Iterator[Choice]:
    key = "shards.separator_position"
    shown = [(head.name, head.position) for head in heads if head.position]
    if not shown:
        if heads:
            evidence = "No shard shows it. Most tools put the separator after documents."
            yield Choice(key, None, evidence, is_sure=False)
        return
    # A header or an index is followed while the key is not set, so the other shards decide.
    deciding = [one for one in shown if not one[1].is_stated] or shown
    name, position = next((one for one in deciding if one[1].is_before), deciding[0])
    evidence = f"Going by {name}: {position.evidence} the separator."
    differing = [other for other, theirs in shown if theirs.is_before != position.is_before]
    if not differing:
        yield Choice(key, position.value, evidence)
    elif position.is_before and not position.is_stated:
        yield Choice(key, "before", f"{evidence} But {differing[0]} differs.", is_sure=False)
    else:
        evidence = (
            f"The separator opens the documents in one of {name} and {differing[0]}, and closes them "
            "in the other. Each is read as its header or index says."
        )
        yield Choice(key, None, evidence)

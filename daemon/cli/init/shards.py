"""What a sample of the shards suggests for `[shards]`."""

from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from shardfeed.daemon.cli.init.document import Choice
from shardfeed.daemon.cli.init.tokenizer import SpecialIds
from shardfeed.daemon.jobs.shards.formats import guess_dtype, recognise
from shardfeed.daemon.jobs.shards.layout import opened
from shardfeed.daemon.jobs.shards.separators import Candidate, likely_separator
from shardfeed.protocol.text import listed

_SAMPLE_TOKENS = 1 << 16
_NARROW_IDS = 1 << 16


@dataclass(frozen=True)
class Finding:
    """What one shard shows."""

    name: str
    dtype: str
    """uint16 if its ids are that narrow, and else uint32."""
    has_header: bool
    has_index: bool
    highest: int
    separator: Candidate


def examine(folder: Path, name: str, special: Collection[int]) -> Finding | None:
    """None for a shard with no token."""
    with opened(folder / name, guess_dtype(folder / name)) as file:
        layout = recognise(file)
        if (separator := likely_separator(file, layout, special)) is None:
            return None
        return Finding(
            name,
            "uint16" if layout.dtype.itemsize <= 2 else "uint32",
            has_header=not layout.assumed,
            has_index=layout.documents is not None and not layout.is_chunked,
            highest=int(file.read(layout, 0, _SAMPLE_TOKENS).max()),
            separator=separator,
        )


def shard_choices(findings: list[Finding], tokenizer: SpecialIds | None) -> Iterator[Choice]:
    fitting = tokenizer if tokenizer and not _exceeding(findings, tokenizer) else None
    separator = _separator(findings, fitting)
    yield _dtype(findings, fitting, separator.value)
    yield separator
    if tokenizer and not fitting:
        evidence = f"The tokenizer lacks ids that {listed(_exceeding(findings, tokenizer))} hold."
        yield Choice("bpe.matches_shards", False, evidence)
    elif tokenizer and separator.is_sure and separator.value not in tokenizer.names:
        evidence = f"The shards' separator, {separator.value}, is no special id of the tokenizer."
        yield Choice("bpe.matches_shards", False, evidence, is_sure=False)


def _exceeding(findings: list[Finding], tokenizer: SpecialIds) -> list[str]:
    """The shards with ids that the tokenizer lacks."""
    return [one.name for one in findings if tokenizer.size and one.highest >= tokenizer.size]


def _dtype(findings: list[Finding], tokenizer: SpecialIds | None, separator: object) -> Choice:
    """Shards with no header are read by it, so they decide. The others need only fit into it."""
    if headerless := [one for one in findings if not one.has_header]:
        ((dtype, _),) = Counter(one.dtype for one in headerless).most_common(1)
        evidence = f"The bytes of the shards with no header look like {dtype} ids."
        odd = [
            one.name
            for one in findings
            if (one.dtype != dtype and not one.has_header)
            or (dtype == "uint16" and one.highest >= _NARROW_IDS)
        ]
        if odd:
            evidence += f" These do not fit that, and will be rejected: {listed(odd)}."
        return Choice("shards.dtype", dtype, evidence, is_sure=not odd)
    if wide := [one.name for one in findings if one.dtype == "uint32"]:
        return Choice("shards.dtype", "uint32", f"The ids of {listed(wide)} have over 16 bits.")
    size = (tokenizer and tokenizer.size) or 0
    if (isinstance(separator, int) and separator >= _NARROW_IDS) or size > _NARROW_IDS:
        return Choice("shards.dtype", "uint32", "The tokenizer has ids that need over 16 bits.")
    if findings:
        return Choice("shards.dtype", "uint16", "The shards' headers or indexes say so.")
    return Choice("shards.dtype", "uint16", "There is no shard to show it.", is_sure=False)


def _separator(findings: list[Finding], tokenizer: SpecialIds | None) -> Choice:
    key = "shards.separator"
    # Without separators an index still gives documents, and some ordinary token looks like one.
    telling = [
        one
        for one in findings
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
    if len(findings) > 1:
        evidence += f" {len(agreeing)} of the {len(findings)} shards examined agree."
    is_special = tokenizer is not None and token in tokenizer.names
    if tokenizer and is_special:
        evidence += f" It is the tokenizer's {tokenizer.names[token]}."
    others = [one for one in telling if one not in agreeing and one.separator.is_beyond_doubt]
    if others:
        suggested = [f"{one.separator.token} in {one.name}" for one in others]
        evidence += f" But it seems to be {listed(suggested)}."
    is_plain = is_special or best.separator.is_beyond_doubt or len(agreeing) > 2
    return Choice(key, token, evidence, is_sure=is_plain and not others)

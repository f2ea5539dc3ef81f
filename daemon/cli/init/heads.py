"""How the examined shards begin, once the separator is chosen, and what position that suggests."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from shardfeed.daemon.cli.init.document import Choice
from shardfeed.daemon.cli.init.shards import Finding
from shardfeed.daemon.config.schema import Val
from shardfeed.daemon.jobs.shards.formats import recognise
from shardfeed.daemon.jobs.shards.head import first_documents, held_out_tokens
from shardfeed.daemon.jobs.shards.layout import NotAShardError, opened
from shardfeed.daemon.jobs.shards.position import Position, first_of_each_series, shown_position
from shardfeed.daemon.problems import InputChangedError, InputError

MOST_DOCUMENTS = Val().docs_per_source


@dataclass(frozen=True)
class ExaminedHead:
    name: str
    position: Position | None
    held_out: list[int]
    """The tokens that it would lose to a head of 1, 2 and up to `MOST_DOCUMENTS` documents."""
    token_bytes: int


def examine_heads(
    folder: Path, findings: list[Finding], names: list[str], separator: int
) -> list[ExaminedHead]:
    """A shard that has no document by this separator is left out. The daemon will say why."""
    heads, firsts = [], first_of_each_series(names)
    for one in findings:
        with (
            suppress(NotAShardError, InputError, InputChangedError, OSError),
            opened(folder / one.name, one.dtype) as file,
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
        evidence = f"{name} and {differing[0]} differ. Each header or index is followed."
        yield Choice(key, None, evidence)

"""How many documents of which heads make up each source of val.bin. No I/O."""

from collections.abc import Mapping

from shardfeed.daemon.jobs.shards.selection import Selection
from shardfeed.daemon.jobs.shards.survey import Head

# Plain tuples, since each landing makes one for every source and sends it to the builder.
Part = tuple[str, int, int]
"""A piece's key, its documents, and how many of them are taken."""
Plan = list[tuple[str, tuple[Part, ...]]]
"""Each source's name and parts."""


def plan_val(selection: Selection, heads: Mapping[str, Head], documents: int) -> Plan:
    """A source with no head is left out."""
    plan: Plan = []
    for source, shards in selection.sources:
        parts: tuple[Part, ...] = ()
        wanted = documents
        for name in shards:
            if wanted and (head := heads.get(name)):
                taken = min(wanted, head.documents)
                parts += ((head.piece, head.documents, taken),)
                wanted -= taken
        if parts:
            plan.append((source, parts))
    return plan


def documents_in(parts: tuple[Part, ...]) -> int:
    return sum([taken for _, _, taken in parts])

"""Gathering what token streams must know of the shards and of `[val]`. No I/O."""

import glob
from collections.abc import Sequence

from shardfeed.daemon.build.job import JobContext
from shardfeed.daemon.corpus.snapshot import CorpusFacts
from shardfeed.daemon.jobs.shards.job import ShardsJob
from shardfeed.daemon.jobs.shards.selection import Selection
from shardfeed.daemon.jobs.shards.validation_names import looks_like_validation
from shardfeed.daemon.jobs.val.job import ValJob
from shardfeed.protocol.streams.documents import Separator
from shardfeed.protocol.streams.tokens.shard import Shard


def gather_facts(context: JobContext, corpus: Sequence[Shard], reserved: Selection) -> CorpusFacts:
    """`reserved` is what `val.reserved` matches."""
    shards, val, surveys = context.config.shards, context.config.val, context.job(ShardsJob)
    problems: dict[str, dict[str, str]] = {"error": {}, "warning": {}}
    for name, problem in surveys.problems_by_shard():
        # No stream reads a reserved shard, but its fault may be that of a setting which all share.
        level = "warning" if name in reserved.shards else problem.level
        problems[level].setdefault(name, str(context.shortened(problem)))
    trained = (shard.name for shard in corpus if not shard.is_held_out_whole)
    is_before, positions = shards.separator_position == "before", surveys.separators_before()
    return CorpusFacts(
        separator=Separator(shards.separator, is_before),
        other_position=frozenset(name for name in positions if positions[name] != is_before),
        unseparated=frozenset(surveys.unseparated()),
        has_validation=context.job(ValJob).has_sources,
        reserved=reserved.shards,
        reserved_content=tuple(shard for shard in corpus if shard.name in reserved.shards),
        missing_reserved=tuple(entry for entry in reserved.missing if not glob.has_magic(entry)),
        named_as_validation=frozenset(
            () if val.is_set("reserved") else filter(looks_like_validation, trained)
        ),
        default_documents=None if val.is_set("docs_per_source") else val.docs_per_source,
        rejected=problems["error"],
        doubted=problems["warning"],
        landing=frozenset(surveys.landing()),
    )

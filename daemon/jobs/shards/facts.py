"""What feeders need to know about the shards, besides the corpus, to refuse a stream or to warn it."""

import functools
import glob
from collections.abc import Sequence
from dataclasses import replace

from shardfeed.daemon.corpus.snapshot import CorpusFacts
from shardfeed.daemon.jobs.shards.index.job import IndexJob
from shardfeed.daemon.jobs.shards.survey_stage import SurveyStage
from shardfeed.daemon.jobs.shards.val.stage import ValStage
from shardfeed.daemon.jobs.shards.val_sources import ValSelection, looks_like_validation
from shardfeed.daemon.jobs.text.job import TextJob
from shardfeed.protocol.objects import version_of
from shardfeed.protocol.streams.documents import Separator
from shardfeed.protocol.streams.tokens.shard import Shard


def gather_facts(
    surveys: SurveyStage,
    val_stage: ValStage,
    index: IndexJob,
    readable: Sequence[Shard],
    reserved: ValSelection,
) -> CorpusFacts:
    """Return the facts about the `readable` shards, which have their hold-outs, indexed or not."""
    context, surveyed = surveys.context, surveys.readable()
    shards, val = context.config.shards, context.config.val
    unindexed = (
        tuple([shard for shard in readable if not shard.index_version]) if shards.index else ()
    )
    of_indexes = [(one.name, found) for one in unindexed if (found := index.problem_of(one.name))]
    rejected: dict[str, str] = {}
    rejected_reserved: dict[str, str] = {}
    doubted: dict[str, str] = {}
    for name, problem in (*surveys.problems_by_shard(), *of_indexes):
        if problem.level == "warning":
            problems = doubted
        elif name not in reserved.shards:
            problems = rejected
        else:  # with no index, nothing is wanted of a reserved shard but to stay unread
            problems = rejected_reserved if shards.index else doubted
        problems.setdefault(name, str(context.shortened(problem)))
    trained = (shard.name for shard in readable if not shard.is_held_out_whole)
    is_before = shards.separator_position == "before"
    return CorpusFacts(
        separator=Separator(shards.separator, is_before),
        other_position=frozenset(one.name for one, its in surveyed if its.is_before != is_before),
        masked=frozenset(one.name for one, its in surveyed if its.is_masked) | index.masked(),
        validation=version_of(val_stage.current(None) or ""),
        has_validation=val_stage.has_sources,
        reserved=reserved.shards,
        reserved_content=tuple(shard for shard in readable if shard.name in reserved.shards),
        missing_reserved=tuple(entry for entry in reserved.missing if not glob.has_magic(entry)),
        named_as_validation=frozenset(
            () if val.is_set("reserved") else filter(looks_like_validation, trained)
        ),
        default_documents=None if val.is_set("docs_per_source") else val.docs_per_source,
        rejected=rejected,
        rejected_reserved=rejected_reserved,
        orphaned_masks={
            name: str(context.shortened(one)) for name, one in surveys.orphaned_masks().items()
        },
        wrongly_separated={
            shard.name: str(context.shortened(survey.separator_doubt))
            for shard, survey in surveyed
            if survey.separator_doubt
        },
        doubted=doubted,
        landing=frozenset(surveys.landing()),
        landing_masks=frozenset(surveys.with_landing_masks()),
        is_index_on=shards.index,
        unindexed=unindexed,
        coming=frozenset(shard.name for shard in unindexed if index.is_coming(shard)),
    )


def with_facts_of_text(facts: CorpusFacts, text: TextJob) -> CorpusFacts:
    """Return the facts with each text file counted as its shard, which may be rejected or yet to land."""
    if text.is_off:
        return facts
    shortened = functools.cache(lambda problem: str(text.context.shortened(problem)))
    rejected = {name: shortened(problem) for name, problem in text.problems_by_shard()}
    landing = facts.landing | (text.landing_shards() - rejected.keys())
    return replace(facts, rejected={**facts.rejected, **rejected}, landing=landing)

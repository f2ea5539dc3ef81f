"""The warnings that `status` shows when `[val]` does not fit the shards."""

from collections.abc import Iterator, Sequence

from shardfeed.daemon.config.schema import Config
from shardfeed.daemon.corpus.objections import objections_to_settings
from shardfeed.daemon.corpus.snapshot import CorpusFacts
from shardfeed.daemon.problems import Problem, warning
from shardfeed.protocol.streams.tokens.shard import Shard
from shardfeed.protocol.text import listed


def holdout_warnings(
    config: Config, surveyed: Sequence[Shard], corpus: Sequence[Shard], facts: CorpusFacts
) -> Iterator[Problem]:
    folder = config.resolve(config.shards.dir)
    for objection in objections_to_settings(corpus, facts):
        cause = f"{objection.cause}, so token streams that are new are refused"
        yield warning(config.file, cause, objection.remedy)
    whole = (shard.name for shard in surveyed if shard.is_held_out_whole)
    if short := sorted(name for name in whole if name not in facts.reserved):
        yield warning(
            folder,
            f"too few documents leave nothing to train on in {listed(short)}: a shard with no more "
            f"than val.docs_per_source = {config.val.docs_per_source:,} is held out whole",
            "Check shards.separator, or lower that key, or list such shards in val.exclude to train on "
            "them, or in val.reserved if this is meant",
        )

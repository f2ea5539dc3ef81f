"""The sources of a mixture that have no shard: when that stops a round, and when it is only warned of."""

from collections.abc import Sequence
from itertools import compress

from shardfeed.protocol.errors import NotReadyError, UsageError
from shardfeed.protocol.streams.tokens.mixture import Mixture
from shardfeed.protocol.streams.tokens.quotas import NO_STAGE, weights_at
from shardfeed.protocol.streams.tokens.settings import TokenSettings, sources_of
from shardfeed.protocol.text import listed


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
    known = (shard for shard in (*ledger.shards, *ledger.earlier) if settings.has_rows(shard))
    had = set(sources_of(tuple(shard.name for shard in known), settings.sources).tolist())
    had.update(source for source, rows in enumerate(mixture.rows_served()) if rows)
    return [key for key in keys if settings.sources.index(key) not in had]


def _no_shard(key: str, names: Sequence[str]) -> str:
    sources = sources_of(tuple(names), (key,)).tolist()
    if matched := sorted(
        {name for name, source in zip(names, sources, strict=True) if source == 0}
    ):
        return (
            f"The source {key!r} of mix has nothing to read. It matches {listed(matched)}, but each "
            "of those belongs to an earlier key, is a copy of an earlier key's shard, is held out, or "
            "is shorter than a row. Put the narrower key first, or give this one the weight 0."
        )
    return (
        f"The key {key!r} of mix matches no shard. The names are {listed(sorted(names), 20)}. "
        'Give one of those, a folder, or a glob such as "web*".'
    )


def _keys(keys: list[str]) -> str:
    return listed(list(map(repr, keys)))

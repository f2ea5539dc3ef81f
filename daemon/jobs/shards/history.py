"""What is remembered of a shard's earlier surveys, once it has been surveyed again or has gone. No I/O."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from shardfeed.daemon.build.target import Record
from shardfeed.daemon.jobs.shards.folder import ShardFiles
from shardfeed.daemon.jobs.shards.survey_task import Survey, SurveySettings
from shardfeed.daemon.problems import Problem, warning
from shardfeed.daemon.store.catalog import Catalog
from shardfeed.protocol.streams.tokens.ledger import MAX_SHARDS
from shardfeed.protocol.streams.tokens.shard import TOKEN_BYTES, WHOLLY_SAMPLED_BYTES, Shard
from shardfeed.protocol.text import listed

_MOST_PREFIXES = 2 * MAX_SHARDS


def merge_with_last_survey(last: Survey | None, survey: Survey, files: ShardFiles) -> Survey:
    """Return the new survey, completed from the shard's last good one.

    An unfinished shard that has no whole head yet keeps its last head. A file that gave val.bin a head,
    and without changing has now proved not to be a shard, is marked as refuted.
    """
    if last is None:
        return replace(survey, files=files)
    head = last.head if survey.unfinished and not survey.head else survey.head
    was_taken_for_tokens = last.is_refuted or (last.head is not None and last.files == files)
    return replace(
        survey,
        head=head,
        files=files,
        was_edited=_was_edited(last, survey, files),
        is_refuted=bool(survey.not_a_shard) and was_taken_for_tokens,
    )


def keep_after_contradiction(last: Survey, settings: SurveySettings) -> Survey:
    """Return what remains of the last survey, once the shard is rejected for contradicting `settings`.

    A survey that read the shard in that same way, and warned of it, was never a good one. Any other
    survey stays, so that a reload with a wrong setting takes nothing out of service.
    """
    head = last.head
    is_alike = not head or (head.dtype, head.separator) == (settings.dtype, settings.separator)
    if last.warnings and is_alike:
        return Survey(is_refuted=head is not None)
    return last


def readable_shard(record: Record[Survey]) -> Shard | None:
    """Return the shard as token streams may read it, or None if they may not.

    A rejected shard stays readable if only the settings have changed, since its last good survey is
    still true of the file.
    """
    if record.result is None:
        return None
    if record.rejection and not (
        record.fingerprint and record.fingerprint.files == record.result.files
    ):
        return None
    return record.result.shard


def edited_warning(folder: Path, names: list[str]) -> Problem:
    return warning(
        folder,
        f"{listed(sorted(names))} was modified in place, but its size and sampled blocks are the "
        "same, so any edit is served under the old snapshot's name",
        "Give it a new name if its tokens changed; if not, reload the daemon to dismiss this",
    )


def _was_edited(last: Survey, survey: Survey, files: ShardFiles) -> bool:
    """Return whether the file was written to in place, in a way that its sampled digest does not show."""
    shard = survey.shard
    if not (shard and last.shard and last.files and shard.reads_like(last.shard)):
        return False
    if shard.tokens * TOKEN_BYTES[shard.dtype] <= WHOLLY_SAMPLED_BYTES:
        return False  # an edit would have changed its digest
    (_, then), (_, now) = last.files[0], files[0]
    return last.was_edited or (now.inode == then.inode and now.mtime_ns != then.mtime_ns)


@dataclass(frozen=True)
class Prefix:
    digest: str
    surveyed: float
    """The time of the survey, on the wall clock. The oldest prefixes are dropped first."""


class Prefixes:
    """The digest of each shard's first bytes, by the digest of the whole. It outlives the shard.

    With it, a token stream finds a shard that has grown under a new name without trying every pair.
    """

    def __init__(self, catalog: Catalog) -> None:
        self._by_shard = catalog.table("prefixes", Prefix)

    def add(self, shard_digest: str, prefix: Prefix) -> None:
        self._by_shard[shard_digest] = prefix
        if len(self._by_shard) > _MOST_PREFIXES:
            by_age = sorted(self._by_shard, key=lambda key: self._by_shard[key].surveyed)
            for key in by_age[: _MOST_PREFIXES // 10]:
                del self._by_shard[key]

    def of(self, shard_digests: Iterable[str]) -> dict[str, str]:
        """Return the prefix's digest for each of these shards that is remembered."""
        return {key: found.digest for key in shard_digests if (found := self._by_shard.get(key))}

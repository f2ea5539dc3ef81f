"""What a shard's last good survey still means, once the shard has been surveyed again. No I/O."""

from dataclasses import replace
from pathlib import Path

from shardfeed.daemon.build.target import Record
from shardfeed.daemon.jobs.shards.names import ShardFiles
from shardfeed.daemon.jobs.shards.survey import Survey, SurveySettings
from shardfeed.daemon.problems import Problem, warning
from shardfeed.protocol.streams.tokens.shard import TOKEN_BYTES, WHOLLY_SAMPLED_BYTES, Shard
from shardfeed.protocol.text import listed


def after(before: Survey | None, survey: Survey, files: ShardFiles) -> Survey:
    """The new survey, with what it takes over from the last."""
    if before is None:
        return replace(survey, files=files)
    head = before.head if survey.unfinished and not survey.head else survey.head
    was_taken_for_tokens = before.is_refuted or (before.head is not None and before.files == files)
    return replace(
        survey,
        head=head,
        files=files,
        was_edited=_was_edited(before, survey, files),
        is_refuted=bool(survey.not_a_shard) and was_taken_for_tokens,
    )


def after_contradiction(before: Survey, settings: SurveySettings) -> Survey:
    """What is left of the last survey, once the shard has been rejected for contradicting `settings`.

    A survey that read the shard in that same way, and warned of it, was never a good one. Any other
    stays, so that a reload with a wrong setting takes nothing out of service.
    """
    head = before.head
    is_alike = not head or (head.dtype, head.separator) == (settings.dtype, settings.separator)
    if before.warnings and is_alike:
        return Survey(is_refuted=head is not None)
    return before


def readable_shard(record: Record[Survey]) -> Shard | None:
    """If only the settings have changed, a rejection leaves the last good survey true of the file."""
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


def _was_edited(before: Survey, survey: Survey, files: ShardFiles) -> bool:
    shard = survey.shard
    if not (shard and before.shard and before.files and shard.reads_like(before.shard)):
        return False
    if shard.tokens * TOKEN_BYTES[shard.dtype] <= WHOLLY_SAMPLED_BYTES:
        return False  # an edit would have shown
    (_, then), (_, now) = before.files[0], files[0]
    return before.was_edited or (now.inode == then.inode and now.mtime_ns != then.mtime_ns)

"""What a shard's last good survey still means once the shard has been surveyed again. There is no I/O."""

from dataclasses import replace

from shardfeed.daemon.build.target import Record
from shardfeed.daemon.jobs.shards.folder import ShardFiles
from shardfeed.daemon.jobs.shards.survey_task import Survey, SurveySettings
from shardfeed.protocol.streams.tokens.shard import Shard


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

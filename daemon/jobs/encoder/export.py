"""The builder's tasks that compile the encoder file, and that remove one of another tokenizer."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from shardfeed.daemon.jobs.encoder.check import MismatchError, check
from shardfeed.daemon.jobs.encoder.compiler import About, compile_encoder
from shardfeed.daemon.jobs.encoder.layout import MAGIC, CannotHoldError, EncoderFile
from shardfeed.daemon.jobs.tokenizer.alterations import alteration_warnings
from shardfeed.daemon.jobs.tokenizer.pipeline import Pipeline
from shardfeed.daemon.problems import Problem, warning
from shardfeed.daemon.store.objects import Store
from shardfeed.daemon.store.outputs import Output, Published
from shardfeed.daemon.workers.heartbeat import Progress
from shardfeed.protocol.objects import version_of

REVISION = 3
"""Raise this when the same pipeline gives another file. The file is then compiled again."""
_OR_TURN_OFF = "or set bpe.encoder_path = false"


@dataclass(frozen=True)
class ExportedEncoder:
    """What the catalog holds of an export."""

    pipeline: str
    """The key of the pipeline that was compiled."""
    key: str | None
    """The file's key in the store, or None if there can be no file. The one warning then says why."""
    warnings: tuple[Problem, ...]
    revision: int = 0
    """The `REVISION` of the export. An earlier one's file may give other ids, so clients do not get it."""


def export_encoder(
    progress: Progress, store: Store, source: str, pipeline_key: str
) -> ExportedEncoder:
    """Compile, check and store the pipeline's encoder file, or return a warning that there is none."""
    progress.begin_reading(source)
    pipeline = Pipeline.unpack(store.read(pipeline_key))
    try:
        data = compile_encoder(pipeline, progress.tick).pack()
        check(data, pipeline, progress.tick)
    except CannotHoldError as what:
        cause = f"there is no encoder file, since that cannot hold {what}"
        remedy = f"The table is still written. Use a tokenizer without it, {_OR_TURN_OFF}"
        return ExportedEncoder(pipeline_key, None, (warning(source, cause, remedy),), REVISION)
    except MismatchError as how:
        cause = f"there is no encoder file, since the one that was made {how}"
        remedy = f"The table is still written. Report this fault in shardfeed, {_OR_TURN_OFF}"
        return ExportedEncoder(pipeline_key, None, (warning(source, cause, remedy),), REVISION)
    warnings = alteration_warnings(source, pipeline)
    return ExportedEncoder(pipeline_key, store.put("encoder", data), tuple(warnings), REVISION)


def withdraw_encoder(progress: Progress, output: Output, pipeline_key: str) -> list[Published]:
    """Remove the encoder file unless it is of this pipeline.

    The file's own `about` decides that, since the catalog may be new.
    """
    progress.begin(output.name)
    return [output.withdraw(lambda path: _is_of_another(path, version_of(pipeline_key)))]


def remove_stale_files(outputs: list[Output], pipeline_key: str) -> None:
    """Remove the files that the daemon wrote for another pipeline, just before the table is replaced.

    A failure is ignored here. `withdraw_encoder` meets it again, and reports it.
    """
    for output in outputs:
        with suppress(OSError):
            if output.is_ours():
                output.withdraw(lambda path: _is_of_another(path, version_of(pipeline_key)))


def _is_of_another(path: Path, pipeline_version: str) -> bool:
    """Return whether this is an encoder file that is damaged, or of another pipeline."""
    with open(path, "rb") as file:
        if file.read(len(MAGIC)) != MAGIC:
            return False  # no reader takes it for an encoder file
    try:
        return About.of(EncoderFile.unpack(path.read_bytes())).pipeline != pipeline_version
    except ValueError:
        return True

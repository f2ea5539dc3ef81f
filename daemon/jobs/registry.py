"""The list of the jobs. A job may look up those before it as it is made."""

from shardfeed.daemon.build.job import Job
from shardfeed.daemon.jobs.bpe.job import BpeJob
from shardfeed.daemon.jobs.calibration.job import CalibrationJob
from shardfeed.daemon.jobs.calibration.parts.job import PartsJob
from shardfeed.daemon.jobs.encoder.job import EncoderJob
from shardfeed.daemon.jobs.retention import RetentionJob
from shardfeed.daemon.jobs.shards.index.job import IndexJob
from shardfeed.daemon.jobs.shards.job import ShardsJob
from shardfeed.daemon.jobs.text.job import TextJob
from shardfeed.daemon.jobs.tokenizer.job import TokenizerJob

JOBS: list[type[Job]] = [
    RetentionJob,
    TokenizerJob,
    TextJob,
    IndexJob,
    ShardsJob,
    BpeJob,
    EncoderJob,
    PartsJob,
    CalibrationJob,
]

"""The list of the jobs. Those of one group run in this order."""

from shardfeed.daemon.build.job import Job
from shardfeed.daemon.jobs.bpe.job import BpeJob
from shardfeed.daemon.jobs.calibration.job import CalibrationJob
from shardfeed.daemon.jobs.corpus.job import CorpusJob
from shardfeed.daemon.jobs.encoder.job import EncoderJob
from shardfeed.daemon.jobs.retention.audit import AuditJob
from shardfeed.daemon.jobs.retention.expiry import ExpiryJob
from shardfeed.daemon.jobs.shards.job import ShardsJob
from shardfeed.daemon.jobs.val.job import ValJob

JOBS: list[type[Job]] = [
    AuditJob,
    ExpiryJob,
    ShardsJob,
    ValJob,
    CorpusJob,
    BpeJob,
    EncoderJob,
    CalibrationJob,
]

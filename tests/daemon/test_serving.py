"""What the jobs' results are good for while the daemon starts, and how much a subscriber gets."""

import pytest

from shardfeed import NotReadyError
from shardfeed.daemon.feeder.control import FeederConfig, FindNewest, Objects
from shardfeed.daemon.feeder.host import DaemonHost
from shardfeed.daemon.feeder.router import MAX_TURN_BYTES
from shardfeed.daemon.feeder.sharing import SharedWork
from shardfeed.daemon.feeder.subscription import Subscription
from shardfeed.daemon.jobs.calibration.job import CalibrationJob
from shardfeed.daemon.jobs.retention.audit import AuditJob
from shardfeed.daemon.jobs.retention.expiry import ExpiryJob
from shardfeed.daemon.jobs.shards.job import ShardsJob
from shardfeed.daemon.jobs.val.job import ValJob
from shardfeed.daemon.supervisor.resolver import Resolver
from shardfeed.protocol.cursor import Cursor
from shardfeed.protocol.messages import MAX_CREDIT
from shardfeed.protocol.requests import SubscribeRequest
from shardfeed.protocol.settings import Share
from shardfeed.protocol.streams.calibration.settings import CalibrationSettings
from tests.support.root import documents


def test_a_run_that_starts_with_the_daemon_does_not_pin_an_outdated_val(root, start_jobs):
    root.shard("a.bin", documents(1))
    before = start_jobs(ShardsJob, ValJob)
    before.refresh()
    before.close()
    root.shard("b.bin", documents(2))
    jobs = start_jobs(ShardsJob, ValJob)
    resolver, request = Resolver(jobs.context), FindNewest(Objects("val"))
    with pytest.raises(NotReadyError, match="still looking"):
        resolver.answer(request)
    jobs.refresh()
    assert resolver.answer(request) == root.manifest["version"]


def test_after_a_lost_catalog_nothing_expires_until_each_job_knows_its_needs(root, start_jobs):
    root.configure(server={"retention_days": 0})
    before = start_jobs(CalibrationJob)
    for seed in (1, 2):
        root.calibration(seed=seed)
        before.refresh()
    before.close()
    (root / ".shardfeed" / "catalog.sqlite").unlink()
    jobs = start_jobs(AuditJob, ExpiryJob, CalibrationJob)
    jobs.run("store")
    jobs.clock.advance(3600)
    jobs.wall_clock.advance(3600)
    jobs.run("store")
    assert len(root.stored("calibration")) == 2
    jobs.refresh()
    jobs.wait(3600)
    (kept,) = root.stored("calibration")
    assert jobs[CalibrationJob].current("v6") == f"calibration/{kept.name}"


def test_boundless_credit_gets_a_bounded_number_of_batches(root, start_jobs):
    root.calibration(samples=3 * MAX_CREDIT)
    jobs = start_jobs(CalibrationJob)
    jobs.refresh()
    settings = CalibrationSettings(("v6",), 64, 0, 64, 1)
    config = FeederConfig((), None, jobs.context.config.state_dir, root.path, ())
    host = DaemonHost(config, Resolver(jobs.context).answer, SharedWork(), settings, None)
    request = SubscribeRequest(
        settings, Share(), Cursor(), host.newest(), 10**9, False, False, frozenset()
    )
    subscription, replies = Subscription(1, request, host, {}, None), []
    while subscription.has_work:
        replies += subscription.take_turn(MAX_TURN_BYTES)
    assert len([reply for reply in replies if reply.samples]) == MAX_CREDIT
    subscription.grant(10**9)
    assert subscription.has_work

"""What the jobs' results are good for while the daemon starts, and how much a subscriber gets."""

import pytest

from shardfeed import NotReadyError, RejectedInputError, UsageError
from shardfeed.daemon import file_io
from shardfeed.daemon.feeder import subscription as subscription_module
from shardfeed.daemon.feeder.control import Objects
from shardfeed.daemon.feeder.segments.tokens import round_ledger
from shardfeed.daemon.jobs.calibration.job import CalibrationJob
from shardfeed.daemon.jobs.retention import RetentionJob
from shardfeed.daemon.jobs.shards import survey_stage
from shardfeed.daemon.jobs.shards.job import ShardsJob
from shardfeed.protocol.streams.calibration.plan import EpochPlan
from shardfeed.protocol.streams.calibration.settings import CalibrationSettings
from shardfeed.protocol.streams.tokens.plan import RoundPlan
from shardfeed.protocol.streams.tokens.settings import TokenSettings
from shardfeed.protocol.streams.world import World
from shardfeed.protocol.wire.messages import MAX_CREDIT
from tests.support.root import documents
from tests.support.subscribing import Subscriptions, batches_of

CALIBRATION, TOKENS = CalibrationSettings(("v6",), 64, 0, 1000, 1), TokenSettings(8, 2, 0, 1000)


def test_a_run_that_starts_with_the_daemon_does_not_pin_an_outdated_val(root, start_jobs):
    root.shard("a.bin", documents(1))
    before = start_jobs(ShardsJob)
    before.refresh()
    before.close()
    root.shard("b.bin", documents(2))
    jobs = start_jobs(ShardsJob)
    with pytest.raises(NotReadyError, match="still looking"):
        jobs.service.newest(Objects("val"))
    jobs.refresh()
    assert jobs.service.newest(Objects("val")) == root.manifest["version"]


def test_after_a_lost_catalog_nothing_expires_until_each_job_knows_its_needs(root, start_jobs):
    root.configure(server={"retention_days": 0})
    before = start_jobs(CalibrationJob)
    for seed in (1, 2):
        root.calibration(seed=seed)
        before.refresh()
    before.close()
    (root / ".shardfeed" / "catalog.sqlite").unlink()
    jobs = start_jobs(RetentionJob, CalibrationJob)
    jobs.run(until="read_contents")
    assert jobs.wait(3600).run(until="read_contents")
    assert len(root.stored("calibration")) == 2
    jobs.refresh()
    jobs.wait(3600).run()
    (kept,) = root.stored("calibration")
    assert jobs[CalibrationJob].current("v6") == f"calibration/{kept.name}"


def test_boundless_credit_gets_a_bounded_number_of_batches(root, start_jobs):
    root.calibration(samples=3 * MAX_CREDIT)
    jobs = start_jobs(CalibrationJob)
    jobs.refresh()
    subscription = Subscriptions(jobs).open(CALIBRATION, credit=10**9, compact=False)
    assert len(batches_of(subscription)) == MAX_CREDIT
    subscription.grant(10**9)
    assert subscription.has_work


@pytest.fixture
def stocked(root, start_jobs):
    root.configure(shards={"dtype": "uint32"}, val={"sources": []})
    root.calibration()
    root.numbered_shard("a.bin", 0, 9000)
    jobs = start_jobs(CalibrationJob, ShardsJob)
    jobs.refresh()
    return jobs


@pytest.mark.parametrize(
    ("settings", "owner", "work", "times"),
    [
        (TOKENS, round_ledger, "join", 1),
        (TOKENS, RoundPlan, "__init__", 2),  # once to see that the snapshot can serve, once to read
        (TOKENS, RoundPlan, "_block", 1),
        (CALIBRATION, EpochPlan, "_window", 1),
    ],
)
def test_all_ranks_share_a_segments_planning(stocked, monkeypatch, settings, owner, work, times):
    calls, real = [], getattr(owner, work)

    def counted(*given, **named):
        calls.append(work)
        return real(*given, **named)

    monkeypatch.setattr(owner, work, counted)
    feeder = Subscriptions(stocked)
    ranks = [feeder.open(settings, World(rank, 16)) for rank in range(16)]
    assert [len(batches_of(rank)) for rank in ranks] == [1] * 16
    assert calls == [work] * times


def test_ranks_share_the_supervisors_answers_for_a_second(stocked):
    feeder = Subscriptions(stocked)

    def open_rank(rank):
        feeder.asked.clear()
        subscription = feeder.open(TOKENS, World(rank, 16), run="job")
        assert batches_of(subscription)
        return subscription, list(feeder.asked)

    _held, _ = open_rank(0)
    assert open_rank(1)[1] == []
    feeder.clock.advance(1)
    assert {"find_pin", "newest"} <= set(open_rank(2)[1])


def test_a_build_syncs_each_piece_only_while_trainers_read(root, start_jobs, monkeypatch):
    synced = []
    monkeypatch.setattr(file_io, "sync_data", synced.append)
    root.calibration(seed=1)
    jobs = start_jobs(CalibrationJob)
    jobs.refresh()
    first = jobs[CalibrationJob].current("v6")
    assert not synced

    jobs.context.streamed = lambda: [first]
    root.calibration(seed=2)
    jobs.refresh()
    assert synced
    root.calibration(seed=1)
    jobs.refresh()
    assert jobs[CalibrationJob].current("v6") == first


def test_a_client_that_cannot_send_the_ledger_back_is_refused_at_once(stocked, monkeypatch):
    monkeypatch.setattr(subscription_module, "MAX_WHOLE_LEDGER_BYTES", 10)
    assert batches_of(Subscriptions(stocked).open(TOKENS))
    with pytest.raises(UsageError, match=r"limit of 32 MiB.*compact"):
        batches_of(Subscriptions(stocked).open(TOKENS, compact=False))


@pytest.mark.parametrize(("limit", "value"), [("MAX_SHARDS", 1), ("MAX_NAMES_BYTES", 9)])
def test_a_root_past_a_limit_is_refused_by_its_name(root, start_jobs, monkeypatch, limit, value):
    monkeypatch.setattr(survey_stage, limit, value)
    root.shard("a.bin", documents(1))
    root.shard("b.bin", documents(2))
    jobs = start_jobs(ShardsJob)
    jobs.refresh()
    with pytest.raises(RejectedInputError, match=f"the limit is {value}. .*two roots"):
        Subscriptions(jobs).open(TOKENS)

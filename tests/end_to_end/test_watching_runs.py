"""What `status`, the metrics and the log say of a run."""

import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import islice

import pytest

from shardfeed import Client, ShardfeedError
from shardfeed.protocol.streams.tokens.gather import Gatherer
from tests.support.commands import shardfeed_in_process
from tests.support.daemon import until
from tests.support.metrics import metrics, with_metrics
from tests.support.relay import Relay
from tests.support.root import documents

pytestmark = pytest.mark.slow
MIX = {"web": 1, "code": 1}


@pytest.fixture
def daemon(shared):
    with_metrics(shared.root).configure(val={"docs_per_source": 2})
    shared.root.shard("web/a.bin", documents(0, 3000))
    shared.root.shard("code/a.bin", documents(1, 60))
    shared.root.calibration(samples=400)
    return shared.serve()


def run_once(daemon, name, **wanted):
    """Return the run's entry in `status` once it has these values."""

    def entry():
        found = daemon.status()["runs"].get(name, {})
        return found if wanted.items() <= found.items() else None

    return until(entry, 20, what=f"the run to have {wanted}")


def take(streams, steps):
    for stream in streams:
        assert len(list(islice(stream, steps))) == steps


@pytest.mark.parametrize("over_tcp", [False, True])
@pytest.mark.parametrize("pack", [False, True])
def test_a_mixture_that_pauses_shows_all_that_it_took_also_after_a_resume(
    daemon, run, over_tcp, pack
):
    with Client(daemon.endpoint if over_tcp else daemon.root) as client:

        def ranks(size):
            settings = {"mix": MIX, "pack": pack, "refresh_windows": 100, "run": run}
            return [
                client.tokens(16, 2, rank=rank, world_size=size, **settings) for rank in range(size)
            ]

        take(first := ranks(2), 110)
        seen = run_once(daemon, run, ranks=2, world_size=2, tokens=110 * 4 * 16)
        client.close()
        for stream in (resumed := ranks(3)):
            stream.load_state_dict(first[0].state_dict())
        take(resumed, 7)
        later = run_once(daemon, run, ranks=3, tokens=(440 + 42) * 16)
        exact = {name: source["passes"] for name, source in resumed[0].progress().items()}
        until(lambda: daemon.status()["runs"][run]["passes"] == pytest.approx(exact, rel=0.02))
        assert exact["code"] > 2 > 1 > exact["web"]
        assert later["epoch"] == 0
        assert (
            seen["epoch_share"]
            < later["epoch_share"]
            == pytest.approx(482 / (482 + 6 * resumed[0].steps_left()), rel=0.01)
        )


@pytest.mark.parametrize("over_tcp", [False, True])
def test_samples_are_counted_over_ranks_and_epochs(daemon, run, over_tcp):
    with Client(daemon.endpoint if over_tcp else daemon.root) as client:
        ranks = [
            client.calibration("v6", 300, epochs=None, rank=rank, world_size=2, run=run)
            for rank in range(2)
        ]
        steps = ranks[0].steps_left() + 5
        samples = sum(
            len(batch["idx"]) for one in ranks for batch in islice(one, steps) if batch.info.weight
        )
        seen = run_once(daemon, run, samples=samples, epoch=1)
        assert "tokens" not in seen
        assert seen["epoch_share"] == pytest.approx(samples / 400 - 1)
        until(
            lambda: daemon.status()["runs"][run]["passes"] == {"v6": pytest.approx(samples / 400)}
        )


def test_the_rank_that_does_nothing_but_ask_is_the_one_that_waits(daemon, run):
    busy, hungry = (
        daemon.client.tokens(16, 1, epochs=None, rank=rank, world_size=2, run=run)
        for rank in range(2)
    )

    def waits_little():
        next(busy)
        time.sleep(0.05)  # stands for a training step
        return daemon.status()["runs"].get(run, {}).get("waiting", 1) < 0.1

    def waits_much():
        take([hungry], 3000)
        return daemon.status()["runs"][run]["waiting"] > 0.34

    until(waits_little)
    until(waits_much)
    status = daemon.status()
    assert status["runs"][run]["slowest_rank"] == 1
    assert {row["rank"]: row["waiting"] for row in status["subscribers"] if row["run"] == run} == {
        0: False,
        1: True,
    }


def read_on(stream):
    with suppress(ShardfeedError):  # the test closes the stream
        for _ in stream:
            time.sleep(0.1)  # stands for a training step


def waits_now(daemon, run):
    return daemon.status()["runs"].get(run, {}).get("waiting", 0) > 0.34


def test_a_trainer_whose_disk_hangs_shows_as_waiting_while_it_waits(daemon, run, monkeypatch):
    recovered, read = threading.Event(), Gatherer.read
    stream = daemon.client.tokens(16, 2, run=run)
    next(stream)
    run_once(daemon, run, tokens=32, waiting=0)
    monkeypatch.setattr(Gatherer, "read", lambda *given: recovered.wait() and read(*given))
    with ThreadPoolExecutor() as pool:
        taken = pool.submit(take, [stream], 200)
        try:
            until(lambda: waits_now(daemon, run), 20)
            assert not taken.done()
        finally:
            recovered.set()
        taken.result()


def test_a_trainer_whose_link_is_slow_shows_as_waiting_while_it_waits(daemon, run):
    daemon.root.shard("long/a.bin", documents(2, 300, longest=2000))
    until(lambda: daemon.client.tokens(1024, 32).steps_left() > 5)
    with Relay(daemon.endpoint, down=50_000) as relay, Client(relay.endpoint) as client:
        stream = client.tokens(1024, 32, epochs=None, prefetch=1, run=run)
        next(stream)
        run_once(daemon, run, tokens=32 * 1024, waiting=0)
        relay.rates["down"] = 1000  # a batch then takes a minute
        with ThreadPoolExecutor() as pool:
            pool.submit(read_on, stream)
            try:
                until(lambda: waits_now(daemon, run), 20)
            finally:
                stream.close()
        assert relay.connections == 1


def test_one_burst_of_batches_gives_no_rate(daemon, run):
    stream = daemon.client.tokens(16, 2, run=run)
    next(stream)
    began = time.monotonic()
    take([stream], 7)
    is_one_burst = time.monotonic() - began < 0.1
    seen = run_once(daemon, run, tokens=256)
    if not is_one_burst:
        pytest.skip("the machine was too busy for a burst")
    assert seen["tokens_per_second"] == 0


def test_validation_and_replays_are_no_runs_and_a_trainer_with_no_name_is_one(daemon, run):
    unnamed = daemon.client.tokens(16, 2)
    others = [
        daemon.client.validation(4, 1, run=run),
        daemon.client.calibration("v6", 99, holdout=0.5, split="val", run=run),
        daemon.client.replay(unnamed.state_dict()),
    ]
    take([unnamed, *others], 2)
    until(lambda: [row["step"] for row in daemon.status()["subscribers"]] == [2] * 4)
    ((name, seen),) = daemon.status()["runs"].items()
    assert (name.endswith(f":{os.getpid()}"), seen["tokens"]) == (True, 64)


def test_the_screen_the_metrics_and_the_log_tell_of_a_run_and_its_name_stays_text(daemon):
    name, escaped = "[red]a\x1b[2J\n", "[red]a\\x1b[2J\\n"
    take([stream := daemon.client.tokens(16, 2, mix=MIX, run=name)], 100)
    seen = run_once(daemon, name, tokens=3200)
    shown = shardfeed_in_process("status", daemon.root).stdout
    assert f"Run {escaped}: 1 rank, 3,200 tokens at " in shown
    assert f"passes: code {seen['passes']['code']:.2f}, web {seen['passes']['web']:.2f}" in shown
    assert "\x1b" not in shown
    label = ("run", escaped)
    until(lambda: metrics(daemon.root).get(("gauge", "shardfeed_run_tokens", label)) == 3200)
    assert (
        metrics(daemon.root)["gauge", "shardfeed_run_passes", label, ("source", "code")]
        == seen["passes"]["code"]
    )
    stream.close()
    until(lambda: f"Run {escaped} has ended, in epoch 0, at 3,200 tokens." in daemon.log)
    assert daemon.log.count(f"Run {escaped} has started, on 1 rank.") == 1
    assert name not in daemon.status()["runs"]

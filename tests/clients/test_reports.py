"""What a slow trainer's reports say, and for how long the daemon believes them. The clock is simulated."""

import math
import time
from types import SimpleNamespace

import pytest

from shardfeed.clients import reports
from shardfeed.clients.position import Position, StreamOptions
from shardfeed.daemon.feeder import peer
from shardfeed.protocol.records import read_record
from shardfeed.protocol.streams.cursor import Cursor, Step
from shardfeed.protocol.streams.world import World
from shardfeed.protocol.wire.requests import TrainerReport


class Trainer:
    """Takes batches of one row. Its reports go straight to the daemon's record of it."""

    def __init__(self, monkeypatch):
        self.now = time.monotonic()
        for module in reports, peer:
            monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: self.now))
        options = StreamOptions(World(), None, "run", None, 1, False)
        self._peer, self._position = peer.Peer(b"", None), Position(options)
        channel = SimpleNamespace(tell=self._tell)
        self._reporter = reports.Reporter(channel, "tokens", options, self._position)

    def _tell(self, _, header):
        self._peer.take_report(read_record(TrainerReport, header), [])

    def take_a_batch(self, wait):
        self._reporter.asked_at = self.now
        self._reporter.report_wait()  # as at a round's start
        for _ in range(wait * 4):
            self.now += 0.25
            self._reporter.report_long_wait()
        step = Step({"tokens": memoryview(b"1")}, 1.0, 0, 0)
        after = self._position.after(Cursor(snapshot="s"), step)
        self._reporter.took(step, after)
        self._position.advance(step, after)

    def shown(self):
        return self._peer.describe(self.now)


@pytest.mark.parametrize(("step", "wait"), [(5, 1), (14, 3), (14, 60), (60, 0), (60, 2)])
def test_a_slow_trainer_shows_its_true_rate_and_wait_all_through_its_step(monkeypatch, step, wait):
    trainer = Trainer(monkeypatch)
    for _ in range(5):
        trainer.take_a_batch(wait)
        trainer.now += step
    assert trainer.shown().waiting_share == pytest.approx(wait / (step + wait))
    assert trainer.shown().samples_per_second == pytest.approx(1 / (step + wait))
    trainer.now += 4 * step
    assert trainer.shown().samples_per_second == 0


def test_a_long_wait_fades_over_ten_seconds(monkeypatch):
    trainer = Trainer(monkeypatch)
    for wait in (0, 0, 60, *[0] * 10):
        trainer.now += 1
        trainer.take_a_batch(wait)
    assert trainer.shown().waiting_share == pytest.approx(1 / math.e, abs=0.01)

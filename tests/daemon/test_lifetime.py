"""When a daemon with `--idle-exit` has been idle for long enough."""

from types import SimpleNamespace

from shardfeed.daemon.supervisor import lifetime as module
from shardfeed.daemon.supervisor.lifetime import Lifetime


def test_idle_time_counts_from_the_first_check_that_finds_no_use(monkeypatch):
    lifetime = Lifetime(5)

    def is_over_at(now, is_used=False):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: now))
        lifetime.used() if is_used else lifetime.unused()
        return lifetime.is_over

    assert not is_over_at(0, is_used=True)
    assert not is_over_at(10)  # its client may have left a moment ago
    assert not is_over_at(14, is_used=True)
    assert [is_over_at(now) for now in (15, 19, 20)] == [False, False, True]

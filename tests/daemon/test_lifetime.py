"""When a daemon with `--idle-exit` has been idle for long enough."""

from shardfeed.daemon.supervisor.lifetime import Lifetime
from tests.support.clock import Clock


def test_idle_time_counts_from_the_first_check_that_finds_no_use():
    clock = Clock()
    lifetime = Lifetime(5, clock)

    def is_over_at(now, is_used=False):
        clock.now = now
        lifetime.used() if is_used else lifetime.unused()
        return lifetime.is_over

    assert not is_over_at(0, is_used=True)
    assert not is_over_at(10)  # its client may have left a moment ago
    assert not is_over_at(14, is_used=True)
    assert [is_over_at(now) for now in (15, 19, 20)] == [False, False, True]

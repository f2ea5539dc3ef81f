"""A feeder does once what many ranks need, and keeps no more of it than they use."""

import math
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from shardfeed import NotReadyError
from shardfeed.daemon.feeder.cache import RecentAnswers, RecentCache, WeakCache
from shardfeed.daemon.feeder.host import DaemonHost
from shardfeed.daemon.feeder.resumable import HowFar


def test_ranks_that_ask_together_wait_for_the_first():
    work, all_asking, made = WeakCache(), threading.Semaphore(0), []

    def make():
        made.append(object())
        for _ in range(8):
            all_asking.acquire(timeout=1)
        return made[-1]

    def ask(_):
        all_asking.release()
        return work.result("plan", make)

    with ThreadPoolExecutor(8) as threads:
        results = list(threads.map(ask, range(8)))
    assert [result.value for result in results] == made * 8


def test_a_result_lasts_only_while_it_is_held():
    work = WeakCache()
    held = work.result("plan", lambda: 1)
    assert work.result("plan", lambda: 2).value == 1
    del held
    assert work.result("plan", lambda: 3).value == 3


def test_a_failure_is_not_shared():
    work = WeakCache()
    # The traceback holds the result, as a rank that waits for it would.
    with pytest.raises(ZeroDivisionError) as _held:
        work.result("plan", lambda: 1 / 0)
    assert work.result("plan", lambda: 2).value == 2


def test_past_its_bytes_the_result_that_was_used_longest_ago_goes():
    recent, made = RecentCache(5 << 20), []
    for key in "abacab":
        recent(key, lambda key=key: made.append(key) or np.empty(2 << 20, np.uint8))
    assert made == list("abcb")


def test_finished_work_is_not_reused_while_a_traceback_holds_it():
    host = DaemonHost(None, None, WeakCache(), RecentAnswers(), "settings", None)
    snapshots = iter(["first", "second"])

    def choose():
        yield HowFar("It is half done.", 0.5)
        return next(snapshots)

    with pytest.raises(NotReadyError) as held:
        replace(host, _asked_at=-math.inf).resumable("choose", choose)
    assert [host.resumable("choose", choose) for _ in range(2)] == ["first", "second"]
    assert str(held.value) == "It is half done."

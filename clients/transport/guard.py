"""A lock that lets any thread, or a signal handler, close what one thread is using.

A ZeroMQ socket must never be used by two threads at once, nor closed in the middle of a call. So its
owner passes each use of it to `run`, as `work`. `release` is the owner's function that closes it.

Invariants:
- `work` and `release` never overlap, neither on two threads nor through a signal handler.
- While a `close` is in progress, work that begins or waits raises `ClosedError`. Work that has
  its result returns it, so nothing is lost.
- `close` returns once `release` has run. Where it cannot wait for that, the work that is in its
  way runs `release` as it ends.
- Afterwards, work may begin again.
- Work may `lend` the socket while it does something else. It has the socket back before it goes on.
"""

import os
import threading
import weakref
from collections.abc import Callable
from typing import TypeVar

from shardfeed.protocol.errors import ShardfeedError, UsageError

T = TypeVar("T")
_CLOSE_SECONDS = 2.0
"""How long `close` waits for work to end. There is a limit because work may hang on a disk, or need a
lock held by the code that a signal handler interrupted."""
_TURN_SECONDS = 0.25


class ClosedError(ShardfeedError):
    """Another thread, or a signal handler, closed what this call was using."""

    code = "closed"


class Guard:
    """Keeps `work` and `release` from overlapping.

    `release` is passed at each call, since a guard that held it would keep its owner from being freed.
    """

    def __init__(self) -> None:
        self._reset()
        _guards.add(self)

    def _reset(self) -> None:
        self._lock = threading.RLock()
        self._loan_lock = threading.Lock()
        self._is_lent = False
        self._closers: set[object] = set()
        self._is_busy = False
        self._is_release_owed = False
        """Whether the work in progress must run `release` as it ends, since a `close` could not wait."""

    def run(self, work: Callable[[], T], release: Callable[[], None]) -> T:
        with self._lock:
            if self._is_busy:
                raise UsageError(
                    "This is being read already, by the code that a signal handler or a callback "
                    "interrupted. Read it after that has returned."
                )
            if self._is_release_owed:
                self._release(release)
            try:
                self._is_busy = True
                if self._closers:
                    self.raise_if_closing()
                return work()
            finally:
                self._is_busy = False
                if self._is_release_owed:
                    self._release(release)

    def run_between_work(self, work: Callable[[], None]) -> bool:
        """Run work that never waits, from a thread of its own. Return False if other work goes on."""
        lock = self._lock
        if not lock.acquire(timeout=_TURN_SECONDS):
            return False
        try:
            work()
        finally:
            lock.release()
        return True

    def lend(self, read: Callable[[], T]) -> T:
        """Within `run`, call `read`, which uses no socket, and let `run_while_lent` use the socket."""
        try:
            self._is_lent = True
            result = read()
            self._end_loan()
        except BaseException:
            # `finally` would not serve, since Ctrl-C may interrupt the first `_end_loan` too.
            self._end_loan()
            raise
        return result

    def _end_loan(self) -> None:
        self._is_lent = False
        with self._loan_lock:  # wait for a borrower that has begun
            pass

    def run_while_lent(self, work: Callable[[], None]) -> None:
        """Run work that never waits, from a thread of its own, if the socket is lent now."""
        with self._loan_lock:
            if self._is_lent:
                work()

    def close(self, release: Callable[[], None]) -> None:
        lock, closer = self._lock, object()
        try:
            self._closers.add(closer)
            if not lock.acquire(timeout=_CLOSE_SECONDS):
                self._is_release_owed = True
                return
            try:
                if self._is_busy:  # the work is further up this thread's own stack
                    self._is_release_owed = True
                else:
                    self._release(release)
            finally:
                lock.release()
        finally:
            self._closers.discard(closer)

    def raise_if_closing(self) -> None:
        """Raise `ClosedError` if a `close` is waiting. Work must call this after each slice of a wait."""
        if self._closers or self._is_release_owed:
            raise ClosedError(
                "close() was called during this read, by another thread or a signal handler. "
                "Nothing is lost: read again to go on."
            )

    def _release(self, release: Callable[[], None]) -> None:
        try:
            self._is_busy = True
            release()
        finally:
            self._is_busy = self._is_release_owed = False


def _reset_after_fork() -> None:
    """Unlock every guard in a child process, where the thread that held it no longer exists."""
    for guard in _guards:
        guard._reset()


_guards: weakref.WeakSet[Guard] = weakref.WeakSet()
os.register_at_fork(after_in_child=_reset_after_fork)

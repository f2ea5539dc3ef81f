"""Which endpoint a channel asks, how long it pauses, and when it gives up. This module does no I/O.

A **wait** is the series of attempts at one thing. It begins with `begin_wait`, and ends when an
attempt succeeds or `failed` raises.

Invariants:
- A wait raises once `timeout` has passed since it began, and at once if waiting cannot help: every
  endpoint has refused, the first knows no such name, or the keys do not suit.
- The timeout starts over whenever a daemon reports progress on what the wait is for.
- Between waits, the endpoint that last answered stays in use. After a failure the next one is tried.
- An attempt that called `use_first` goes to the first endpoint, until its request is answered or
  fails. What other endpoints said does not count for it.
- An attempt that called `prefer_first` goes there too, unless that endpoint was lost or refused in
  this wait, or has not been ready for half of it.
- An attempt that called `prefer_own` goes to the replica that `Spread` chooses among those that have not
  failed in this wait.
- A wait gives at most one warning: after a second, or at once if a daemon that was in use is lost.
  Under `autostart`, where a daemon comes and goes as a matter of course, only after ten. While a
  daemon reports progress, the wait says how far that is, after a second and then twice a minute.
"""

import time
from collections import deque
from collections.abc import Callable, Container
from typing import NamedTuple

from shardfeed.clients.transport.connection import ConnectionLostError, HandshakeDroppedError
from shardfeed.clients.transport.endpoints import Endpoint, Route
from shardfeed.protocol import errors

_WARN_AFTER_SECONDS = 1.0
_START_SECONDS = 10
_PROGRESS_SECONDS = 30
_LONGEST_PATIENCE_SECONDS = 30
_HANDSHAKES_TO_BE_SURE = 4
_AVOID_SECONDS = 60
"""How long a lost replica is avoided under `spread`. Each try of a silent one holds up the whole job."""
_NO_SUCH_NAME = (errors.UnknownNameError, errors.RejectedInputError)
_REFUSALS = (errors.SnapshotGoneError, errors.ShardChangedError, *_NO_SUCH_NAME)
PASSING_FAILURES = (ConnectionLostError, errors.NotReadyError, *_REFUSALS)
"""The failures that are worth a retry, at another replica or at the same daemon a little later."""


class Spread:
    """The order in which one rank tries the replicas under `spread=True`."""

    def __init__(
        self, rank: int, replicas: int, clock: Callable[[], float] = time.monotonic
    ) -> None:
        turn, own = divmod(rank, replicas)
        others = deque(index for index in range(replicas) if index != own)
        others.rotate(turn)  # so that the ranks of a lost replica do not all go to one other
        self._order, self._clock = [own, *others], clock
        self._lost_at: dict[int, float] = {}

    def choose(self, failed: Container[int]) -> int | None:
        """Return the first replica in this rank's order that is not in `failed`, nor recently lost."""
        now = self._clock()
        avoided = {index for index, at in self._lost_at.items() if now - at < _AVOID_SECONDS}
        return next((one for one in self._order if one not in failed and one not in avoided), None)

    def lost(self, index: int) -> bool:
        """Record the loss of a replica. Return False if it was already known to be lost."""
        is_news = index not in self._lost_at
        self._lost_at[index] = self._clock()
        return is_news

    def answered(self, index: int) -> None:
        self._lost_at.pop(index, None)


class NextAttempt(NamedTuple):
    """What the channel must do before it tries again."""

    reconnect: bool
    pause: float
    warning: str | None


class Failover:
    def __init__(
        self,
        route: Route,
        clock: Callable[[], float] = time.monotonic,
        spread: Spread | None = None,
    ) -> None:
        self._route, self._clock, self._spread = route, clock, spread
        self.index = 0
        """The index of the endpoint that the next attempt goes to."""
        self._first_only = False
        self._last_answered: int | None = None
        self.begin_wait()

    @property
    def seconds_left(self) -> float:
        return self._route.timeout - (self._clock() - self._progressed_at)

    def begin_wait(self) -> None:
        self._began = self._progressed_at = self._clock()
        self._progress: dict[int, int] = {}
        self._progress_due = self._began + _WARN_AFTER_SECONDS
        self._failures: dict[int, Exception] = {}
        self._dropped_handshakes: dict[int, int] = {}
        self._warned = self._failed_at_first_only = False

    def use_first(self) -> None:
        self.index, self._first_only = 0, True

    def prefer_first(self) -> None:
        failure = self._failures.get(0)
        patience = min(self._route.timeout / 2, _LONGEST_PATIENCE_SECONDS)
        is_coming = (
            isinstance(failure, errors.NotReadyError) and self._clock() - self._began < patience
        )
        if failure is None or is_coming:
            self.index = 0

    def prefer_own(self) -> None:
        if self._spread and (own := self._spread.choose(self._failures)) is not None:
            self.index = own

    def answered(self) -> None:
        self._first_only, self._last_answered = False, self.index
        if self._spread:
            self._spread.answered(self.index)

    def failed(self, failure: Exception) -> NextAttempt:
        """Record that an attempt failed, and say how to go on. Raise if the wait ends here."""
        index, replicas = self.index, len(self._route.endpoints)
        first_only, self._first_only = self._first_only, False
        lost = isinstance(failure, ConnectionLostError)
        moves_on = lost or (replicas > 1 and not first_only)
        if moves_on:
            self.index = (index + 1) % replicas
        has_progressed = self._note_progress(index, failure)
        left = self.seconds_left
        # A last attempt that the deadline cut short must not hide what the daemon said before.
        if not (lost and left <= 0 and index in self._failures):
            self._failures[index], self._failed_at_first_only = failure, first_only
            self._require_suitable_keys(index, failure)
            self._raise_if_hopeless()
        if left <= 0:
            raise self._timed_out() from None
        waited, warning = self._clock() - self._began, None
        is_news = lost and (
            self._spread.lost(index) if self._spread else index == self._last_answered
        )
        is_starting = self._route.autostart and waited < _START_SECONDS
        if index in self._progress and not lost:
            if has_progressed and self._clock() >= self._progress_due:
                self._progress_due = self._clock() + _PROGRESS_SECONDS
                warning = f"waiting. {self._describe(index)}"
        elif not (self._warned or is_starting) and (waited > _WARN_AFTER_SECONDS or is_news):
            self._warned = True
            warning = f"waiting up to {self._route.timeout:g} s. {self._describe(index)}"
        return NextAttempt(moves_on, min(left, 0.25, 0.005 + waited / 40), warning)

    def _note_progress(self, index: int, failure: Exception) -> bool:
        progress = failure.progress if isinstance(failure, errors.NotReadyError) else None
        if progress is None or progress == self._progress.get(index):
            return False
        self._progress[index], self._progressed_at = progress, self._clock()
        return True

    def _require_suitable_keys(self, index: int, failure: Exception) -> None:
        """Raise if a TCP endpoint has dropped so many handshakes in a row that the keys must be wrong."""
        if not isinstance(failure, HandshakeDroppedError):
            self._dropped_handshakes.pop(index, None)
            return
        dropped = self._dropped_handshakes[index] = self._dropped_handshakes.get(index, 0) + 1
        endpoint = self._route.endpoints[index]
        if dropped >= _HANDSHAKES_TO_BE_SURE and endpoint.path is None:
            raise _unsuited_keys(endpoint, self._route.keys is not None) from None

    def _raise_if_hopeless(self) -> None:
        """Raise the first endpoint's error if waiting cannot help.

        That is so once every endpoint that may answer has been tried, if they all refused, or if the first
        knows no such name.
        """
        if len(self._failures) == len(self._route.endpoints) or self._failed_at_first_only:
            all_refused = all(
                isinstance(self._failures[at], _REFUSALS) for at in self._relevant_indices()
            )
            if all_refused or isinstance(self._failures[0], _NO_SUCH_NAME):
                raise self._failures[0] from None

    def _relevant_indices(self) -> list[int]:
        """Return the indices of the endpoints whose failures bear on the last attempt."""
        return [0] if self._failed_at_first_only else sorted(self._failures)

    def _timed_out(self) -> errors.ShardfeedError:
        indices = self._relevant_indices()
        failures = [self._failures[index] for index in indices]
        answers = [one for one in failures if isinstance(one, errors.ShardfeedError)]
        if answers:
            advice = "Raise timeout if it only needs longer."
        elif self._failed_at_first_only and len(self._route.endpoints) > 1:
            advice = (
                "Only this first endpoint decides a run's data. Bring it back, or pass snapshot=."
            )
        else:
            advice = self._route.endpoints[indices[0]].remedy
        kind = type(answers[0]) if answers else errors.UnreachableError
        text = " ".join(map(self._describe, indices))
        return kind(f"Gave up after {self._route.timeout:g} s (timeout). {text} {advice}")

    def _describe(self, index: int) -> str:
        endpoint, failure = self._route.endpoints[index], self._failures[index]
        if isinstance(failure, ConnectionLostError):
            return f"No daemon answers at {endpoint}: it {failure}."
        return f"At {endpoint}: {failure}"


def _unsuited_keys(endpoint: Endpoint, has_keys: bool) -> errors.AccessError:
    if has_keys:
        return errors.AccessError(
            f"{endpoint} refuses this client's CURVE handshake. Check that server_key is that "
            "daemon's public key. If that daemon has no keys, connect without keys."
        )
    return errors.AccessError(
        f"{endpoint} refuses a plain connection: it needs CURVE keys, or is not a shardfeed daemon. "
        "Pass server_key and secret_key, or set SHARDFEED_SERVER_KEY and SHARDFEED_SECRET_KEY."
    )

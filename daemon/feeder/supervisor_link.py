"""A feeder's link to the supervisor. It carries calls, and reports of what the trainers do."""

import itertools
from collections.abc import Callable, Collection
from concurrent.futures import Future
from functools import partial
from typing import Any, cast

from shardfeed.daemon.feeder.control import Activity, Answer, Call, SupervisorService
from shardfeed.daemon.feeder.peer import Peer
from shardfeed.daemon.workers.link import Link

_SECONDS_PER_TRAINER, _LONGEST_SILENCE_SECONDS = 0.01, 0.4


class _Remote:
    """Turns each call of a method into `call(name, *arguments)`."""

    def __init__(self, call: Callable[..., Any]) -> None:
        self._call = call

    def __getattr__(self, method: str) -> Callable[..., Any]:
        return partial(self._call, method)


class SupervisorLink:
    def __init__(self, link: Link) -> None:
        self._link = link
        self.service = cast(SupervisorService, _Remote(self._call))
        self._tickets = itertools.count()
        self._asked: dict[int, Future[Any]] = {}
        self._samples = self._bytes = 0
        self._last_activity: Activity | None = None
        self.activity_due = 0.0

    def _call(self, method: str, *arguments: Any) -> Any:
        """Send a call from a working thread, and wait until the feeder's loop passes on the answer."""
        ticket = next(self._tickets)
        answer = self._asked[ticket] = Future()
        self._link.send(Call(ticket, method, arguments))
        return answer.result()

    def answered(self, answer: Answer) -> None:
        """Pass the supervisor's answer to the thread that waits for it."""
        if answer.error:
            self._asked.pop(answer.ticket).set_exception(answer.error)
        else:
            self._asked.pop(answer.ticket).set_result(answer.value)

    def count_served(self, samples: int, size: int) -> None:
        self._samples += samples
        self._bytes += size

    def tell_activity(self, peers: Collection[Peer], now: float) -> None:
        """Report on the trainers. The more there are, the less often, so that the cost stays level."""
        if now < self.activity_due:
            return
        trainers = [peer.describe(now) for peer in peers if peer.is_trainer]
        has_event_clients = any(peer.events_id is not None for peer in peers)
        needs = frozenset([key for peer in peers for key in peer.needs])
        pins = frozenset(filter(None, [peer.pins_in_use for peer in peers]))
        activity = Activity(trainers, self._samples, self._bytes, has_event_clients, needs, pins)
        is_news = activity != self._last_activity or self._samples or self._bytes
        if is_news and not self._link.has_unsent:
            self._link.send(activity)
            self._last_activity, self._samples, self._bytes = activity, 0, 0
        pause = _SECONDS_PER_TRAINER * (len(trainers) - 1)
        self.activity_due = now + min(_LONGEST_SILENCE_SECONDS, pause)

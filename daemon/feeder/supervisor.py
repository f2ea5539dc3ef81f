"""The supervisor, as a feeder sees it: it answers questions, and is told what the trainers do."""

import itertools
from collections.abc import Collection
from concurrent.futures import Future
from typing import Any

from shardfeed.daemon.feeder.control import Activity, Answer, Ask, Question
from shardfeed.daemon.feeder.peer import Peer
from shardfeed.daemon.workers.link import Link

_SECONDS_A_TRAINER, _LONGEST_SILENCE_SECONDS = 0.01, 3.0


class Supervisor:
    def __init__(self, link: Link) -> None:
        self._link = link
        self._tickets = itertools.count()
        self._asked: dict[int, Future[Any]] = {}
        self._samples = self._bytes = 0
        self._last_activity: Activity | None = None
        self.activity_due = 0.0

    def ask(self, question: Question) -> Any:
        """From a working thread, which waits until the loop has passed on the answer."""
        ticket = next(self._tickets)
        answer = self._asked[ticket] = Future()
        self._link.send(Ask(ticket, question))
        return answer.result()

    def answered(self, answer: Answer) -> None:
        if answer.error:
            self._asked.pop(answer.ticket).set_exception(answer.error)
        else:
            self._asked.pop(answer.ticket).set_result(answer.value)

    def count_served(self, samples: int, size: int) -> None:
        self._samples += samples
        self._bytes += size

    def tell_activity(self, peers: Collection[Peer], now: float) -> None:
        """Less often the more trainers there are, so that describing them takes a fixed share."""
        if now < self.activity_due:
            return
        trainers = [peer.describe(now) for peer in peers if peer.is_trainer]
        has_listeners = any(peer.events_id is not None for peer in peers)
        needs = frozenset([key for peer in peers for key in peer.needs])
        pins = frozenset(filter(None, [peer.pins_in_use for peer in peers]))
        activity = Activity(trainers, self._samples, self._bytes, has_listeners, needs, pins)
        is_news = activity != self._last_activity or self._samples or self._bytes
        if is_news and not self._link.has_unsent:
            self._link.send(activity)
            self._last_activity, self._samples, self._bytes = activity, 0, 0
        pause = _SECONDS_A_TRAINER * (len(trainers) - 1)
        self.activity_due = now + min(_LONGEST_SILENCE_SECONDS, pause)

"""Answering the feeders' questions about data and pins.

A trainer may ask the moment after its files have landed, before the watcher has told of them. So
a refusal is held back until the files have been scanned again.
"""

import time
from collections.abc import Callable
from typing import NamedTuple

from shardfeed.daemon.build.job import Job, JobContext
from shardfeed.daemon.feeder.control import Answer, DataQuestion, PinQuestion
from shardfeed.daemon.problems import problem_of
from shardfeed.daemon.store.pins import Pins
from shardfeed.daemon.supervisor.pinning import answer_about_pins
from shardfeed.daemon.supervisor.resolver import Resolver
from shardfeed.protocol.errors import (
    NotReadyError,
    RejectedInputError,
    ShardfeedError,
    SnapshotGoneError,
    UnknownNameError,
)

_REFUSALS = UnknownNameError, RejectedInputError, SnapshotGoneError
_LONGEST_HOLD_SECONDS = 5


class _Held(NamedTuple):
    ticket: int
    question: DataQuestion
    send: Callable[[Answer], None]
    jobs: list[Job]
    asked_at: float

    def is_ready(self) -> bool:
        scanned = all(
            job.is_hung or (job.listing and job.listing.scanned_at >= self.asked_at)
            for job in self.jobs
        )
        return scanned or time.monotonic() - self.asked_at > _LONGEST_HOLD_SECONDS


class Questions:
    def __init__(self, context: JobContext, rescan: Callable[[list[str]], None]) -> None:
        self._context, self._rescan = context, rescan
        self._resolver = Resolver(context)
        self._pins = Pins(context.config.state_dir)
        self._held: list[_Held] = []

    def ask(
        self, ticket: int, question: DataQuestion | PinQuestion, send: Callable[[Answer], None]
    ) -> None:
        answer = self._answer(ticket, question)
        if isinstance(question, PinQuestion) or not isinstance(answer.error, _REFUSALS):
            send(answer)
            return
        config = self._context.config
        jobs = [job for job in self._resolver.jobs_behind(question) if job.inputs(config)]
        self._held.append(_Held(ticket, question, send, jobs, time.monotonic()))
        self._rescan([job.name for job in jobs])

    def answer_held(self) -> None:
        held, self._held = self._held, []
        for one in held:
            if one.is_ready():
                one.send(self._answer(one.ticket, one.question))
            else:
                self._held.append(one)

    def _answer(self, ticket: int, question: DataQuestion | PinQuestion) -> Answer:
        try:
            if isinstance(question, PinQuestion):
                return Answer(ticket, answer_about_pins(self._pins, question), None)
            return Answer(ticket, self._resolver.answer(question), None)
        except ShardfeedError as failure:
            return Answer(ticket, None, failure)
        except OSError as failure:
            problem = problem_of(failure, self._context.config.state_dir)
            return Answer(ticket, None, NotReadyError(str(problem)))

"""Answering the feeders' questions about data and pins.

A trainer may ask the moment after its files have landed, before the watcher has told of them. So
a refusal is held back until the files have been scanned again, and a new stream waits until the
jobs have caught up with them.
"""

import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from shardfeed.daemon.build.job import JobContext
from shardfeed.daemon.feeder.control import Answer, CatchUp, DataQuestion, PinQuestion
from shardfeed.daemon.problems import problem_of
from shardfeed.daemon.store.pins import Pins
from shardfeed.daemon.supervisor.catching_up import (
    catch_up_with_config,
    catch_up_with_files,
    until_scanned,
)
from shardfeed.daemon.supervisor.config_watch import ConfigWatch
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
    answers: Iterator[Answer | None]
    """It gives None for as long as the question is held, and then the answer."""
    send: Callable[[Answer], None]


class Questions:
    def __init__(
        self,
        context: JobContext,
        pins: Pins,
        rescan: Callable[[list[str]], None],
        config_watch: ConfigWatch | None = None,
    ) -> None:
        self._context, self._rescan, self._config_watch = context, rescan, config_watch
        self._resolver = Resolver(context)
        self._pins = pins
        self._held: list[_Held] = []

    def ask(
        self,
        ticket: int,
        question: DataQuestion | PinQuestion | CatchUp,
        send: Callable[[Answer], None],
    ) -> None:
        if isinstance(question, CatchUp):
            self._advance(_Held(self._once_caught_up(ticket, question), send))
            return
        answer = self._answer(ticket, question)
        if isinstance(question, PinQuestion) or not isinstance(answer.error, _REFUSALS):
            send(answer)
        else:
            self._advance(_Held(self._once_scanned(ticket, question), send))

    def answer_held(self) -> None:
        held, self._held = self._held, []
        for one in held:
            self._advance(one)

    def _advance(self, held: _Held) -> None:
        if answer := next(held.answers):
            held.send(answer)
        else:
            self._held.append(held)

    def _once_scanned(self, ticket: int, question: DataQuestion) -> Iterator[Answer | None]:
        config, asked_at = self._context.config, time.monotonic()
        jobs = [job for job in self._resolver.jobs_behind(question) if job.inputs(config)]
        self._rescan([job.name for job in jobs])
        for _ in (wait for job in jobs for wait in until_scanned(job, asked_at)):
            if time.monotonic() - asked_at > _LONGEST_HOLD_SECONDS:
                break
            yield None
        yield self._answer(ticket, question)

    def _once_caught_up(self, ticket: int, question: CatchUp) -> Iterator[Answer | None]:
        """After a long wait the trainer is told, and asks again."""
        asked_at, failure = time.monotonic(), None
        longest = _LONGEST_HOLD_SECONDS + 2 * self._context.config.watch.settle_seconds
        try:
            for _ in self._catching_up(question, asked_at):
                if time.monotonic() - asked_at > longest:
                    raise NotReadyError("The daemon is reading files that have changed.")
                yield None
        except ShardfeedError as error:
            failure = error
        yield Answer(ticket, None, failure)

    def _catching_up(self, question: CatchUp, asked_at: float) -> Iterator[None]:
        config, jobs = self._context.config, self._resolver.jobs_behind(question)
        self._rescan([job.name for job in jobs if job.inputs(config)])
        if self._config_watch:
            self._rescan([self._config_watch.name])
            yield from catch_up_with_config(self._config_watch, asked_at)

        def may_build() -> bool:
            return any(job.may_build(name) for job in jobs for name in question.objects.names)

        yield from catch_up_with_files(jobs, may_build, asked_at, self._context.clock)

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

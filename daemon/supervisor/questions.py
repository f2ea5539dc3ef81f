"""Answering the feeders' questions about data and pins.

A trainer may ask the moment after its files have landed, before the watcher has told of them. So
a refusal is held back until the files have been scanned again, and a new stream waits until the
jobs have caught up with them.
"""

import time
from collections.abc import Callable, Iterator
from typing import NamedTuple, cast

from shardfeed.daemon.build.job import JobContext
from shardfeed.daemon.feeder.control import (
    Answer,
    CatchUp,
    DataQuestion,
    FollowConfig,
    GetProblems,
    PinQuestion,
)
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
_PAUSE_SECONDS = 5
"""A trainer that has not asked again by then has left."""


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
        self._paused: dict[CatchUp | FollowConfig, tuple[Iterator[None], float]] = {}
        """The waits whose trainers were told to ask again, and when they were told."""

    def ask(
        self,
        ticket: int,
        question: DataQuestion | PinQuestion | CatchUp | FollowConfig,
        send: Callable[[Answer], None],
    ) -> None:
        if isinstance(question, CatchUp | FollowConfig):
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

    def _once_caught_up(
        self, ticket: int, question: CatchUp | FollowConfig
    ) -> Iterator[Answer | None]:
        """After a long wait the trainer is told so. It asks again, and the same wait goes on."""
        asked_at, failure = time.monotonic(), None
        self._paused = {
            key: (wait, at)
            for key, (wait, at) in self._paused.items()
            if asked_at - at < _PAUSE_SECONDS
        }
        paused = self._paused.pop(question, None)
        wait = paused[0] if paused else self._catching_up(question, asked_at)
        try:
            for _ in wait:
                if (now := time.monotonic()) - asked_at > _LONGEST_HOLD_SECONDS:
                    self._paused[question] = wait, now
                    raise NotReadyError("The daemon is still reading its files as they are now.")
                yield None
        except ShardfeedError as error:
            failure = error
        yield Answer(ticket, None, failure)

    def _catching_up(self, question: CatchUp | FollowConfig, asked_at: float) -> Iterator[None]:
        if watch := self._config_watch:
            self._rescan([watch.name])
            yield from catch_up_with_config(watch, asked_at)
        if isinstance(question, FollowConfig):
            return
        if watch and watch.problem and question.refuses_bad_config:
            raise RejectedInputError(
                f"No new stream starts under this configuration. {watch.problem}"
            )
        config, jobs = self._context.config, self._resolver.jobs_behind(question)
        self._rescan([job.name for job in jobs if job.inputs(config)])

        def may_build() -> bool:
            return any(job.may_build(name) for job in jobs for name in question.objects.names)

        yield from catch_up_with_files(jobs, may_build, asked_at, self._context.clock)

    def _answer(self, ticket: int, question: DataQuestion | PinQuestion) -> Answer:
        try:
            if isinstance(question, PinQuestion):
                return Answer(ticket, answer_about_pins(self._pins, question), None)
            value, watch = self._resolver.answer(question), self._config_watch
            if isinstance(question, GetProblems) and watch and watch.problem:
                value = [str(watch.problem), *cast(list[str], value)]
            return Answer(ticket, value, None)
        except ShardfeedError as failure:
            return Answer(ticket, None, failure)
        except OSError as failure:
            problem = problem_of(failure, self._context.config.state_dir)
            return Answer(ticket, None, NotReadyError(str(problem)))

"""Running the feeders' calls, and holding back the answers that must wait.

A trainer may ask just after its files have landed, before the watcher has reported them. So a refusal
is held back until the files have been scanned again, and the call is then made once more. A method
that is a generator is answered when it ends. While it waits, it may yield an error that says how far
the work is.
"""

import time
from collections.abc import Callable, Generator, Hashable, Iterator
from typing import NamedTuple

from shardfeed.daemon.build.job import Job, JobContext
from shardfeed.daemon.feeder.control import Answer, Call
from shardfeed.daemon.problems import problem_of
from shardfeed.daemon.supervisor.service import Service, Wait, until_scanned
from shardfeed.protocol.errors import (
    NotReadyError,
    RejectedInputError,
    ShardfeedError,
    SnapshotGoneError,
    UnknownNameError,
)

_REFUSALS = UnknownNameError, RejectedInputError, SnapshotGoneError
_LONGEST_HOLD_SECONDS = 5
_PROGRESS_HOLD_SECONDS = 0.25
"""How long a wait is held if there is progress to tell of. A trainer's timeout runs meanwhile."""
_PAUSE_SECONDS = 5
"""How long a paused wait is kept. A trainer that has not asked again by then has left."""


class _HeldCall(NamedTuple):
    answers: Iterator[Answer | None]
    """An iterator that yields None for as long as the call is held, and then the answer."""
    send: Callable[[Answer], None]


class Calls:
    def __init__(
        self, service: Service, context: JobContext, rescan: Callable[[list[str]], None]
    ) -> None:
        self._service, self._context, self._rescan = service, context, rescan
        self._held: list[_HeldCall] = []
        self._paused: dict[Hashable, tuple[Wait, float]] = {}
        """The waits whose trainers were told to ask again, and when they were told."""

    def take(self, call: Call, send: Callable[[Answer], None]) -> None:
        """Run a feeder's call, and pass its answer to `send`, now or from a later `answer_held`."""
        answer = self._run(call)
        if isinstance(answer.value, Generator):
            self._advance(_HeldCall(self._after_wait(call, answer.value), send))
        elif isinstance(answer.error, _REFUSALS) and (job := self._service.job_behind(call)):
            self._advance(_HeldCall(self._after_scan(call, job), send))
        else:
            send(answer)

    def answer_held(self) -> None:
        """Send the held answers that are ready. The loop calls this at each pass."""
        held, self._held = self._held, []
        for one in held:
            self._advance(one)

    def _advance(self, held: _HeldCall) -> None:
        if answer := next(held.answers):
            held.send(answer)
        else:
            self._held.append(held)

    def _run(self, call: Call) -> Answer:
        try:
            return Answer(call.ticket, getattr(self._service, call.method)(*call.arguments), None)
        except ShardfeedError as failure:
            return Answer(call.ticket, None, failure)
        except OSError as failure:
            problem = problem_of(failure, self._context.config.state_dir)
            return Answer(call.ticket, None, NotReadyError(str(problem)))

    def _after_scan(self, call: Call, job: Job) -> Iterator[Answer | None]:
        """Run a refused call once more, after the job's inputs have been scanned again."""
        if job.inputs(self._context.config):
            asked_at = time.monotonic()
            self._rescan([job.name])
            for _ in until_scanned(job, asked_at):
                if time.monotonic() - asked_at > _LONGEST_HOLD_SECONDS:
                    break
                yield None
        yield self._run(call)

    def _after_wait(self, call: Call, new_wait: Wait) -> Iterator[Answer | None]:
        """Answer when the wait ends. If it is long, have the trainer ask again, and go on with it then."""
        asked_at, key, failure = time.monotonic(), (call.method, call.arguments), None
        self._paused = {
            other: (wait, at)
            for other, (wait, at) in self._paused.items()
            if asked_at - at < _PAUSE_SECONDS
        }
        wait, _ = self._paused.pop(key, (new_wait, asked_at))
        try:
            for progress in wait:
                longest = _PROGRESS_HOLD_SECONDS if progress else _LONGEST_HOLD_SECONDS
                if (now := time.monotonic()) - asked_at > longest:
                    self._paused[key] = wait, now
                    raise progress or NotReadyError(
                        "The daemon is still reading its files as they are now."
                    )
                yield None
        except ShardfeedError as error:
            failure = error
        yield Answer(call.ticket, None, failure)

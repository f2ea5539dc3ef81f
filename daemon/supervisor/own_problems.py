"""The problems that belong to the daemon itself and to no job, such as a reload that was refused."""

import logging

from shardfeed.daemon.build.health import Health, JobProblem
from shardfeed.daemon.build.job import JobContext
from shardfeed.daemon.problems import Problem

log = logging.getLogger(__name__)


class OwnProblems:
    """Holds at most one problem for each subject, and logs each when it first appears."""

    def __init__(self, context: JobContext) -> None:
        self._context = context
        self.by_subject: dict[str, Problem] = {}

    def report(self, subject: str, problem: Problem | None) -> None:
        """Set the subject's problem, or clear it with None."""
        if problem is None:
            self.by_subject.pop(subject, None)
            return
        problem = self._context.shortened(problem)
        if self.by_subject.get(subject) != problem:
            self.by_subject[subject] = problem
            log.error("%s", problem)

    def added_to(self, health: Health) -> Health:
        own = [JobProblem("server", problem) for problem in self.by_subject.values()]
        return Health(health.versions, (*own, *health.problems)) if own else health

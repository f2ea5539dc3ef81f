"""What is in service and what is wrong, at one moment. `status`, the events and the log all show this."""

import logging
from dataclasses import dataclass
from typing import NamedTuple

from shardfeed.daemon.build.job import JobContext
from shardfeed.daemon.build.product import Version
from shardfeed.daemon.problems import Problem

log = logging.getLogger(__name__)


class JobProblem(NamedTuple):
    job: str
    problem: Problem


@dataclass(frozen=True)
class Health:
    versions: tuple[Version, ...] = ()
    problems: tuple[JobProblem, ...] = ()

    @classmethod
    def of(cls, context: JobContext) -> "Health":
        """Collect the versions and problems of all the jobs."""
        problems = (
            JobProblem(job.name, context.shortened(problem))
            for job in context.jobs
            for problem in job.problems()
        )
        versions = tuple(version for job in context.jobs for version in job.versions())
        return cls(versions, tuple(dict.fromkeys(problems)))

    def count(self, level: str, job: str | None = None) -> int:
        """Count the problems of this level, in one job or in all."""
        return sum(one.problem.level == level and job in (None, one.job) for one in self.problems)

    def log_new_versions(self, before: "Health") -> None:
        for version in self.versions:
            if version not in before.versions:
                log.info("%s", version)

    def log_new_problems(self, before: "Health") -> None:
        known = set(before.problems)
        for one in self.problems:
            if one not in known:
                level = logging.ERROR if one.problem.level == "error" else logging.WARNING
                log.log(level, "%s", one.problem)


class OwnProblems:
    """The problems that belong to the daemon itself and to no job, such as a reload that was refused.

    Each subject has at most one problem, which is logged when it first appears.
    """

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

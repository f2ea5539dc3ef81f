"""What is in service and what is wrong, at one moment."""

import logging
from dataclasses import dataclass
from typing import NamedTuple

from shardfeed.daemon.build.job import JobContext, Version
from shardfeed.daemon.problems import Problem

log = logging.getLogger(__name__)


class JobProblem(NamedTuple):
    group: str
    problem: Problem


@dataclass(frozen=True)
class Health:
    versions: tuple[Version, ...] = ()
    problems: tuple[JobProblem, ...] = ()

    @classmethod
    def of(cls, context: JobContext) -> "Health":
        problems = (
            JobProblem(job.group, context.shortened(problem))
            for job in context.jobs
            for problem in job.problems()
        )
        versions = tuple(version for job in context.jobs for version in job.versions())
        return cls(versions, tuple(dict.fromkeys(problems)))

    def count(self, level: str, group: str | None = None) -> int:
        """The problems of this level, in one group or in all."""
        return sum(
            one.problem.level == level and group in (None, one.group) for one in self.problems
        )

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

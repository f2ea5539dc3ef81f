"""What clients may ask of the things that a job keeps in service."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import ClassVar, NamedTuple

from shardfeed.daemon.problems import Problem
from shardfeed.protocol.errors import NotReadyError, ShardfeedError


class Version(NamedTuple):
    """A version that is in service, as the log, the events and the metrics describe it."""

    kind: str
    name: str
    version: str
    built: float
    title: str
    """The name as it is written at the start of a sentence."""
    summary: str = ""
    """A few sentences on what this version holds."""

    def __str__(self) -> str:
        return f"{self.title} is at version {self.version}. {self.summary}".rstrip()


class Product(ABC):
    """The newest objects of one kind, such as the BPE table or the calibration sets.

    `name` picks one of several, as a set's name does. It is None if the daemon has only one.
    """

    serves_while_starting: ClassVar[bool] = True
    """Whether clients get the last good object before the job has looked at its inputs."""

    @abstractmethod
    def current(self, name: str | None) -> str | None:
        """Return the key of the newest object, or None if there is none."""

    def explain_absence(self, name: str | None) -> ShardfeedError | None:
        """Say why there is no current object. With None, the job's first problem is given instead."""
        return None

    def explain_lag(self, name: str | None) -> ShardfeedError | None:
        """Say why the current object is not made from today's files and settings, if it is not."""
        return None

    def explain_wait(self) -> NotReadyError | None:
        """Say how far the work on a newer object is, if that goes on after the job has reconciled."""
        return None

    def until_complete(self) -> Iterator[NotReadyError]:
        """Yield what `explain_wait` gives, until the inputs that are there now are in the newest object."""
        return iter(())

    def problems_for(self, name: str | None) -> Iterable[Problem]:
        """Yield the problems that a trainer who reads this object is warned of."""
        return ()

    def facts(self) -> object:
        """Return what streams need to know besides the objects, whose layouts cannot change."""
        return None

    def look_up(self, keys: Iterable[str]) -> dict[str, str]:
        """Return facts by their keys, where there are too many to send them all."""
        return {}

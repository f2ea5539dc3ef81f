"""A set in parts as its job last left it: what is wrong with it, and what it waits for. No I/O."""

from dataclasses import dataclass, field
from pathlib import Path

from shardfeed.daemon.problems import Problem


@dataclass
class SetView:
    name: str
    problems: list[Problem] = field(default_factory=list)
    awaited: list[str] = field(default_factory=list)
    """The files that a part still lacks, or that must be replaced along with its other file."""
    is_landing: bool = False
    """Whether a part is expected to be built with no help from the user."""

    @property
    def errors(self) -> list[Problem]:
        return [problem for problem in self.problems if problem.level == "error"]

    def refusal(self, root: Path) -> str:
        """Return why no new stream may read the set. It must have an error."""
        first, *others = self.errors
        more = f" `shardfeed status` shows {len(others):,} more such errors." if others else ""
        return f"The set {self.name!r} cannot be read whole. {first.named_from(root)}{more}"

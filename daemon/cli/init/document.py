"""The settings that `init` chose, as TOML and as lines for the terminal."""

import textwrap
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from shardfeed.protocol.text import printable

Value = bool | int | str | list[int] | list[str]
_HEADING = "# Written by `shardfeed init`. Every key is optional; see docs/configuration.md."


class Choice(NamedTuple):
    key: str
    """With its section, such as `shards.dtype`."""
    value: Value | None
    """None leaves the default."""
    evidence: str
    is_sure: bool = True

    @property
    def comment(self) -> str:
        return self.evidence if self.is_sure else f"Unsure: {self.evidence}"


def as_toml(choices: Sequence[Choice]) -> str:
    sections: dict[str, list[str]] = {}
    for choice in choices:
        section, _, key = choice.key.partition(".")
        lines = sections.setdefault(section, [f"[{section}]"])
        lines += [f"# {line}" for line in textwrap.wrap(printable(choice.comment), 98)]
        lines.append(f"# {key} =" if choice.value is None else f"{key} = {_toml(choice.value)}")
    return "\n\n".join([_HEADING, *map("\n".join, sections.values())]) + "\n"


def as_lines(choices: Sequence[Choice]) -> Iterator[str]:
    for choice in choices:
        value = "keeps its default" if choice.value is None else f"= {_toml(choice.value)}"
        yield f"{choice.key} {value}"
        yield f"  {choice.comment}"


def _toml(value: Value) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_toml, value))}]"
    if isinstance(value, str):
        if value.isprintable() and "\\" in value and "'" not in value:
            return f"'{value}'"  # a regular expression reads best as it is
        return f'"{"".join(map(_escaped, value))}"'
    return str(value).lower()


def _escaped(char: str) -> str:
    if char in '"\\':
        return f"\\{char}"
    return char if char.isprintable() else f"\\U{ord(char):08X}"

"""The settings that `init` chose, as TOML and as lines for the terminal."""

import json
import textwrap
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from shardfeed.protocol.text import printable

Value = bool | int | str | list[int] | list[str]
_HEADING = (
    "# Written by `shardfeed init`. Every key is optional; see docs/4-reference/configuration.md."
)


class Choice(NamedTuple):
    """What `init` chose for one key, and why."""

    key: str
    """The key with its section, such as `shards.dtype`."""
    value: Value | None
    """The value to write, or None to leave the key at its default."""
    evidence: str
    is_sure: bool = True
    """Whether the evidence settles the key. If not, the user is asked to check it."""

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
    """Return the value as TOML that holds only printable characters."""
    if isinstance(value, str) and value.isprintable() and "\\" in value and "'" not in value:
        return f"'{value}'"  # a regular expression reads best with no escapes
    # JSON spells these values as TOML does, but leaves some control characters unescaped.
    text = json.dumps(value, ensure_ascii=False)
    return "".join(char if char.isprintable() else f"\\U{ord(char):08X}" for char in text)

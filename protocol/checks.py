"""Checks of the arguments that users give. Each raises `UsageError`, and names the argument.

The daemon applies the same checks to what it receives, so both sides have the same limits.
"""

import operator
import re
from collections.abc import Hashable
from numbers import Real
from typing import Any

from shardfeed.protocol.errors import UsageError
from shardfeed.protocol.text import listed

MAX_NAME_LENGTH = 255
# U+DC80 to U+DCFF pass: they stand for the bytes of a file name that is not UTF-8.
_NOT_TEXT = re.compile(r"[\0\ud800-\udc7f\udd00-\udfff]")


def whole_number(name: str, value: Any, low: int, high: int) -> int:
    """Return `value` as an int. numpy's integers are accepted, and bools and floats are not."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise UsageError(f"{name} must be a whole number, not {value!r:.60}.")
    number = operator.index(value)
    if number < low:
        raise UsageError(f"{name} is {number:,}; it must be at least {low:,}.")
    if number > high:
        raise UsageError(f"{name} is {number:,}; the limit is {high:,}.")
    return number


def is_number(value: object) -> bool:
    """Return whether `value` is a real number. numpy's numbers count, and bools do not."""
    return isinstance(value, Real) and not isinstance(value, bool)


def one_of(name: str, value: object, choices: tuple[object, ...]) -> None:
    if not isinstance(value, Hashable) or value not in choices:
        raise UsageError(
            f"{name} is {value!r:.60}. Give one of {listed(list(map(repr, choices)))}."
        )


def short_name(name: str, value: object, longest: int = MAX_NAME_LENGTH) -> str:
    if not isinstance(value, str) or not 0 < len(value) <= longest:
        raise UsageError(
            f"{name} must be a string of 1 to {longest} characters, not {value!r:.60}."
        )
    require_text(name, value)
    return value


def require_text(name: str, value: str) -> None:
    """Refuse characters that can be neither in a file's name nor in a message."""
    if found := _NOT_TEXT.search(value):
        what = "a NUL" if found[0] == "\0" else "a lone surrogate"
        raise UsageError(
            f"{name} is {value!r:.60}, which has {what} at index {found.start()}. Leave that out."
        )

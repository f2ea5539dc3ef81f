"""The manual's programs, for tests to run."""

import re

from tests.support.repository import REPOSITORY


def code_under(page, heading, language="python"):
    """Return the first code block after `heading` in one of the repository's pages."""
    _, text = re.split(rf"\n#+ {re.escape(heading)}\n", (REPOSITORY / page).read_text())
    return re.search(rf"```{language}\n(.*?)```", text, re.DOTALL)[1]


def blocks_of(page):
    """Return each of a page's code blocks: its language, its text, and the file to save it as, if any."""
    pattern = r"(?:Save this as `(\S+)`:\n\n)?```(\w*)\n(.*?)```"
    found = re.findall(pattern, (REPOSITORY / page).read_text(), re.DOTALL)
    return [(language, text, file) for file, language, text in found]

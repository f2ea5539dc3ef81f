"""`shardfeed build`, as a user runs it."""

from tests.support.daemon import shardfeed


def build(root, status=0):
    """What it wrote to standard error, apart from progress."""
    result = shardfeed("build", root)
    assert result.returncode == status, result.stderr
    return "".join(line for line in result.stderr.splitlines(True) if ": working on " not in line)


def mentions(text, *words):
    """Whether one line of `text` has all of `words`."""
    return any(all(word in line for word in words) for line in text.splitlines())

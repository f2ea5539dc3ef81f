"""`shardfeed build`, as a user runs it."""

from tests.support.daemon import notable, shardfeed


def build(root, status=0):
    """What it wrote to standard error, apart from progress and the warning on short shards."""
    result = shardfeed("build", root)
    assert result.returncode == status, result.stderr
    lines = notable(result.stderr.splitlines(True))
    return "".join(line for line in lines if ": working on " not in line)


def mentions(text, *words):
    """Whether one line of `text` has all of `words`."""
    return any(all(word in line for word in words) for line in text.splitlines())

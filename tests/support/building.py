"""`shardfeed build`, as a user runs it."""

from tests.support.daemon import notable, shardfeed


def build(root, status=0):
    """Return the command's standard error, without progress lines and warnings about short shards."""
    result = shardfeed("build", root)
    assert result.returncode == status, result.stderr
    lines = notable(result.stderr.splitlines(True))
    return "".join(line for line in lines if ": working on " not in line)


def mentions(text, *words):
    """Return whether one line of `text` has all of `words`."""
    return any(all(word in line for word in words) for line in text.splitlines())

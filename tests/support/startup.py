"""Running a test's code in each of a daemon's processes."""

import os

from tests.support.repository import REPOSITORY


def with_code(folder, code):
    """An environment in which every Python process first runs `code`. It may import from `tests`."""
    folder.mkdir()
    (folder / "sitecustomize.py").write_text(code)
    return {**os.environ, "PYTHONPATH": os.pathsep.join([str(folder), str(REPOSITORY)])}

from contextlib import ExitStack

import pytest

from tests.compatibility.roots import fill, new_root
from tests.compatibility.running import ask, serving
from tests.support.released import CURRENT, ReleaseMissingError, install_release


@pytest.fixture
def root(tmp_path):
    return new_root(tmp_path / "data")


@pytest.fixture(scope="package")
def sides(tmp_path_factory):
    """The two installations, by name."""
    try:
        return {"old": install_release(tmp_path_factory.mktemp("release")), "new": CURRENT}
    except ReleaseMissingError as reason:
        pytest.skip(str(reason))


@pytest.fixture(scope="package")
def offered(sides):
    """The release's commands with their flags, and its config keys with their defaults."""
    return ask(sides["old"], "offered")


@pytest.fixture(scope="package")
def daemons(sides, tmp_path_factory):
    """A daemon of each side, on roots with the same files. Tests leave those files alone."""
    with ExitStack() as stack:
        started = {}
        for name, side in sides.items():
            root = fill(new_root(tmp_path_factory.mktemp(name)))
            root.land("tokenized/short.bin", b"odd")
            root.calibration("bad")
            root.land("bad_tokenize.txt", b"2 30\n")
            started[name] = stack.enter_context(serving(side, root))
        yield started

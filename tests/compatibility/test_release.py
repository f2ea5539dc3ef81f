"""The old side is really the release, or every other test here would pass for nothing."""

import os

import pytest

from tests.compatibility.roots import fill
from tests.compatibility.running import serving
from tests.support import released

pytestmark = pytest.mark.slow


def test_no_process_of_the_release_imports_a_checkout_on_the_path(sides, root, tmp_path):
    (tmp_path / "shardfeed").mkdir()
    (tmp_path / "shardfeed/__init__.py").write_text("raise RuntimeError('this is the checkout')")
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    with serving(sides["old"], fill(root, tokenizer=False), env=environment) as daemon:
        assert next(daemon.client.validation(8, 2))["tokens"].shape == (2, 9)
        roles = {worker["role"] for worker in daemon.status()["workers"]}
        assert roles == {"builder", "feeder", "watcher"}


@pytest.mark.usefixtures("sides")
@pytest.mark.parametrize("lacking", ["commit", "clone", "git"])
def test_a_missing_release_says_why(lacking, tmp_path, monkeypatch):
    if lacking == "commit":
        monkeypatch.setattr(released, "COMMIT", "1" * 40)
    elif lacking == "clone":
        monkeypatch.setenv("GIT_DIR", str(tmp_path))
    else:
        monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(released.ReleaseMissingError, match=lacking):
        released.install_release(tmp_path / "release")

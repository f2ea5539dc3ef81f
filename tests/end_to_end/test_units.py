import shutil
import subprocess
import sys

import pytest

from tests.support.repository import REPOSITORY

UNITS = REPOSITORY / "systemd"


def settings(name):
    return [line for line in (UNITS / name).read_text().splitlines() if not line.startswith("#")]


def test_the_template_differs_only_in_its_root():
    template = [line.replace("%f", "/data") for line in settings("shardfeed@.service")]
    assert template == settings("shardfeed.service")


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="systemd-analyze is not installed")
@pytest.mark.parametrize(
    ("name", "instance"),
    [
        ("shardfeed.service", "shardfeed.service"),
        ("shardfeed@.service", "shardfeed@mnt-corpus.service"),
    ],
)
@pytest.mark.parametrize(
    "check", [["verify", "--recursive-errors=no"], ["security", "--offline=yes", "--threshold=20"]]
)
def test_systemd_accepts_the_unit(tmp_path, name, instance, check):
    unit = (UNITS / name).read_text().replace("/opt/shardfeed/bin/shardfeed", sys.executable)
    (tmp_path / instance).write_text(unit)
    result = subprocess.run(
        ["systemd-analyze", *check, tmp_path / instance], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr

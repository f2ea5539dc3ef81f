"""The released commit, installed from this repository's history into an environment of its own."""

import io
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

COMMIT = "fae7718e920214572e9e95e197e65b6b052773d3"
REPOSITORY = Path(__file__).resolve().parents[2]


class ReleaseMissingError(Exception):
    """The released commit cannot be had here. The message says why."""


class Installation(NamedTuple):
    python: str

    @property
    def command(self):
        """The `shardfeed` command, as `Daemon` takes it."""
        return [self.python, "-P", "-m", "shardfeed.daemon"]


CURRENT = Installation(sys.executable)


def install_release(folder):
    """Make a virtual environment in `folder`. It borrows this one's dependencies: no download."""
    folder = Path(folder).resolve()
    code = folder / "released"
    _export(code / "shardfeed")
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))
    borrowed = [path for path in sys.path if Path(path).name in ("site-packages", "dist-packages")]
    # The released code goes ahead of $PYTHONPATH, which a daemon's workers inherit.
    lines = [f"import sys; sys.path.insert(0, {str(code)!a})", *borrowed]
    (packages / "released.pth").write_text("\n".join(lines) + "\n")

    release = Installation(str(folder / "bin" / "python"))
    probe = [release.python, "-P", "-c", "import shardfeed; print(shardfeed.__file__)"]
    found = subprocess.check_output(probe, text=True).strip()
    if not Path(found).is_relative_to(code):
        raise RuntimeError(f"The released environment imports {found}.")
    return release


def _export(package):
    """Lay the commit out as its wheel is."""
    try:
        _git("cat-file", "-e", f"{COMMIT}^{{commit}}")
    except FileNotFoundError:
        raise ReleaseMissingError("git is not installed") from None
    except subprocess.CalledProcessError as failure:
        said = failure.stderr.decode(errors="replace").strip().partition("\n")[0]
        raise ReleaseMissingError(
            f"{REPOSITORY} is not a clone with the released commit {COMMIT[:7]} ({said})"
        ) from None
    with TemporaryDirectory() as tree:
        zipfile.ZipFile(io.BytesIO(_git("archive", "--format=zip", COMMIT))).extractall(tree)
        for name in ("clients", "daemon", "protocol"):
            shutil.copytree(Path(tree, name), package / name)
        shutil.copy(Path(tree, ".pkg/shardfeed/__init__.py"), package)


def _git(*arguments):
    return subprocess.run(
        ["git", *arguments], cwd=REPOSITORY, capture_output=True, check=True
    ).stdout

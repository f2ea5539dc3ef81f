"""`shardfeed c-source`, which writes out the C reader of the encoder file."""

from importlib import resources
from pathlib import Path

from shardfeed.daemon.problems import InputError
from shardfeed.protocol.files import written_whole

_NAMES = "shardfeed_bpe.h", "shardfeed_bpe.c"


def write_c_source(folder: Path) -> list[Path]:
    """Write the two files, replacing any earlier copies, and return their paths. The folder is made."""
    if folder.exists() and not folder.is_dir():
        raise InputError(folder, "it is not a folder", "Give the folder to write the two files in")
    folder.mkdir(parents=True, exist_ok=True)
    for name in _NAMES:
        with written_whole(folder / name, durable=False) as file:
            file.write((resources.files("shardfeed.clients") / "c" / name).read_bytes())
    return [folder / name for name in _NAMES]

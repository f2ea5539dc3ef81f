"""The builder tasks that find out what a set's files hold, at far less cost than compiling them."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from shardfeed.daemon.file_io import digest_of_file, unchanged
from shardfeed.daemon.jobs.calibration.embeddings import open_embeddings
from shardfeed.daemon.jobs.calibration.names import set_files
from shardfeed.daemon.jobs.calibration.text import read_blocks
from shardfeed.daemon.problems import InputError, Problem
from shardfeed.daemon.workers.heartbeat import Progress
from shardfeed.protocol.files import Stamp


@dataclass(frozen=True)
class Contents:
    stamps: tuple[Stamp, ...]
    digests: tuple[str, ...]
    """Both are in the order of `set_files`. A file that is plainly bad has the digest ""."""
    folder_inode: int
    fault: Problem | None = None
    """What is wrong with the first such file."""


def read_contents(
    progress: Progress, folder: Path, name: str, stamps: tuple[Stamp, ...]
) -> Contents:
    paths = [folder / file for file in set_files(name)]
    readers: list[Callable[[Path, Progress], str]] = [_of_text, _of_archive, _of_archive]
    digests, faults = [], []
    progress.begin_reading(f"set {name}")
    with unchanged(dict(zip(paths, stamps, strict=True))):
        for path, read_digest in zip(paths, readers, strict=True):
            try:
                digests.append(read_digest(path, progress))
            except InputError as failure:
                digests.append("")
                faults.append(failure.problem)
        return Contents(stamps, tuple(digests), folder.stat().st_ino, next(iter(faults), None))


def _of_text(path: Path, progress: Progress) -> str:
    with closing(read_blocks(path, lambda _: None)) as blocks:
        next(blocks, None)  # a file that holds no ids at all shows it at its start
    return digest_of_file(path, lambda _: progress.tick())


def _of_archive(path: Path, _: Progress) -> str:
    with open_embeddings(path) as embeddings:
        return embeddings.checksum

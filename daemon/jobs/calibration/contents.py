"""The builder's task that finds out what a set's files hold, at far less cost than compiling them."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from shardfeed.daemon.file_io import digest_of_file, unchanged
from shardfeed.daemon.jobs.calibration.embeddings import open_embeddings
from shardfeed.daemon.jobs.calibration.names import set_files
from shardfeed.daemon.jobs.calibration.token_file import read_blocks
from shardfeed.daemon.problems import InputError, Problem
from shardfeed.daemon.workers.heartbeat import Progress
from shardfeed.protocol.files import Stamp


@dataclass(frozen=True)
class SetContents:
    stamps: tuple[Stamp, ...]
    digests: tuple[str, ...]
    """The digest of each file, or "" for a plainly bad one. Like `stamps`, in the order of `set_files`."""
    folder_inode: int
    """The inode of the files' folder, by which a copy of the whole folder is recognised."""
    fault: Problem | None = None
    """What is wrong with the first file that is plainly bad."""


def read_contents(
    progress: Progress, folder: Path, name: str, stamps: tuple[Stamp, ...]
) -> SetContents:
    paths = [folder / file for file in set_files(name)]
    readers: list[Callable[[Path, Progress], str]] = [
        _digest_of_tokens,
        _digest_of_archive,
        _digest_of_archive,
    ]
    digests, faults = [], []
    progress.begin_reading(f"set {name}")
    with unchanged(dict(zip(paths, stamps, strict=True))):
        for path, read_digest in zip(paths, readers, strict=True):
            try:
                digests.append(read_digest(path, progress))
            except InputError as failure:
                digests.append("")
                faults.append(failure.problem)
        return SetContents(stamps, tuple(digests), folder.stat().st_ino, next(iter(faults), None))


def _digest_of_tokens(path: Path, progress: Progress) -> str:
    with closing(read_blocks(path, lambda _: None)) as blocks:
        next(blocks, None)  # a file that holds no ids at all shows it at its start
    return digest_of_file(path, lambda _: progress.tick())


def _digest_of_archive(path: Path, _: Progress) -> str:
    with open_embeddings(path) as embeddings:
        return embeddings.checksum

"""The limits on a record and on what a file unpacks to, and the size of the pieces that are read."""

from pathlib import Path

from shardfeed.daemon.problems import InputError

MAX_RECORD_CHARACTERS = 1 << 24
MAX_UNPACKED_RATIO, ALWAYS_UNPACKED_BYTES = 200, 256 << 20
PIECE_BYTES, PIECE_RECORDS = 1 << 21, 1 << 13


def record_too_long(path: Path, place: str) -> InputError:
    return InputError(
        path,
        f"the record passes the limit of {MAX_RECORD_CHARACTERS:,} characters",
        "Split it into documents, and write each as one line of a .jsonl file",
        place,
    )


def require_unpackable(path: Path, size: int, unpacked: int) -> None:
    """Reject a file of `size` bytes that has unpacked to far more than text does."""
    if unpacked > max(ALWAYS_UNPACKED_BYTES, MAX_UNPACKED_RATIO * size):
        raise InputError(
            path,
            f"it unpacks past the limit, which is {MAX_UNPACKED_RATIO} times its size, or "
            f"{ALWAYS_UNPACKED_BYTES >> 20} MiB if that is more",
            "If so much repeated data is meant, save it without compression",
        )


def damaged(path: Path, failure: Exception) -> InputError:
    why = str(failure).partition("\n")[0][:200].rstrip(". ")
    remedy = "Finish or repeat the copy, and check that its name has the right ending"
    return InputError(path, f"it is cut short or damaged ({why})", remedy)

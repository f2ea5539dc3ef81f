"""The tokenizer's source: which files are its own, how they are read, and whether they are of BPE.

Only an `hf:` source uses the network. A tokenizer of another kind, such as WordPiece or Unigram, gives no
table, and that is no fault.
"""

import fnmatch
import os
from pathlib import Path
from typing import Any

from shardfeed.daemon.file_io import open_text
from shardfeed.daemon.problems import InputError, PathLike, TransientError, warning

MAX_SOURCE_BYTES = 1 << 28
TOKENIZER_JSON, SENTENCEPIECE_MODEL = "tokenizer.json", "tokenizer.model"
LONE_FILES = {".json": TOKENIZER_JSON, ".model": SENTENCEPIECE_MODEL}
"""The name under which a source that is a single file is loaded, by the file's suffix."""
_PATTERNS = ("*.json", "*.txt", "*.model", "*.tiktoken", "*.bpe", "*.codes", "*.jinja")


def is_tokenizer_file(name: str) -> bool:
    """Return whether to read this file. The source may be a model's folder, with large weights."""
    return name[:1] != "." and any(fnmatch.fnmatchcase(name.lower(), p) for p in _PATTERNS)


def download(source: str, repository: str) -> Path:
    """Download the tokenizer into the hub's cache, and return its folder. Offline, the cache serves."""
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    os.environ["HF_HUB_VERBOSITY"] = "error"
    from huggingface_hub import snapshot_download

    name, _, revision = repository.partition("@")
    try:
        return Path(
            snapshot_download(
                name,
                revision=revision or None,
                allow_patterns=list(_PATTERNS),
                ignore_patterns="*/*",
            )
        )
    except Exception as failure:  # the hub's errors share no base class
        raise TransientError(
            source,
            f"it cannot be downloaded ({first_line(failure)})",
            "Check the name, the network and HF_TOKEN, or save the tokenizer in a folder",
            "bpe.source",
        ) from None


def read_files(location: Path) -> dict[str, bytes]:
    """Return the tokenizer's files by name. Text is recoded as plain UTF-8, as transformers requires."""
    if location.is_file():
        paths = {LONE_FILES.get(location.suffix.lower(), TOKENIZER_JSON): location}
    else:
        paths = {
            p.name: p
            for p in sorted(location.iterdir())
            if is_tokenizer_file(p.name) and p.is_file()
        }
    if sum(path.stat().st_size for path in paths.values()) > MAX_SOURCE_BYTES:
        cause = f"its files pass the limit of {MAX_SOURCE_BYTES >> 20} MiB for a tokenizer"
        raise InputError(location, cause, "Keep the tokenizer in a folder of its own")
    return {name: _as_utf8(path) for name, path in paths.items()}


def _as_utf8(path: Path) -> bytes:
    with open(path, "rb") as file:
        if path.suffix.lower() not in (".json", ".txt", ".jinja"):
            return file.read()
        # A stray file that is not text must not fail the rest, and one that matters fails to load.
        return open_text(file, errors="backslashreplace", newline="").read().encode()


def first_line(failure: BaseException) -> str:
    """Return the start of an exception's message, for quoting in a problem."""
    return (str(failure).strip() or type(failure).__name__).splitlines()[0][:200].rstrip(".: ")


class NotBpeError(InputError):
    """The tokenizer is sound, but of another kind. Its problem is therefore only a warning."""

    @classmethod
    def of(cls, source: PathLike, kind: str) -> "NotBpeError":
        cause = f"it is {kind}, not BPE, so it gives no table and no encoder file"
        remedy = (
            "It still tokenizes the root's text. If there is none, set bpe.source to a BPE tokenizer, "
            "or to false if you need neither"
        )
        failure = cls(source, cause, remedy)
        failure.problem = warning(source, cause, remedy)
        return failure


def tokenizer_of_other_kind(files: dict[str, bytes]) -> Any:
    """Return the `tokenizers.Tokenizer` of a tokenizer.json whose model is not BPE, or else None."""
    from tokenizers import Tokenizer, models

    try:
        tokenizer = Tokenizer.from_buffer(files[TOKENIZER_JSON])
    except (KeyError, ValueError):  # `load_tokenizer` will say what is wrong
        return None
    return None if isinstance(tokenizer.model, models.BPE) else tokenizer

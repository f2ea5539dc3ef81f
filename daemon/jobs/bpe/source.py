"""Finding and reading the tokenizer's files, in a builder. Only an `hf:` source uses the network."""

import fnmatch
import os
from pathlib import Path

from shardfeed.daemon.file_io import open_text
from shardfeed.daemon.problems import InputError, TransientError

MAX_SOURCE_BYTES = 1 << 28
TOKENIZER_JSON, SENTENCEPIECE_MODEL = "tokenizer.json", "tokenizer.model"
LONE_FILES = {".json": TOKENIZER_JSON, ".model": SENTENCEPIECE_MODEL}
"""By its ending, what a source that is one file stands for."""
_PATTERNS = ("*.json", "*.txt", "*.model", "*.tiktoken", "*.bpe", "*.codes")


def is_tokenizer_file(name: str) -> bool:
    """A model's folder may be the source, and its weights are not worth reading."""
    return name[:1] != "." and any(fnmatch.fnmatchcase(name.lower(), p) for p in _PATTERNS)


def download(source: str, repository: str) -> Path:
    """The hub's tokenizer files, in its cache. Offline, the cached ones do."""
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
    """The tokenizer's files by name. Text comes as plain UTF-8, since transformers takes no other."""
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
        if path.suffix.lower() not in (".json", ".txt"):
            return file.read()
        # A stray file that is not text must not fail the rest, and one that matters fails to load.
        return open_text(file, errors="backslashreplace", newline="").read().encode()


def first_line(failure: BaseException) -> str:
    return (str(failure).strip() or type(failure).__name__).splitlines()[0][:200].rstrip(".: ")

"""Tokenizers that are not BPE, such as WordPiece and Unigram. They give no table, which is no fault."""

from typing import Any

from shardfeed.daemon.jobs.bpe.source import TOKENIZER_JSON
from shardfeed.daemon.problems import InputError, PathLike, warning


class NotBpeError(InputError):
    """The tokenizer is sound, but of another kind. Its problem is therefore only a warning."""

    @classmethod
    def of(cls, source: PathLike, kind: str) -> "NotBpeError":
        cause = f"it is {kind}, not BPE, so it gives no table and no encoder file"
        remedy = "Set bpe.source to a BPE tokenizer, or to false if you need neither"
        failure = cls(source, cause, remedy)
        failure.problem = warning(source, cause, remedy)
        return failure


def tokenizer_of_other_kind(files: dict[str, bytes]) -> Any:
    """The `tokenizers.Tokenizer` of a tokenizer.json whose model is not BPE, or else None."""
    from tokenizers import Tokenizer, models

    try:
        tokenizer = Tokenizer.from_buffer(files[TOKENIZER_JSON])
    except (KeyError, ValueError):  # `load_tokenizer` will say what is wrong
        return None
    return None if isinstance(tokenizer.model, models.BPE) else tokenizer

"""A tokenizer as the table's export loaded it, stored beside the table.

The encoder file is compiled from this. So it is of the table's own tokenizer, whatever has become
of the files since, and its builder need not import transformers.
"""

import functools
import json
from dataclasses import dataclass, fields
from typing import Any

from shardfeed.daemon.jobs.bpe.spelling import components
from shardfeed.protocol.objects import digest_of

ROLES = {"normalizer": "normalizer", "pre_tokenizer": "pre-tokenizer", "decoder": "decoder"}
"""The keys of tokenizer.json that hold steps, and the word for each."""


@dataclass(frozen=True)
class Pipeline:
    description: dict[str, Any]
    """As a tokenizer.json, with nothing that adds to a text's ids or cuts them short."""
    bos: int | None = None
    eos: int | None = None
    splits_special: bool = False
    """Whether special tokens in a text are always plain text."""
    shares_ids: bool = False
    """Whether some tokens have one id. `description` then has only one of them."""
    saved: dict[str, Any] | None = None
    """The tokenizer.json that was loaded, if any, without its tokens and merges."""

    @classmethod
    def of(cls, backend: Any, **more: Any) -> "Pipeline":
        """`backend` is a `tokenizers.Tokenizer`."""
        unused = dict.fromkeys(("truncation", "padding", "post_processor"))
        description = json.loads(backend.to_str()) | unused
        size = backend.get_vocab_size(with_added_tokens=False)
        return cls(
            description,
            splits_special=backend.encode_special_tokens,
            shares_ids=len(description["model"]["vocab"]) < size,
            **more,
        )

    @classmethod
    def unpack(cls, data: bytes) -> "Pipeline":
        return cls(**json.loads(data))

    def pack(self) -> bytes:
        plain = {field.name: getattr(self, field.name) for field in fields(self)}
        return json.dumps(plain, separators=(",", ":")).encode()

    @property
    def version(self) -> str:
        return digest_of(self.pack())

    @functools.cached_property
    def tokenizer(self) -> Any:
        from tokenizers import Tokenizer

        tokenizer = Tokenizer.from_str(json.dumps(self.description))
        tokenizer.encode_special_tokens = self.splits_special
        return tokenizer


def step_names(description: dict[str, Any]) -> dict[str, list[str]]:
    """By role, such as "pre-tokenizer"."""
    return {
        role: [part["type"] for part in components(description.get(key))]
        for key, role in ROLES.items()
    }

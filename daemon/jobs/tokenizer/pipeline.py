"""The pipeline: a tokenizer as the table's export loaded it, which is stored beside the table.

The encoder file is compiled from the pipeline. So that file is of the table's own tokenizer, whatever has
become of the tokenizer's files since, and its builder need not import transformers.
"""

import functools
import json
from dataclasses import dataclass, field, fields
from typing import Any

from shardfeed.protocol.objects import digest_of

STEP_ROLES = {"normalizer": "normalizer", "pre_tokenizer": "pre-tokenizer", "decoder": "decoder"}
"""The keys of tokenizer.json that hold steps, and what messages call each."""


@dataclass(frozen=True)
class Pipeline:
    description: dict[str, Any]
    """A parsed tokenizer.json, with nothing that adds to a text's ids or cuts them short."""
    bos: int | None = None
    eos: int | None = None
    splits_special: bool = False
    """Whether special tokens in a text are always plain text."""
    shares_ids: bool = False
    """Whether several tokens share an id. `description` then has only one of them."""
    alteration: str = ""
    """How the ids of transformers differ from these, if they do. See alterations.py."""
    stored: bytes | None = field(default=None, compare=False, repr=False)
    """The bytes that this was unpacked from. They decide `version`, whichever release wrote them."""

    @classmethod
    def of(cls, backend: Any, **more: Any) -> "Pipeline":
        """Return the pipeline of a `tokenizers.Tokenizer`. `more` gives other fields."""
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
        plain = json.loads(data)
        # Release 0.1 stored the steps of the tokenizer_class, and those of the file beside them.
        if saved := plain.pop("saved", None):
            plain["description"] = _with_saved_steps(plain["description"], saved)
        return cls(**plain, stored=data)

    def pack(self) -> bytes:
        plain = {one.name: getattr(self, one.name) for one in fields(self) if one.compare}
        return self.stored or json.dumps(plain, separators=(",", ":")).encode()

    @property
    def version(self) -> str:
        return digest_of(self.pack())

    @functools.cached_property
    def tokenizer(self) -> Any:
        """The `tokenizers.Tokenizer` that the description stands for."""
        from tokenizers import Tokenizer

        tokenizer = Tokenizer.from_str(json.dumps(self.description))
        tokenizer.encode_special_tokens = self.splits_special
        return tokenizer

    def ids_of(self, text: str) -> list[int] | None:
        """Return the ids that tokenizers gives to the text, or None if that library fails.

        It fails where two added tokens strip the same spaces.
        """
        try:
            return list(self.tokenizer.encode(text, add_special_tokens=False).ids)
        except BaseException as failure:
            # tokenizers raises a bare Exception, or a panic whose class cannot be imported.
            if type(failure).__name__ not in ("Exception", "PanicException"):
                raise
            return None


def _with_saved_steps(description: dict[str, Any], saved: dict[str, Any]) -> dict[str, Any]:
    """Return the description with the steps and the model's options of `saved`.

    `saved` is a tokenizer.json without its tokens. The library fills in what it leaves out.
    """
    from tokenizers import Tokenizer

    tokens = {key: description["model"][key] for key in ("vocab", "merges")}
    whole = description | saved | {"model": saved["model"] | tokens}
    return dict(json.loads(Tokenizer.from_str(json.dumps(whole)).to_str()))


def step_names(description: dict[str, Any]) -> dict[str, list[str]]:
    """Return the types of the steps under each role, such as "pre-tokenizer"."""
    return {
        role: [part["type"] for part in flat_steps(description.get(key))]
        for key, role in STEP_ROLES.items()
    }


def flat_steps(part: Any) -> list[dict[str, Any]]:
    """Return the steps of a normalizer, pre-tokenizer or decoder, with each `Sequence` opened."""
    if not isinstance(part, dict):
        return []
    if part.get("type") != "Sequence":
        return [part]
    inner = part.get("normalizers") or part.get("pretokenizers") or part.get("decoders") or []
    return [leaf for child in inner for leaf in flat_steps(child)]

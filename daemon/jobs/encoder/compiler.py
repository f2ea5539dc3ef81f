"""The compiler, which puts an encoder file together from a pipeline."""

import json
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from shardfeed.daemon.jobs.encoder.decoder import compile_decoder
from shardfeed.daemon.jobs.encoder.layout import (
    MASK,
    NO_ID,
    TOKEN_IS_MISSING,
    TOKEN_IS_SPECIAL,
    U32,
    CannotHoldError,
    EncoderFile,
    StringPool,
)
from shardfeed.daemon.jobs.encoder.model import ModelCompiler
from shardfeed.daemon.jobs.encoder.steps import compile_steps, is_byte_level
from shardfeed.daemon.jobs.tokenizer.pipeline import Pipeline, step_names


@dataclass(frozen=True)
class About:
    """The file's field `about`: what the file was made from, and by what."""

    pipeline: str
    """The version of the `Pipeline` that the file was compiled from."""
    tokenizers: str
    """The release of the tokenizers library, whose Unicode data the file holds."""
    steps: dict[str, list[str]]
    """The names of the steps in tokenizer.json, by role."""

    @classmethod
    def of(cls, file: EncoderFile) -> "About":
        """Parse the file's `about`. Raises ValueError if it cannot be read."""
        try:
            said = json.loads(file.about)
            by_role = {role: [*map(str, names)] for role, names in said["steps"].items()}
            return cls(str(said["pipeline"]), str(said["tokenizers"]), by_role)
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            raise ValueError("what it says about itself cannot be read") from None


def compile_encoder(pipeline: Pipeline, tick: Callable[[], None] = lambda: None) -> EncoderFile:
    """Compile the pipeline, or raise CannotHoldError. `tick` is called as a sign of life."""
    import tokenizers

    if pipeline.shares_ids:
        raise CannotHoldError("its vocabulary, in which two tokens have one id")
    description, strings = pipeline.description, StringPool()
    model = ModelCompiler(description["model"], is_byte_level(description))
    spellings = _spellings(pipeline)
    decoder = compile_decoder(description["decoder"], [token or "" for token in spellings])
    tick()
    all_steps = compile_steps(pipeline)
    tick()
    flags = _token_flags(description, spellings)
    tokens = np.array(strings.add_all(decoder.tokens), np.uint32) | flags
    first_tokens = tokens[:0]
    if decoder.first_tokens != decoder.tokens:
        first_tokens = np.array(strings.add_all(decoder.first_tokens), np.uint32) | flags
    compiled = model.compile(strings)
    about = About(pipeline.version, tokenizers.__version__, step_names(description))
    return EncoderFile(
        about=json.dumps(asdict(about)).encode(),
        strings=bytes(strings.data),
        tokens=tokens,
        first_tokens=first_tokens,
        strip=decoder.strip,
        bos=NO_ID if pipeline.bos is None else pipeline.bos,
        eos=NO_ID if pipeline.eos is None else pipeline.eos,
        model=compiled,
        steps=all_steps,
    )


def _spellings(pipeline: Pipeline) -> list[str | None]:
    """Return each id's token as the library hands it to the decoder. An added token may be normalised."""
    description = pipeline.description
    ids = [*description["model"]["vocab"].values(), *(t["id"] for t in description["added_tokens"])]
    if max(ids) >= MASK:
        raise CannotHoldError(f"its ids, which pass the limit of {MASK - 1:,}")
    return [pipeline.tokenizer.id_to_token(id_) for id_ in range(max(ids) + 1)]


def _token_flags(description: dict[str, Any], spellings: list[str | None]) -> U32:
    """Return the flag bits of each entry of the file's `tokens`."""
    # The library tells a special token by its spelling, and not by its id.
    special = {token["content"] for token in description["added_tokens"] if token["special"]}
    flags = [
        TOKEN_IS_MISSING if token is None else TOKEN_IS_SPECIAL * (token in special)
        for token in spellings
    ]
    return np.array([*flags, 0], np.uint32)

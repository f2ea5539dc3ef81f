"""From a loaded tokenizer to its encoder file."""

import json
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from shardfeed.daemon.jobs.bpe.pipeline import Pipeline, step_names
from shardfeed.daemon.jobs.encoder import steps
from shardfeed.daemon.jobs.encoder.added_tokens import added_steps
from shardfeed.daemon.jobs.encoder.decoding import decoding_of
from shardfeed.daemon.jobs.encoder.layout import (
    MASK,
    MAX_STEPS,
    NO_ID,
    TOKEN_IS_MISSING,
    TOKEN_IS_SPECIAL,
    U32,
    CannotHoldError,
    EncoderFile,
    Normalize,
    Prepend,
    Step,
    When,
)
from shardfeed.daemon.jobs.encoder.model import ModelCompiler
from shardfeed.daemon.jobs.encoder.strings import Strings


@dataclass(frozen=True)
class About:
    """What a file says about itself."""

    pipeline: str
    """The version of the `Pipeline` that it was compiled from."""
    tokenizers: str
    """The release of the library whose Unicode data it holds."""
    steps: dict[str, list[str]]

    @classmethod
    def of(cls, file: EncoderFile) -> "About":
        """Raises ValueError."""
        try:
            said = json.loads(file.about)
            by_role = {role: [*map(str, names)] for role, names in said["steps"].items()}
            return cls(str(said["pipeline"]), str(said["tokenizers"]), by_role)
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            raise ValueError("what it says about itself cannot be read") from None


def compile_encoder(pipeline: Pipeline, tick: Callable[[], None] = lambda: None) -> EncoderFile:
    """Raises CannotHoldError. `tick` is called as a sign of life."""
    import tokenizers

    if pipeline.shares_ids:
        raise CannotHoldError("its vocabulary, in which two tokens have one id")
    description, strings = pipeline.description, Strings()
    model = ModelCompiler(description["model"], steps.is_byte_level(description))
    spellings = _spellings(pipeline)
    decoding = decoding_of(description["decoder"], [token or "" for token in spellings])
    tick()
    all_steps = _steps(pipeline)
    tick()
    flags = _token_flags(description, spellings)
    tokens = np.array(strings.add_series(decoding.tokens), np.uint32) | flags
    first_tokens = tokens[:0]
    if decoding.first_tokens != decoding.tokens:
        first_tokens = np.array(strings.add_series(decoding.first_tokens), np.uint32) | flags
    compiled = model.compile(strings)
    about = About(pipeline.version, tokenizers.__version__, step_names(description))
    return EncoderFile(
        about=json.dumps(asdict(about)).encode(),
        strings=bytes(strings.data),
        tokens=tokens,
        first_tokens=first_tokens,
        strip=decoding.strip,
        bos=NO_ID if pipeline.bos is None else pipeline.bos,
        eos=NO_ID if pipeline.eos is None else pipeline.eos,
        model=compiled,
        steps=all_steps,
    )


def _steps(pipeline: Pipeline) -> tuple[Step, ...]:
    description, splits_special = pipeline.description, pipeline.splits_special
    raw = [token for token in description["added_tokens"] if not token["normalized"]]
    normalized = [token for token in description["added_tokens"] if token["normalized"]]
    normalizing = steps.normalizer_steps(description)
    pre_tokenizing = steps.pre_tokenizer_steps(description)
    if any(isinstance(s, Prepend) and s.when == When.IF_LACKING_AT_START for s in pre_tokenizing):
        _require_whole_characters(normalized, normalizing, pipeline.tokenizer.normalizer)
    all_steps = (
        *added_steps(raw, None, splits_special),
        *normalizing,
        *added_steps(normalized, pipeline.tokenizer.normalizer, splits_special),
        *pre_tokenizing,
    )
    if len(all_steps) > MAX_STEPS:
        raise CannotHoldError(f"its {len(all_steps)} steps, since the limit is {MAX_STEPS}")
    return all_steps


def _require_whole_characters(
    tokens: list[dict[str, Any]], normalizing: list[Step], normalizer: Any
) -> None:
    """The library would take the rest of a text's first character for the text's start."""
    if normalizer is None:
        return
    forms = [step for step in normalizing if isinstance(step, Normalize)]
    characters = {chr(triple >> 42) for step in forms for triple in step.parts.tolist()}
    normal = map(normalizer.normalize_str, characters)
    starts = {text[:stop] for text in normal for stop in range(1, len(text))}
    for token in tokens:
        if normalizer.normalize_str(token["content"]) in starts:
            raise CannotHoldError(
                f"its added token {token['content']!r:.80}, which is the start of a character that "
                'NFC takes apart, with a Metaspace whose prepend_scheme is "first"'
            )


def _spellings(pipeline: Pipeline) -> list[str | None]:
    """By id, what the library hands to the decoder. For an added token, that may be normalised."""
    description = pipeline.description
    ids = [*description["model"]["vocab"].values(), *(t["id"] for t in description["added_tokens"])]
    if max(ids) >= MASK:
        raise CannotHoldError(f"its ids, which pass the limit of {MASK - 1:,}")
    return [pipeline.tokenizer.id_to_token(id_) for id_ in range(max(ids) + 1)]


def _token_flags(description: dict[str, Any], spellings: list[str | None]) -> U32:
    # The library tells a special token by its spelling, and not by its id.
    special = {token["content"] for token in description["added_tokens"] if token["special"]}
    flags = [
        TOKEN_IS_MISSING if token is None else TOKEN_IS_SPECIAL * (token in special)
        for token in spellings
    ]
    return np.array([*flags, 0], np.uint32)

"""Texts to ids. No special token is added, and the spelling of one stays text.

The library tokenizers defines the ids. If the extra `fast` is installed and can load the tokenizer, its
encoder does the work instead, while samples of each file are compared between the two.
"""

import functools
import json
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from shardfeed.daemon.jobs.tokenizer.pipeline import Pipeline
from shardfeed.daemon.jobs.tokenizer.sample_texts import VARIED_TEXT
from shardfeed.protocol.streams.shuffle import Ints

T = TypeVar("T")
_SAMPLE_CHARACTERS, _FIRST_SAMPLES, _LATER_SAMPLES = 2048, 16, 2
_HIDDEN = "\ufdd0hidden\ufdd0"
"""A prefix that no text has. Unicode keeps U+FDD0 for a program's own use."""


class Encoded(NamedTuple):
    """Several texts' ids, end to end."""

    ids: NDArray[np.uint32]
    lengths: Ints

    @classmethod
    def of(cls, lists: Sequence[Sequence[int]]) -> "Encoded":
        lengths = np.array(list(map(len, lists)), np.int64)
        return cls(np.fromiter(chain.from_iterable(lists), np.uint32, lengths.sum()), lengths)


Encode = Callable[[list[str]], Encoded]


class _FastEncoderError(Exception):
    """The fast encoder failed, or gave other ids than tokenizers."""


def backend_of(description: dict[str, Any]) -> Any:
    """Return a `tokenizers.Tokenizer` that uses every core, and gives the same ids at every call."""
    from tokenizers import Tokenizer

    os.environ["TOKENIZERS_PARALLELISM"] = "true"
    model = description["model"] | ({"dropout": None} if "dropout" in description["model"] else {})
    return Tokenizer.from_str(json.dumps(description | {"model": model}))


class TextEncoder:
    def __init__(self, pipeline: Pipeline) -> None:
        self._backend = backend_of(_without_special_tokens(pipeline.description))

    def exact(self, texts: list[str]) -> Encoded:
        encodings = self._backend.encode_batch_fast(texts, add_special_tokens=False)
        return Encoded.of([encoding.ids for encoding in encodings])

    def for_one_file(self, work: Callable[[Encode], T]) -> T:
        """Call `work` with the fastest encoder. If that proves wrong, call it again with tokenizers."""
        if self._fast is not None:
            with suppress(_FastEncoderError):
                return work(self._checked_fast_encoder())
        return work(self.exact)

    @functools.cached_property
    def _fast(self) -> Any:
        """The `gigatoken.Tokenizer`, or None if that is not installed or does not take this tokenizer."""
        try:
            import gigatoken
        except ImportError:
            return None
        with suppress(_FastEncoderError):
            fast = _call_fast(gigatoken.Tokenizer.from_json, self._backend.to_str())
            self._compare(fast, VARIED_TEXT)
            return fast
        return None

    def _checked_fast_encoder(self) -> Encode:
        """Return an encoder that compares more of its first batch of texts, and a little of every other."""
        samples = _FIRST_SAMPLES

        def encode(texts: list[str]) -> Encoded:
            nonlocal samples
            # Encoders differ most on text that is not ASCII.
            unusual = [text for text in texts if not text.isascii()][: samples // 2]
            chosen = [*texts[:: max(1, len(texts) // samples)][:samples], *unusual]
            self._compare(self._fast, [text[:_SAMPLE_CHARACTERS] for text in chosen])
            samples = _LATER_SAMPLES if texts else samples
            return _encode_fast(self._fast, texts)

        return encode

    def _compare(self, fast: Any, texts: list[str]) -> None:
        own, exact = _encode_fast(fast, texts), self.exact(texts)
        if not (np.array_equal(own.ids, exact.ids) and np.array_equal(own.lengths, exact.lengths)):
            raise _FastEncoderError


def _encode_fast(fast: Any, texts: list[str]) -> Encoded:
    import awkward

    if not texts:
        return Encoded.of([])
    rows = _call_fast(fast.encode_batch, texts)
    return Encoded(awkward.flatten(rows).to_numpy(), awkward.num(rows).to_numpy())


def _call_fast(function: Callable[[Any], Any], argument: object) -> Any:
    try:
        return function(argument)
    except (KeyboardInterrupt, SystemExit, MemoryError):
        raise
    except BaseException as failure:  # a panic in Rust is no Exception
        raise _FastEncoderError from failure


def _without_special_tokens(description: dict[str, Any]) -> dict[str, Any]:
    """Return a tokenizer in which no text gives a special token, while every other token keeps its id.

    tokenizers has a switch for this. But the fast encoder has none, and a Unigram model would still find
    `</s>` among its own pieces.
    """
    special = {token["content"] for token in description["added_tokens"] if token["special"]}
    model = dict(description["model"])

    def hidden(token: str) -> str:
        return _HIDDEN + token if token in special else token

    # An added token that the model lacks gets the next free id. So it is renamed, and not removed.
    removed = special & model["vocab"].keys() if model["type"] == "BPE" else set()
    if model["type"] == "Unigram":
        model["vocab"] = [[hidden(piece), score] for piece, score in model["vocab"]]
    elif model["type"] != "BPE":
        model["vocab"] = {hidden(token): id_ for token, id_ in model["vocab"].items()}
        model["unk_token"] = hidden(model["unk_token"])
    added = [
        token | {"content": hidden(token["content"]), "normalized": False}
        if token["special"]
        else token
        for token in description["added_tokens"]
        if token["content"] not in removed
    ]
    return description | {"model": model, "added_tokens": added}

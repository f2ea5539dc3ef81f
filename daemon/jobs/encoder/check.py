"""The check before an encoder file is published: its bytes must do what the tokenizer does."""

import random
from collections.abc import Callable, Iterator

from shardfeed.daemon.jobs.bpe.extract import VARIED_TEXT
from shardfeed.daemon.jobs.bpe.pipeline import Pipeline
from shardfeed.daemon.jobs.encoder.layout import MASK, Normalize
from shardfeed.daemon.jobs.encoder.reader import Reader

_RUN = 64
_MIXTURES = 300
_PARTS = [
    *" \t\n\r\x85\xa0\u2028\u3000_.,'$<\u2581aZ7\u00b2\u0663\u4e00\U0001f642\U0010ffff",
    *("  ", " " * 30, "\r\n", "'S", "'ll", "12345"),
    *("e\u0301", "\u0345\u0323", "\u1100\u1161\u11a8"),
]


class MismatchError(Exception):
    """The message says where the file and the tokenizer differ."""


def check(data: bytes, pipeline: Pipeline, tick: Callable[[], None] = lambda: None) -> None:
    """`tick` is called as a sign of life."""
    reader, tokenizer = Reader(data), pipeline.tokenizer
    model = pipeline.description["model"]
    added = {token["id"]: token["content"] for token in pipeline.description["added_tokens"]}
    for rank, (left, right) in enumerate(model["merges"]):
        left_id, right_id, merged = (model["vocab"][token] for token in (left, right, left + right))
        if reader.merge_of(left_id, right_id) != (rank, merged):
            raise MismatchError(f"lacks merge {rank:,}")

    ids = sorted({*model["vocab"].values(), *added})
    for first in range(0, len(ids), 2):
        _check_decoding(reader, pipeline, ids[first : first + 2])
    # The vocabulary as text, so that late merges are used too.
    runs = [tokenizer.decode(ids[at : at + _RUN]) for at in range(0, len(ids), _RUN)]
    for text in (*runs, *_decomposable(reader), *_mixtures([*added.values()])):
        tick()
        if (expected := _ids_of(pipeline, text)) is None:
            continue
        if reader.encode(text) != expected:
            raise MismatchError(f"encodes {text[:40]!r} differently")
        _check_decoding(reader, pipeline, expected)


def _ids_of(pipeline: Pipeline, text: str) -> list[int] | None:
    """None if the library panics, as it does where two added tokens strip the same spaces."""
    try:
        return list(pipeline.tokenizer.encode(text, add_special_tokens=False).ids)
    except BaseException as failure:
        if type(failure).__name__ != "PanicException":  # which cannot be imported
            raise
        return None


def _check_decoding(reader: Reader, pipeline: Pipeline, ids: list[int]) -> None:
    expected = pipeline.tokenizer.decode(ids, skip_special_tokens=False)
    try:
        is_same = reader.decode(ids).decode() == expected
    except UnicodeDecodeError:  # the library gives no raw bytes
        is_same = "\ufffd" in expected
    except LookupError:
        is_same = False
    if not is_same:
        raise MismatchError(f"decodes the ids {ids[:8]} differently")


def _decomposable(reader: Reader) -> Iterator[str]:
    """Each character that a normal form takes apart, and each pair that it puts together."""
    for step in reader.file.steps:
        if isinstance(step, Normalize):
            chars = dict.fromkeys(chr(triple >> 42) for triple in step.parts.tolist())
            pairs = [chr(triple >> 42) + chr(triple >> 21 & MASK) for triple in step.pairs.tolist()]
            cases = [*chars, *pairs]
            yield from (" ".join(cases[at : at + _RUN]) for at in range(0, len(cases), _RUN))


def _mixtures(added: list[str]) -> Iterator[str]:
    yield from VARIED_TEXT
    yield from (f"a {token} b{token}{token}c" for token in added)
    rng, words = random.Random(0), " ".join(VARIED_TEXT).split()
    for _ in range(_MIXTURES):
        kinds = rng.choices([_PARTS, words, added or words], [6, 2, 1], k=12)
        yield "".join(map(rng.choice, kinds))

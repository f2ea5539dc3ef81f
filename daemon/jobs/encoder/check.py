"""The check before an encoder file is published: its bytes must do what the tokenizer does."""

from collections.abc import Callable, Iterator

from shardfeed.daemon.jobs.encoder.layout import MASK, Normalize
from shardfeed.daemon.jobs.encoder.reader import EncoderReader
from shardfeed.daemon.jobs.tokenizer.pipeline import Pipeline
from shardfeed.daemon.jobs.tokenizer.sample_texts import mixed_texts, vocabulary_texts

_CASES_PER_TEXT = 64


class MismatchError(Exception):
    """The file and the tokenizer differ. The message says where."""


def check(data: bytes, pipeline: Pipeline, tick: Callable[[], None] = lambda: None) -> None:
    """Raise MismatchError unless the file `data` merges, decodes and encodes as the pipeline does.

    `tick` is called as a sign of life.
    """
    reader, tokenizer = EncoderReader(data), pipeline.tokenizer
    model = pipeline.description["model"]
    added = {token["id"]: token["content"] for token in pipeline.description["added_tokens"]}
    for rank, (left, right) in enumerate(model["merges"]):
        left_id, right_id, merged = (model["vocab"][token] for token in (left, right, left + right))
        if reader.merge_of(left_id, right_id) != (rank, merged):
            raise MismatchError(f"lacks merge {rank:,}")

    ids = sorted({*model["vocab"].values(), *added})
    for first in range(0, len(ids), 2):
        _check_decoding(reader, pipeline, ids[first : first + 2])
    vocabulary = vocabulary_texts(tokenizer, ids)
    for text in (*vocabulary, *_decomposable(reader), *mixed_texts([*added.values()])):
        tick()
        if (expected := pipeline.ids_of(text)) is None:
            continue
        if reader.encode(text) != expected:
            raise MismatchError(f"encodes {text[:40]!r} differently")
        _check_decoding(reader, pipeline, expected)


def _check_decoding(reader: EncoderReader, pipeline: Pipeline, ids: list[int]) -> None:
    expected = pipeline.tokenizer.decode(ids, skip_special_tokens=False)
    try:
        is_same = reader.decode(ids).decode() == expected
    except UnicodeDecodeError:  # the library gives no raw bytes
        is_same = "\ufffd" in expected
    except LookupError:
        is_same = False
    if not is_same:
        raise MismatchError(f"decodes the ids {ids[:8]} differently")


def _decomposable(reader: EncoderReader) -> Iterator[str]:
    """Yield texts with each character that a normal form takes apart, and each pair that it composes."""
    for step in reader.file.steps:
        if isinstance(step, Normalize):
            chars = dict.fromkeys(chr(triple >> 42) for triple in step.parts.tolist())
            pairs = [chr(triple >> 42) + chr(triple >> 21 & MASK) for triple in step.pairs.tolist()]
            cases = [*chars, *pairs]
            yield from (
                " ".join(cases[at : at + _CASES_PER_TEXT])
                for at in range(0, len(cases), _CASES_PER_TEXT)
            )

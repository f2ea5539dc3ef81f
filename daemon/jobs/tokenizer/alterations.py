"""The warning that transformers gives other ids than a tokenizer.json does.

A `tokenizer_class` builds a pipeline of its own, and takes only the tokens and merges from the file.
The encoder file follows the file, so a user whose shards were made through the class should know.
Most such changes alter no id, so one is reported only with a text that shows the difference.
"""

from collections.abc import Iterator
from typing import Any

from shardfeed.daemon.jobs.tokenizer.pipeline import STEP_ROLES, Pipeline, flat_steps
from shardfeed.daemon.jobs.tokenizer.sample_texts import mixed_texts, vocabulary_texts
from shardfeed.daemon.problems import PathLike, Problem, warning
from shardfeed.protocol.text import listed

_MOST_NAMED = 5


def alteration_warnings(source: PathLike, pipeline: Pipeline) -> list[Problem]:
    if not pipeline.alteration:
        return []
    cause = (
        "the encoder file and the shards that are made of text follow the tokenizer's own file, but "
        f"transformers alters its pipeline and gives other ids {pipeline.alteration}"
    )
    remedy = (
        'For the same ids in transformers, set "tokenizer_class" to "PreTrainedTokenizerFast" in '
        "tokenizer_config.json. If your model was trained on the ids of transformers, load the "
        "tokenizer there, call `save_pretrained`, and set bpe.source to that folder"
    )
    return [warning(source, cause, remedy)]


def describe_alteration(saved: Pipeline, loaded: Pipeline) -> str:
    """Return a text that gets other ids from the class, and what the class changes, or "" if none does.

    `saved` is the pipeline of the file, and `loaded` the one that the class built.
    """
    changes = list(_changes(saved.description, loaded.description))
    if changes and (text := _text_with_other_ids(saved, loaded)) is not None:
        return f"for {text!r:.80} ({'; '.join(changes)})"
    return ""


def _text_with_other_ids(saved: Pipeline, loaded: Pipeline) -> str | None:
    """Find a sample text on which the two disagree, and trim it for as long as they still do."""

    def differs(text: str) -> bool:
        return saved.ids_of(text) != loaded.ids_of(text)

    added = sorted(_added_tokens(saved.description) | _added_tokens(loaded.description))
    ids = sorted(saved.tokenizer.get_vocab(with_added_tokens=False).values())
    texts = [*mixed_texts(added), *vocabulary_texts(saved.tokenizer, ids)]
    if (text := next(filter(differs, texts), None)) is None:
        return None
    while text[1:] and differs(text[1:]):
        text = text[1:]
    while text[:-1] and differs(text[:-1]):
        text = text[:-1]
    return text


def _changes(saved: dict[str, Any], loaded: dict[str, Any]) -> Iterator[str]:
    """Yield a phrase for each difference between two descriptions."""
    for key in "normalizer", "pre_tokenizer":
        before, after = _steps(saved[key]), _steps(loaded[key])
        if _names(before) != _names(after):
            yield f"the {STEP_ROLES[key]} {_names(before)} becomes {_names(after)}"
        elif before != after:
            yield f"the {STEP_ROLES[key]} {_names(before)} gets other settings"
    options = [
        option
        for option, value in saved["model"].items()
        if (value or None) != (loaded["model"].get(option) or None)
    ]
    if options:
        yield f"the model differs in {', '.join(options)}"
    old, new = _added_tokens(saved), _added_tokens(loaded)
    if tokens := [repr(token) for token in old | new if old.get(token) != new.get(token)]:
        yield f"the added tokens differ in {listed(tokens, _MOST_NAMED)}"


def _steps(part: Any) -> list[dict[str, Any]]:
    """Return the steps of a normalizer or pre-tokenizer, without `trim_offsets`, which changes no id."""
    return [step | {"trim_offsets": None} for step in flat_steps(part)]


def _names(steps: list[dict[str, Any]]) -> str:
    return " + ".join(step["type"] for step in steps) or "none"


def _added_tokens(description: dict[str, Any]) -> dict[str, Any]:
    return {token["content"]: token for token in description["added_tokens"]}

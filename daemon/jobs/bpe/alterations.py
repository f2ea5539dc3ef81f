"""Where transformers has altered the pipeline of a tokenizer.json as it loaded it.

A `tokenizer_class` builds a pipeline of its own, and takes only the tokens and merges from the file.
"""

import json
from typing import Any

from shardfeed.daemon.jobs.bpe.pipeline import ROLES, Pipeline
from shardfeed.daemon.jobs.bpe.spelling import BYTE_CHARACTERS, components
from shardfeed.daemon.problems import PathLike, Problem, warning

_MODEL_OPTIONS = "ignore_merges", "continuing_subword_prefix", "end_of_word_suffix", "dropout"


def alteration_warnings(source: PathLike, pipeline: Pipeline) -> list[Problem]:
    if not (changes := _changes(pipeline)):
        return []
    cause = (
        f"transformers alters its pipeline as it loads it ({'; '.join(changes)}), "
        "and the encoder file follows transformers"
    )
    remedy = (
        "To take the file as it is, set bpe.source to the tokenizer.json or tokenizer.model "
        "itself, downloaded if it is on the hub. bos and eos then go by their usual names, "
        "which may give other ids: `shardfeed inspect` shows them"
    )
    return [warning(source, cause, remedy)]


def _changes(pipeline: Pipeline) -> list[str]:
    from tokenizers import Tokenizer

    if pipeline.saved is None:
        return []
    try:  # the library fills in what an older file leaves out
        saved = json.loads(Tokenizer.from_str(json.dumps(pipeline.saved)).to_str())
    except Exception:  # it raises nothing narrower
        return ["tokenizers cannot read the file's own"]
    loaded, changes = pipeline.description, []
    for key, role in ROLES.items():
        before, after = _steps(saved, key), _steps(loaded, key)
        if _names(before) != _names(after):
            changes.append(f"the {role} {_names(before)} becomes {_names(after)}")
        elif before != after:
            changes.append(f"the {role} {_names(before)} gets other settings")
    before_options, after_options = (_options(one["model"], loaded) for one in (saved, loaded))
    return changes + [
        f"the model's {option} becomes {value!r}"
        for option, value in after_options.items()
        if (value or None) != (before_options[option] or None)
    ]


def _steps(description: dict[str, Any], key: str) -> list[dict[str, Any]]:
    """Without the settings that change no id and no text."""
    unused = ["trim_offsets", *(("add_prefix_space", "use_regex") if key == "decoder" else ())]
    return [step | dict.fromkeys(unused) for step in components(description[key])]


def _names(steps: list[dict[str, Any]]) -> str:
    return " + ".join(step["type"] for step in steps) or "none"


def _options(model: dict[str, Any], loaded: dict[str, Any]) -> dict[str, Any]:
    """Those of `model` that can change an id, given the vocabulary."""
    vocabulary = loaded["model"]["vocab"]
    options = {option: model[option] for option in _MODEL_OPTIONS}
    fallbacks = sum(f"<0x{byte:02X}>" in vocabulary for byte in range(256))
    options["byte_fallback"] = model["byte_fallback"] and fallbacks > 0
    has_every_byte = (
        fallbacks == 256 if model["byte_fallback"] else set(BYTE_CHARACTERS) <= vocabulary.keys()
    )
    options["unk_token"] = None if has_every_byte else model["unk_token"]
    options["fuse_unk"] = options["unk_token"] is not None and model["fuse_unk"]
    return options

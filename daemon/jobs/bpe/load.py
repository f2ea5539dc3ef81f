"""Loading a tokenizer's files with transformers, in a builder.

The table must not depend on the release of transformers. Releases agree on the vocabulary and the
merges of a tokenizer.json, so a SentencePiece model is turned into one first.
"""

import json
import os
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shardfeed.daemon.jobs.bpe import sentencepiece_model
from shardfeed.daemon.jobs.bpe.pipeline import ROLES, Pipeline
from shardfeed.daemon.jobs.bpe.source import SENTENCEPIECE_MODEL, TOKENIZER_JSON, first_line
from shardfeed.daemon.problems import InputError

_CONFIG, _MODEL_CONFIG = "tokenizer_config.json", "config.json"
_MODEL_OPTIONS = (
    "byte_fallback",
    "ignore_merges",
    "continuing_subword_prefix",
    "end_of_word_suffix",
)
# A chat model's `eos_token` ends a turn, and its documents still end with one of these.
_END_OF_TEXT = ("<|endoftext|>", "<|end_of_text|>", "<eos>")
_END_OF_SEQUENCE = ("</s>", "<|eos|>", "<EOS>", "[EOS]", "<eot>", "[SEP]", *_END_OF_TEXT)
_START_OF_SEQUENCE = ("<bos>", "<s>", "<|begin_of_text|>", "[CLS]")


@dataclass(frozen=True)
class Loaded:
    backend: Any
    """A `tokenizers.Tokenizer`, with the special tokens added."""
    options: list[str]
    """The model's options that are on, none of which the table can carry."""
    end_of_text: int | None
    pipeline: Pipeline


def import_transformers(source: str) -> Any:
    """It takes seconds."""
    os.environ["TRANSFORMERS_VERBOSITY"] = "error"
    os.environ["TRANSFORMERS_NO_ADVISORY_WARNINGS"] = "1"
    try:
        import transformers
    except ImportError as failure:
        raise _broken_installation(source, failure) from None
    return transformers


def _broken_installation(source: str, failure: ImportError) -> InputError:
    # Where transformers imports lazily, only the cause names the package at fault.
    return InputError(
        source,
        f"transformers cannot import what it needs ({first_line(failure.__cause__ or failure)})",
        "Install or repair that package in shardfeed's environment, and start shardfeed again",
    )


def load_tokenizer(
    source: str, files: dict[str, bytes], scratch: Path, special_tokens: tuple[str, ...]
) -> Loaded:
    """transformers gets a copy in `scratch`, which holds no code and cannot change under it."""
    files = _with_sentencepiece_converted(source, files)
    # A tokenizer_class builds a model of its own, so only the file tells what was saved.
    saved = _json_object(files, TOKENIZER_JSON)
    saved_model = saved.get("model")
    if not isinstance(saved_model, dict):
        saved_model = {}
    _require_bpe(source, saved_model.get("type") or "BPE")  # GPT-2's file gives no type
    for name, data in files.items():
        (scratch / name).write_bytes(data)
    transformers = import_transformers(source)
    try:
        tokenizer = _from_folder(transformers, scratch)
        # Not `add_special_tokens`, whose keywords differ between releases of transformers.
        tokenizer.add_tokens(list(special_tokens), special_tokens=True)
    except MemoryError:
        raise
    except ImportError as failure:
        raise _broken_installation(source, failure) from None
    except Exception as failure:  # transformers raises all kinds, bare Exception among them
        raise InputError(
            source,
            f"transformers cannot load it ({first_line(failure).replace(str(scratch), source)})",
            "Save it again with `save_pretrained`; a tokenizer that needs remote code is not run",
        ) from None
    backend = getattr(tokenizer, "backend_tokenizer", None)
    _require_bpe(source, type(backend.model if backend else tokenizer).__name__)
    assert backend is not None
    if not backend.get_vocab_size(with_added_tokens=False) > len(tokenizer.all_special_tokens):
        raise InputError(
            source, "it has no vocabulary", "Add tokenizer.json, or vocab.json and merges.txt"
        )
    end_of_text = _end_of_text(tokenizer)
    pipeline = Pipeline.of(
        backend,
        bos=_first_given(tokenizer.bos_token_id, tokenizer.cls_token_id, _usual_bos(tokenizer)),
        eos=_first_given(tokenizer.eos_token_id, tokenizer.sep_token_id, end_of_text),
        saved=_without_tokens(saved, saved_model) if saved else None,
    )
    return Loaded(backend, _options(saved_model, backend), end_of_text, pipeline)


def load_for_command(
    source: str, files: dict[str, bytes], special_tokens: tuple[str, ...] = ()
) -> Loaded:
    """For a command, which has no state folder for the copy."""
    with tempfile.TemporaryDirectory(prefix="shardfeed-") as scratch:
        return load_tokenizer(source, files, Path(scratch), special_tokens)


def _with_sentencepiece_converted(source: str, files: dict[str, bytes]) -> dict[str, bytes]:
    config = _json_object(files, _CONFIG)
    # Remote code may number the pieces in its own way.
    if files.keys() & {TOKENIZER_JSON, "vocab.json", "tekken.json"} or "auto_map" in config:
        return files
    models = [name for name in files if name.lower().endswith(".model")]
    if SENTENCEPIECE_MODEL in models:
        name = SENTENCEPIECE_MODEL
    elif len(models) == 1 and not files.keys() & {_CONFIG, _MODEL_CONFIG}:
        name = models[0]  # as SentencePiece's trainer leaves it
    else:
        return files
    if sentencepiece_model.is_tiktoken(files[name]):
        return files
    converted = sentencepiece_model.to_tokenizer_json(source, files[name], _added_tokens(config))
    others = {other: data for other, data in files.items() if other != name}
    return others | {TOKENIZER_JSON: converted.encode()}


def _from_folder(transformers: Any, folder: Path) -> Any:
    from tokenizers import Tokenizer

    saved = folder / TOKENIZER_JSON
    if saved.exists() and not any((folder / name).exists() for name in (_CONFIG, _MODEL_CONFIG)):
        return transformers.PreTrainedTokenizerFast(tokenizer_file=str(saved))
    given = {}
    if saved.exists() and transformers.__version__.startswith("4."):
        # Given `add_prefix_space`, its Llama class would pass the file over for tokenizer.model.
        given["tokenizer_object"] = Tokenizer.from_file(str(saved))
    return transformers.AutoTokenizer.from_pretrained(
        folder, local_files_only=True, trust_remote_code=False, **given
    )


def _json_object(files: dict[str, bytes], name: str) -> dict[str, Any]:
    """Empty if the file is absent, or so damaged that transformers will say so."""
    try:
        found = json.loads(files.get(name, b"{}"))
    except (ValueError, RecursionError):
        return {}
    return found if isinstance(found, dict) else {}


def _added_tokens(config: dict[str, Any]) -> dict[int, str]:
    try:
        added = config.get("added_tokens_decoder", {})
        return {int(id_): str(token["content"]) for id_, token in added.items()}
    except (AttributeError, KeyError, TypeError, ValueError):  # transformers will say so
        return {}


def _require_bpe(source: str, kind: object) -> None:
    if kind != "BPE":
        raise InputError(source, f"it is {kind}, not BPE", "Set bpe.source to a BPE tokenizer")


def _options(saved_model: dict[str, Any], backend: Any) -> list[str]:
    """Those of the file, and any that the class adds and that can change an id."""
    loaded = {option for option in _MODEL_OPTIONS if getattr(backend.model, option)}
    if all(backend.token_to_id(f"<0x{byte:02X}>") is None for byte in range(256)):
        loaded.discard("byte_fallback")
    return [option for option in _MODEL_OPTIONS if saved_model.get(option) or option in loaded]


def _end_of_text(tokenizer: Any) -> int | None:
    backend = tokenizer.backend_tokenizer
    # RoBERTa's vocabulary has GPT-2's `<|endoftext|>`, unused.
    added = [name for name in _END_OF_TEXT if name in tokenizer.get_added_vocab()]
    names = filter(None, (*added, tokenizer.eos_token, *_END_OF_SEQUENCE))
    return next((id_ for name in names if (id_ := backend.token_to_id(name)) is not None), None)


def _usual_bos(tokenizer: Any) -> int | None:
    """For a tokenizer with no configuration to name it."""
    return _first_given(*map(tokenizer.get_added_vocab().get, _START_OF_SEQUENCE))


def _first_given(*ids: int | None) -> int | None:
    return next((id_ for id_ in ids if id_ is not None), None)


def _without_tokens(saved: dict[str, Any], saved_model: dict[str, Any]) -> dict[str, Any]:
    model: dict[str, Any] = saved_model | {"vocab": {}, "merges": []}
    return {key: saved.get(key) for key in ROLES} | {"model": model}

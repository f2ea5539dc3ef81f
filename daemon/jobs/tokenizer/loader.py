"""The loader of a tokenizer's files, which runs in a builder or a command.

The steps and the model are those of tokenizer.json, and a SentencePiece model is turned into one
first. So they depend neither on a `tokenizer_class` nor on the release of transformers. That library
only reads the configuration, in all its forms, for its added tokens and their roles. It also builds the
tokenizer where there is no tokenizer.json.

A `tokenizer_class` adds the tokens that are usual for the class, such as Llama's `<s>`, even if no file
names them. Those have entries in the table, but are left out of the pipeline. So a text that spells one
stays text, as it does for tokenizer.json.
"""

import copy
import json
import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from shardfeed.daemon.jobs.tokenizer import sentencepiece_model
from shardfeed.daemon.jobs.tokenizer.alterations import describe_alteration
from shardfeed.daemon.jobs.tokenizer.pipeline import Pipeline
from shardfeed.daemon.jobs.tokenizer.source import (
    SENTENCEPIECE_MODEL,
    TOKENIZER_JSON,
    NotBpeError,
    first_line,
)
from shardfeed.daemon.problems import InputError

_CONFIG, _MODEL_CONFIG = "tokenizer_config.json", "config.json"
_NAMING_TOKENS = _CONFIG, "special_tokens_map.json", "added_tokens.json"
_SAVE_AGAIN = "Save it again with `save_pretrained`"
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
class LoadedTokenizer:
    backend: Any
    """A `tokenizers.Tokenizer` with every token of the table, `bpe.special_tokens` included."""
    options: list[str]
    """The model's options that are on, none of which the table can carry."""
    end_of_text: int | None
    pipeline: Pipeline
    of_transformers: Any
    """The tokenizer as transformers loads it, which knows the chat template and the tokens' roles."""


def import_transformers(source: str) -> Any:
    """Import transformers with its warnings off, which takes seconds. An error names `source`."""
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
    source: str,
    files: dict[str, bytes],
    scratch: Path,
    special_tokens: tuple[str, ...],
    *,
    only_bpe: bool = True,
) -> LoadedTokenizer:
    """Load the tokenizer in `files`, and add `special_tokens` to it.

    `source` is its name in errors, and `scratch` an empty folder. Raises InputError for a tokenizer that
    cannot be loaded. That is a NotBpeError if its kind is at fault, as any but BPE is with `only_bpe`.
    """
    had_json = TOKENIZER_JSON in files
    with suppress(*() if only_bpe else (NotBpeError,)):  # transformers converts a Unigram model
        files = _with_sentencepiece_converted(source, files)
    if _is_wordpiece_list(files):
        raise NotBpeError.of(source, "a WordPiece vocabulary")
    if (saved := _read_tokenizer_json(source, files)) is not None and only_bpe:
        _require_bpe(source, saved)
    tokenizer = _load_with_transformers(source, files, scratch, special_tokens)
    of_class = getattr(tokenizer, "backend_tokenizer", None)
    # The table is made from `backend`, and the pipeline from `for_pipeline`.
    named = {*special_tokens, *_strings_in(_json_object(files, name) for name in _NAMING_TOKENS)}
    if saved is not None:
        added = [token for _, token in sorted(tokenizer.added_tokens_decoder.items())]
        backend = _with_tokens(saved, added)
        for_pipeline = _with_named_tokens(saved, backend, named)
        for_pipeline.encode_special_tokens = tokenizer.split_special_tokens
    elif of_class is not None:
        if only_bpe:
            _require_bpe(source, of_class)
        backend = for_pipeline = of_class
    else:
        raise NotBpeError.of(source, f"a {type(tokenizer).__name__} that is written in Python")
    if not backend.get_vocab_size(with_added_tokens=False) > len(tokenizer.all_special_tokens):
        raise InputError(
            source, "it has no vocabulary", "Add tokenizer.json, or vocab.json and merges.txt"
        )
    end_of_text = _end_of_text(tokenizer, for_pipeline)
    bos = _first_id(
        for_pipeline, tokenizer.bos_token, tokenizer.cls_token, *_usual_bos(for_pipeline)
    )
    eos = _first_id(for_pipeline, tokenizer.eos_token, tokenizer.sep_token)
    pipeline = Pipeline.of(for_pipeline, bos=bos, eos=end_of_text if eos is None else eos)
    if of_class is not None and of_class is not for_pipeline:
        alteration = describe_alteration(pipeline, Pipeline.of(of_class))
        pipeline = replace(pipeline, alteration=alteration)
    if saved is not None and not had_json:
        description = sentencepiece_model.with_pieces_found_last(pipeline.description, named)
        pipeline = replace(pipeline, description=description)
    options = [option for option in _MODEL_OPTIONS if getattr(backend.model, option, None)]
    return LoadedTokenizer(backend, options, end_of_text, pipeline, tokenizer)


def load_for_command(
    source: str,
    files: dict[str, bytes],
    special_tokens: tuple[str, ...] = (),
    *,
    only_bpe: bool = True,
) -> LoadedTokenizer:
    """Call `load_tokenizer` with a temporary folder, since a command has no state folder."""
    with tempfile.TemporaryDirectory(prefix="shardfeed-") as scratch:
        return load_tokenizer(source, files, Path(scratch), special_tokens, only_bpe=only_bpe)


def _with_sentencepiece_converted(source: str, files: dict[str, bytes]) -> dict[str, bytes]:
    """Return the files, with a tokenizer.json in place of a SentencePiece model that is the tokenizer."""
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


def _read_tokenizer_json(source: str, files: dict[str, bytes]) -> Any:
    """Return the `tokenizers.Tokenizer` as it was saved, or None if there is no tokenizer.json."""
    from tokenizers import Tokenizer

    if TOKENIZER_JSON not in files:
        return None
    try:
        saved = Tokenizer.from_buffer(files[TOKENIZER_JSON])
    except ValueError as failure:
        cause = f"tokenizers cannot load it ({first_line(failure)})"
        raise InputError(source, cause, _SAVE_AGAIN) from None
    return saved


def _is_wordpiece_list(files: dict[str, bytes]) -> bool:
    """Return whether there is only BERT's vocab.txt, with no configuration that says how to load it."""
    others = TOKENIZER_JSON, _CONFIG, _MODEL_CONFIG, "vocab.json", "merges.txt", "bpe.codes"
    return "vocab.txt" in files and not files.keys() & others


def _load_with_transformers(
    source: str, files: dict[str, bytes], scratch: Path, special_tokens: tuple[str, ...]
) -> Any:
    """Have transformers load a copy in `scratch`, which holds no code and cannot change meanwhile."""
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
            f"{_SAVE_AGAIN}; a tokenizer that needs remote code is not run",
        ) from None
    return tokenizer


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
    """Parse one of the files. Return {} if it is absent, or so damaged that transformers will say so."""
    try:
        found = json.loads(files.get(name, b"{}"))
    except (ValueError, RecursionError):
        return {}
    return found if isinstance(found, dict) else {}


def _added_tokens(config: dict[str, Any]) -> dict[int, str]:
    """Return the added tokens that tokenizer_config.json lists, by id."""
    try:
        added = config.get("added_tokens_decoder", {})
        return {int(id_): str(token["content"]) for id_, token in added.items()}
    except (AttributeError, KeyError, TypeError, ValueError):  # transformers will say so
        return {}


def _require_bpe(source: str, backend: Any) -> None:
    if (kind := type(backend.model).__name__) != "BPE":
        raise NotBpeError.of(source, kind)


def _end_of_text(tokenizer: Any, backend: Any) -> int | None:
    """Return the id that most likely ends a document."""
    # RoBERTa's vocabulary has GPT-2's `<|endoftext|>`, unused.
    added = filter(_spellings_of_added(backend).__contains__, _END_OF_TEXT)
    return _first_id(backend, *added, tokenizer.eos_token, *_END_OF_SEQUENCE)


def _usual_bos(backend: Any) -> Iterator[str]:
    """Yield the names to try as bos, for a tokenizer whose configuration gives none."""
    return filter(_spellings_of_added(backend).__contains__, _START_OF_SEQUENCE)


def _first_id(backend: Any, *names: str | None) -> int | None:
    """Return the id of the first of these tokens that the tokenizer has."""
    ids = map(backend.token_to_id, filter(None, names))
    return next((id_ for id_ in ids if id_ is not None), None)


def _with_tokens(saved: Any, added: list[Any]) -> Any:
    """Return a copy of the tokenizer with these `AddedToken`s. A token that it has keeps its id."""
    tokenizer = copy.deepcopy(saved)
    tokenizer.add_tokens(added)
    return tokenizer


def _with_named_tokens(saved: Any, whole: Any, named: set[str]) -> Any:
    """Return `saved` with those added tokens of `whole` that it has itself, or that are in `named`.

    Every token must have the id that it has in the table. So if one would move, return `whole`.
    """
    added, wanted_names = whole.get_added_tokens_decoder(), named | _spellings_of_added(saved)
    wanted = {id_: token for id_, token in sorted(added.items()) if token.content in wanted_names}
    if len(wanted) == len(added):
        return whole
    fewer = _with_tokens(saved, list(wanted.values()))
    keeps_ids = all(fewer.token_to_id(token.content) == id_ for id_, token in wanted.items())
    return fewer if keeps_ids else whole


def _spellings_of_added(tokenizer: Any) -> set[str]:
    return {token.content for token in tokenizer.get_added_tokens_decoder().values()}


def _strings_in(documents: Iterable[object]) -> Iterator[str]:
    """Yield every key and string in these JSON values, at any depth."""
    pending = list(documents)
    while pending:
        match pending.pop():
            case str(text):
                yield text
            case list(items):
                pending += items
            case dict(members):
                pending += [*members, *members.values()]

"""`shardfeed inspect` of a tokenizer, and of an encoder file."""

import hashlib
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from shardfeed.daemon.jobs.bpe.alterations import alteration_warnings
from shardfeed.daemon.jobs.bpe.load import load_tokenizer
from shardfeed.daemon.jobs.bpe.pipeline import ROLES
from shardfeed.daemon.jobs.bpe.source import LONE_FILES, read_files
from shardfeed.daemon.jobs.bpe.spelling import components
from shardfeed.daemon.jobs.encoder.compile import About, compile_encoder
from shardfeed.daemon.jobs.encoder.layout import (
    NO_ID,
    TOKEN_IS_SPECIAL,
    VERSION,
    CannotHoldError,
    NewerFileError,
)
from shardfeed.daemon.jobs.encoder.reader import Reader
from shardfeed.daemon.problems import InputError
from shardfeed.protocol.text import listed

_TOKENS_SHOWN = 20
_SIGNS_OF_A_FOLDER = "tokenizer.json", "tokenizer_config.json", "vocab.json", "*.model"
_BYTES_TO_RECOGNISE = 1 << 28


def is_tokenizer(path: Path) -> bool:
    """A folder with a tokenizer's files, a SentencePiece model, or JSON that has a vocabulary."""
    if path.is_dir():
        return any(any(path.glob(sign)) for sign in _SIGNS_OF_A_FOLDER)
    if not path.is_file() or path.suffix.lower() not in LONE_FILES:
        return False
    with open(path, "rb") as file:
        return path.suffix.lower() == ".model" or b'"vocab"' in file.read(_BYTES_TO_RECOGNISE)


def describe_tokenizer(path: Path) -> Iterator[str]:
    """As the daemon loads it, but without `bpe.special_tokens`."""
    with tempfile.TemporaryDirectory(prefix="shardfeed-") as scratch:
        loaded = load_tokenizer(str(path), read_files(path), Path(scratch), ())
    pipeline, backend = loaded.pipeline, loaded.backend
    description = pipeline.description
    added = description["added_tokens"]
    yield f"{path}: a BPE tokenizer"
    yield f"Tokens: {backend.get_vocab_size():,}, of which {len(added):,} are added tokens"
    yield f"Merges: {len(description['model']['merges']):,}"
    for role, id_ in (
        ("bos", pipeline.bos),
        ("eos", pipeline.eos),
        ("End of text", loaded.end_of_text),
    ):
        yield f"{role}: {'none' if id_ is None else _shown(id_, backend.id_to_token(id_))}"
    yield _special_tokens({token["id"]: token["content"] for token in added if token["special"]})
    for key, role in ROLES.items():
        steps = components(description[key])
        yield f"{role.capitalize()}:{'' if steps else ' none'}"
        yield from (f"  {_step(step)}" for step in steps)
    yield f"Model options: {', '.join(loaded.options) or 'none'}"
    yield from (f"warning: {problem}" for problem in alteration_warnings(path, pipeline))
    try:
        compile_encoder(pipeline)
        yield "An encoder file can hold it."
    except CannotHoldError as what:
        yield f"An encoder file cannot hold {what}."


def describe_encoder(path: Path) -> Iterator[str]:
    data = path.read_bytes()
    try:
        reader = Reader(data)
        file, about = reader.file, About.of(reader.file)
        special = (file.tokens[:-1] & TOKEN_IS_SPECIAL).nonzero()[0].tolist()
        names = {
            id_: reader.decode([id_]).decode(errors="backslashreplace")
            for id_ in {*special, file.bos, file.eos} - {NO_ID}
        }
    except NewerFileError as failure:
        raise InputError(
            path, f"it is a newer encoder file: {failure}", "Upgrade shardfeed"
        ) from None
    except (ValueError, LookupError) as failure:
        remedy = "Fetch it again, or run `shardfeed build`"
        raise InputError(path, f"it is a damaged encoder file: {failure}", remedy) from None
    yield f"{path}: an encoder file of format {VERSION}, which matches its checksum"
    yield f"Tokens: {len(file.tokens) - 1:,}"
    yield f"Merges: {len(file.model.merged):,}"
    for role, id_ in ("bos", file.bos), ("eos", file.eos):
        yield f"{role}: {'none' if id_ == NO_ID else _shown(id_, names[id_])}"
    yield _special_tokens({id_: names[id_] for id_ in special})
    for role, steps in about.steps.items():
        yield f"{role.capitalize()}: {', '.join(steps) or 'none'}"
    yield f"Unicode data: of tokenizers {about.tokenizers}"
    yield f"SHA-256: {hashlib.sha256(data).hexdigest()}"
    yield "`shardfeed c-source DIR` writes its reader."


def _shown(id_: int, token: str) -> str:
    return f"{id_} {token!r:.80}"


def _special_tokens(tokens: dict[int, str]) -> str:
    shown = [_shown(id_, token) for id_, token in tokens.items()]
    return f"Special tokens: {listed(shown, _TOKENS_SHOWN) or 'none'}"


def _step(step: dict[str, Any]) -> str:
    settings = (
        f" {name}={json.dumps(value, ensure_ascii=False):.300}"
        for name, value in step.items()
        if name != "type"
    )
    return f"{step['type']}{''.join(settings)}"

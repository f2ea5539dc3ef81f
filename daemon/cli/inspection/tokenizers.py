"""`shardfeed inspect` of a tokenizer, and of an encoder file."""

import hashlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from shardfeed.daemon.jobs.encoder.compiler import About, compile_encoder
from shardfeed.daemon.jobs.encoder.layout import (
    NO_ID,
    TOKEN_IS_SPECIAL,
    VERSION,
    CannotHoldError,
    NewerFileError,
)
from shardfeed.daemon.jobs.encoder.reader import EncoderReader
from shardfeed.daemon.jobs.tokenizer.alterations import alteration_warnings
from shardfeed.daemon.jobs.tokenizer.loader import load_for_command
from shardfeed.daemon.jobs.tokenizer.pipeline import STEP_ROLES, flat_steps
from shardfeed.daemon.jobs.tokenizer.source import (
    LONE_FILES,
    MAX_SOURCE_BYTES,
    TOKENIZER_JSON,
    NotBpeError,
    read_files,
    tokenizer_of_other_kind,
)
from shardfeed.daemon.problems import InputError
from shardfeed.protocol.text import listed

_TOKENS_SHOWN = 20
_SIGNS_OF_A_FOLDER = TOKENIZER_JSON, "tokenizer_config.json", "vocab.json", "*.model"


def is_tokenizer(path: Path) -> bool:
    """Return whether this is a tokenizer's folder, a SentencePiece model, or JSON with a vocabulary."""
    if path.is_dir():
        return any(any(path.glob(sign)) for sign in _SIGNS_OF_A_FOLDER)
    if not path.is_file() or path.suffix.lower() not in LONE_FILES:
        return False
    if path.name == TOKENIZER_JSON or path.suffix.lower() == ".model":
        return True
    with open(path, "rb") as file:
        return b'"vocab"' in file.read(MAX_SOURCE_BYTES)


def describe_tokenizer(path: Path) -> Iterator[str]:
    """Yield lines about the tokenizer as the daemon loads it, but without `bpe.special_tokens`."""
    files = read_files(path)
    if other := tokenizer_of_other_kind(files):
        yield from _overview(path, other)
        yield "It is not BPE, so it gives no table and no encoder file."
        return
    try:
        loaded = load_for_command(str(path), files)
    except NotBpeError as other_kind:
        yield f"{path}: {other_kind.problem.cause}."
        return
    pipeline = loaded.pipeline
    yield from _overview(path, loaded.backend)
    yield f"Merges: {len(pipeline.description['model']['merges']):,}"
    yield f"Model options: {', '.join(loaded.options) or 'none'}"
    for role, id_ in (
        ("bos", pipeline.bos),
        ("eos", pipeline.eos),
        ("End of text", loaded.end_of_text),
    ):
        yield f"{role}: {'none' if id_ is None else _shown(id_, loaded.backend.id_to_token(id_))}"
    yield from (f"warning: {problem}" for problem in alteration_warnings(path, pipeline))
    try:
        compile_encoder(pipeline)
        yield "An encoder file can hold it."
    except CannotHoldError as what:
        yield f"An encoder file cannot hold {what}."


def _overview(path: Path, backend: Any) -> Iterator[str]:
    description = json.loads(backend.to_str())
    added = description["added_tokens"]
    yield f"{path}: a {description['model']['type']} tokenizer"
    yield f"Tokens: {backend.get_vocab_size():,}, of which {len(added):,} are added tokens"
    yield _special_tokens({token["id"]: token["content"] for token in added if token["special"]})
    for key, role in STEP_ROLES.items():
        steps = flat_steps(description[key])
        yield f"{role.capitalize()}:{'' if steps else ' none'}"
        yield from (f"  {_step(step)}" for step in steps)


def describe_encoder(path: Path) -> Iterator[str]:
    data = path.read_bytes()
    try:
        reader = EncoderReader(data)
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

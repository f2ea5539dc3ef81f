"""The root's tokenizer, of any kind, as a builder or a command loads it to tokenize text."""

import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shardfeed.daemon.file_io import unchanged
from shardfeed.daemon.jobs.tokenizer.chat import Chat, ConversationError
from shardfeed.daemon.jobs.tokenizer.encoding import TextEncoder
from shardfeed.daemon.jobs.tokenizer.loader import LoadedTokenizer, load_for_command
from shardfeed.daemon.jobs.tokenizer.source import NotBpeError, download, read_files
from shardfeed.daemon.problems import InputChangedError, InputError
from shardfeed.daemon.workers.heartbeat import Progress
from shardfeed.protocol.files import Stamp
from shardfeed.protocol.objects import digest_of

# Shards' receipts hold digests of these probes' ids. To change a probe would outdate every such shard.
_PROBE_TEXTS = [
    "".join(map(chr, range(1, 0x250))),
    "The Quick BROWN fox's 1234567.89 jumps; they'll DON'T... a_b camelCase",
    "  two  spaces,   three\n\n\tand a tab \r\n end ",
    "cafe\u0301 caf\u00e9 \ufb01 \uff21\u00b2 \u212b \u4f60\u597d \u041c\u0438\u0440 \U0001f642",
]
_PROBE_ROLES = ["user", "assistant", "user", "assistant"], ["system", "user", "assistant"]
_SAVE_ONE = (
    "Save your model's tokenizer there, or set bpe.source. For a root with no shardfeed.toml, "
    "`shardfeed init ROOT --tokenizer hf:NAME` does that"
)


@dataclass(frozen=True)
class TokenizerRequest:
    """Where the root's tokenizer is, and all else that it is loaded with."""

    source: str
    location: Path | str
    """A path, or the name of a repository on the hub."""
    special_tokens: tuple[str, ...]
    stamps: tuple[tuple[Path, Stamp], ...] = ()


@dataclass(frozen=True)
class Identity:
    """What decides the ids that a tokenizer gives. Saving it again, or in another form, changes nothing."""

    text: str
    """A digest of the vocabulary, the merges and the ids of some probes."""
    chat: str
    """A digest of the ids and the masks of some conversations."""
    opening: tuple[int, ...]
    """The special tokens that the tokenizer itself puts before a text."""
    closing: tuple[int, ...]
    pad: int | None


class RootTokenizer:
    def __init__(self, loaded: LoadedTokenizer) -> None:
        self._loaded, configured = loaded, loaded.of_transformers
        template = configured.chat_template
        self._template = template.get("default") if isinstance(template, dict) else template
        self.encoder = TextEncoder(loaded.pipeline)
        self.chat = Chat(loaded.pipeline, self._template, configured.special_tokens_map)
        opening, closing = _added_around_a_text(configured)
        digests = self._digest_for_text(), self._digest_for_chat()
        self.identity = Identity(*digests, opening, closing, configured.pad_token_id)

    def _digest_for_text(self) -> str:
        description = self._loaded.pipeline.description
        model = description["model"]
        added = {one["content"]: one for one in description["added_tokens"]}
        ids = model["vocab"]
        if isinstance(ids, list):  # Unigram has pairs of a token and its score
            ids = {piece: id_ for id_, (piece, _) in enumerate(ids)}
        ids = ids | {content: token["id"] for content, token in added.items()}
        special = {content for content, token in added.items() if token["special"]}
        ordinary = sorted(item for item in ids.items() if item[0] not in special)
        merges = [one if isinstance(one, str) else " ".join(one) for one in model.get("merges", ())]
        return _digest([ordinary, merges, self.encoder.exact(_PROBE_TEXTS).ids.tolist()])

    def _digest_for_chat(self) -> str:
        # Some templates print today's date.
        variables = self._loaded.of_transformers.special_tokens_map | {"strftime_now": str}
        chat, results = Chat(self._loaded.pipeline, self._template, variables), []
        for roles in _PROBE_ROLES:
            with suppress(ConversationError):
                rendered = chat.render(
                    [{"role": role, "content": f" A {role}. "} for role in roles]
                )
                results += [[ids, mask.tolist()] for ids, mask in chat.encode([rendered])]
        return _digest(results)


_last_loaded: dict[Identity, RootTokenizer] = {}
"""The tokenizer that this process loaded last. Loading takes seconds, and a builder may have many files."""


def identify(progress: Progress, request: TokenizerRequest) -> Identity:
    """Load the tokenizer, and return its identity. This is a task."""
    progress.begin("the tokenizer")
    source, location = request.source, request.location
    if isinstance(location, str):
        location = download(source, location)
    with unchanged(dict(request.stamps)):
        files = read_files(location) if source and location.exists() else {}
    if not files:
        raise no_tokenizer_error(request)
    shown = source if isinstance(request.location, str) else str(location)
    try:
        loaded = load_for_command(shown, files, request.special_tokens, only_bpe=False)
    except NotBpeError:
        cause = "it has no tokenizer.json, and transformers cannot make one of it"
        raise InputError(shown, cause, "Save it with a tokenizer.json") from None
    tokenizer = RootTokenizer(loaded)
    _last_loaded.clear()
    _last_loaded[tokenizer.identity] = tokenizer
    return tokenizer.identity


def tokenizer_with(
    identity: Identity, progress: Progress, request: TokenizerRequest
) -> RootTokenizer:
    """Return the tokenizer that was found to have this identity."""
    if identity not in _last_loaded and identify(progress, request) != identity:
        raise InputChangedError
    return _last_loaded[identity]


def no_tokenizer_error(request: TokenizerRequest) -> InputError:
    if not request.source:
        cause = "it is false, so there is no tokenizer for the text"
        return InputError("shardfeed.toml", cause, "Set it to a tokenizer", "bpe.source")
    return InputError(request.location, "there is no tokenizer here, and text needs one", _SAVE_ONE)


def _added_around_a_text(configured: Any) -> tuple[tuple[int, ...], tuple[int, ...]]:
    encoded = configured("a", return_special_tokens_mask=True)
    ids, is_added = encoded["input_ids"], encoded["special_tokens_mask"]
    own = [at for at in range(len(ids)) if not is_added[at]] or [len(ids)]
    return tuple(ids[: own[0]]), tuple(ids[own[-1] + 1 :])


def _digest(value: object) -> str:
    return digest_of(json.dumps(value).encode())

"""The decoders with which commands show token ids as text."""

import itertools
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from shardfeed.clients.client import Client
from shardfeed.daemon.config.load import load_config
from shardfeed.daemon.config.schema import CONFIG_NAME, ENCODER_NAME
from shardfeed.daemon.jobs.encoder.layout import TOKEN_IS_MISSING
from shardfeed.daemon.jobs.encoder.reader import EncoderReader
from shardfeed.daemon.jobs.tokenizer.job import source_location
from shardfeed.daemon.jobs.tokenizer.loader import load_for_command
from shardfeed.daemon.jobs.tokenizer.source import download, read_files, tokenizer_of_other_kind
from shardfeed.daemon.problems import InputError
from shardfeed.protocol.endpoint import DEFAULT_STATE_DIR

_SIGNS_OF_A_ROOT = CONFIG_NAME, DEFAULT_STATE_DIR, "tokenizer"


class Decoder(NamedTuple):
    has: Callable[[int], bool]
    decode: Callable[[list[int]], str]

    def text_of(self, ids: Sequence[int]) -> str:
        """Return the text of the ids. An id that the tokenizer lacks is shown as `<id N>`."""
        return "".join(
            self.decode(list(run)) if is_known else "".join(f"<id {id_}>" for id_ in run)
            for is_known, run in itertools.groupby(ids, self.has)
        )


def root_above(file: Path) -> Path:
    """Return the data root that a file lies in."""
    for folder in file.absolute().parents:
        if any((folder / sign).exists() for sign in _SIGNS_OF_A_ROOT):
            return folder
    cause = f"no folder above it has a {CONFIG_NAME} or a tokenizer, so there is none to decode it"
    raise InputError(file, cause, "Give its path within its data root, or leave out --text")


def decoder_of_root(root: Path) -> Decoder:
    """Load the root's tokenizer as the daemon does, which takes seconds, and return its decoder."""
    config = load_config(root)
    if config.bpe.is_off:
        cause = "it is false, so the root has no tokenizer to decode with"
        raise InputError(config.file, cause, "Set it to the shards' tokenizer", "bpe.source")
    source, location = config.bpe.source, source_location(config)
    if isinstance(location, str):
        location = download(source, location)
    if not location.exists():
        raise InputError(
            location, "there is no tokenizer here", "Save one there, or set bpe.source"
        )
    files, added = read_files(location), tuple(config.bpe.special_tokens)
    if (backend := tokenizer_of_other_kind(files)) is None:
        backend = load_for_command(str(location), files, added).backend
    return Decoder(
        set(backend.get_vocab().values()).__contains__,
        lambda ids: str(backend.decode(ids, skip_special_tokens=False)),
    )


def decoder_of_daemon(client: Client) -> Decoder:
    """Return a decoder from the daemon's encoder file. The tokenizer's own files may be on another host."""
    with tempfile.TemporaryDirectory(prefix="shardfeed-") as scratch:
        client.fetch(ENCODER_NAME, scratch)
        try:
            reader = EncoderReader(Path(scratch, ENCODER_NAME).read_bytes())
        except ValueError as failure:
            raise InputError(ENCODER_NAME, str(failure), "Upgrade shardfeed on this host") from None
    known = ((reader.file.tokens[:-1] & TOKEN_IS_MISSING) == 0).nonzero()[0].tolist()
    return Decoder(set(known).__contains__, lambda ids: reader.decode(ids).decode(errors="replace"))

"""`shardfeed inspect` of one file."""

import hashlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from shardfeed.daemon.cli.decoders import Decoder, decoder_of_root, root_above
from shardfeed.daemon.cli.inspection.tokenizers import (
    describe_encoder,
    describe_tokenizer,
    is_tokenizer,
)
from shardfeed.daemon.jobs.bpe.table import NARROW, WIDE, BpeTable
from shardfeed.daemon.jobs.encoder.layout import MAGIC as ENCODER_MAGIC
from shardfeed.daemon.jobs.shards.contents.guesses import ends_in_zeros
from shardfeed.daemon.jobs.shards.contents.head import first_documents
from shardfeed.daemon.jobs.shards.contents.layout import (
    NotAShardError,
    ShardFile,
    ShardLayout,
    open_shard,
)
from shardfeed.daemon.jobs.shards.contents.separator_position import shown_position
from shardfeed.daemon.jobs.shards.contents.separators import likely_separator
from shardfeed.daemon.jobs.shards.folder import identify_by_name
from shardfeed.daemon.jobs.shards.formats import guess_dtype, recognise
from shardfeed.daemon.problems import InputError
from shardfeed.protocol.streams.tokens.names import is_shard_name
from shardfeed.protocol.streams.validation.format import Manifest

_DOCUMENTS_SHOWN, _TOKENS_SHOWN, _TOKENS_DECODED = 3, 12, 200
_MAX_JSON_BYTES = 1 << 28
_GIVE_A_KNOWN_KIND = (
    "Give a data root, a shard, a val.bin, a tokenizer, a BPE table or an encoder file"
)
_BEYOND_THE_TABLE = """\
The encoder file holds the whole tokenizer. With the table alone, a C reader must:
  1. find the added tokens (special tokens among them) in the text first, and emit their ids whole;
  2. normalise and split the rest as the tokenizer's normalizer and pre-tokenizer do;
  3. turn each piece into its first ids, then apply the merges, the earliest first, within the piece;
  4. implement byte_fallback and ignore_merges, if the build warned that they are on."""


def describe(
    path: Path, dtype: str | None, separator: int | None, text: bool = False
) -> Iterator[str]:
    """Yield the lines that say what the file holds. With `text`, documents are decoded."""
    if dtype is None and separator is None and is_tokenizer(path):
        yield from describe_tokenizer(path)
        return
    if path.exists() and not path.is_file():
        raise InputError(
            path,
            "it is not a file, a data root or a tokenizer's folder",
            f"{_GIVE_A_KNOWN_KIND}. To make a root of a folder, run `shardfeed init`",
        )
    with open(path, "rb") as file:
        magic = file.read(4)
    if not magic:
        raise InputError(path, "it is empty", _GIVE_A_KNOWN_KIND)
    if magic in (NARROW, WIDE):
        yield from _describe_table(path)
    elif magic == ENCODER_MAGIC:
        yield from describe_encoder(path)
    elif manifest := _manifest_of(path):
        yield from _describe_val(path, manifest)
        if text:
            yield from _describe_val_documents(path, manifest, decoder_of_root(root_above(path)))
    else:
        try:
            # Whoever gives a dtype or a separator takes it for a shard, as `shards.include` may.
            if dtype is None and separator is None:
                if not is_shard_name(path.name):
                    raise NotAShardError("going by its name, a file of another kind")
                if known := identify_by_name(path.name):
                    raise NotAShardError(f"going by its name, {known}")
            yield from _describe_shard(
                path, dtype, separator, decoder_of_root(root_above(path)) if text else None
            )
        except NotAShardError as what:
            raise InputError(
                path, f"it is {what}, not a shard", "The daemon passes over it; see shards.include"
            ) from None


def _describe_table(path: Path) -> Iterator[str]:
    data = path.read_bytes()
    try:
        entries, merges = BpeTable.unpack(data)
    except ValueError as failure:
        raise InputError(path, f"it is a damaged BPE table: {failure}", "Export it again") from None
    yield f"{path}: a BPE table, with {4 if data[:4] == WIDE else 2}-byte ids in its merges"
    yield f"Tokens: {len(entries):,}, the longest of {max(map(len, entries), default=0):,} bytes"
    yield f"Merges: {len(merges):,}" + ("" if merges else " (without merges it cannot encode text)")
    for left, right, merged in merges[:3]:
        shown = (repr(entries[i].decode(errors="backslashreplace")) for i in (left, right, merged))
        yield "  {} + {} = {}".format(*shown)
    yield f"SHA-256: {hashlib.sha256(data).hexdigest()}"
    yield from _BEYOND_THE_TABLE.splitlines()


def _manifest_of(path: Path) -> Manifest | None:
    """Return the val.json beside the file, if there is one."""
    beside = path.parent / f"{path.stem}.json"
    try:
        if beside != path and beside.is_file() and beside.stat().st_size <= _MAX_JSON_BYTES:
            return Manifest.parse(beside.read_bytes())
    except (OSError, ValueError, LookupError, TypeError, RecursionError):
        pass
    return None


def _describe_val(path: Path, manifest: Manifest) -> Iterator[str]:
    with open(path, "rb") as file:
        if hashlib.file_digest(file, "sha256").hexdigest() != manifest.sha256:
            cause = f"it does not match the digest in {path.stem}.json"
            raise InputError(
                path, cause, "Fetch both again at one version, or run `shardfeed build`"
            )
    layout, dtype, separator = manifest.encoding
    yield f"{path}: a validation set that matches {path.stem}.json"
    yield f"Format: {layout}"
    yield f"Dtype: {dtype}"
    yield f"Tokens: {manifest.tokens:,}"
    yield f"Separator: {separator}"
    yield f"Documents: {sum(source.documents for source in manifest.sources):,}"
    for name, start, end, documents, _ in manifest.sources:
        yield f"  {name}: {documents:,} documents, tokens {start:,} to {end:,}"


def _describe_val_documents(path: Path, manifest: Manifest, decoder: Decoder) -> Iterator[str]:
    with open_shard(path, manifest.encoding.dtype) as file:
        dtype = np.dtype(manifest.encoding.dtype).newbyteorder("<")
        layout = ShardLayout("val.bin", dtype, len(manifest.header), manifest.tokens)
        yield from _describe_documents(file, layout, manifest.encoding.separator, decoder)


def _describe_shard(
    path: Path, dtype: str | None, separator: int | None, decoder: Decoder | None
) -> Iterator[str]:
    with open_shard(path, dtype or guess_dtype(path, separator)) as file:
        layout = recognise(file)
        yield f"{path}: a shard"
        yield f"Format: {layout.format}"
        guessed = " (a guess: the file has no header)" if layout.assumed and not dtype else ""
        yield f"Dtype: {layout.dtype.name}{guessed}"
        yield f"Tokens: {layout.tokens:,}"
        if ends_in_zeros(file, layout):
            yield "It ends in a long run of zeros, so it looks unfinished."
        if (likely := likely_separator(file, layout)) is not None:
            yield f"Likely separator: {likely.token}"
            yield from _describe_documents(
                file, layout, likely.token if separator is None else separator, decoder
            )


def _describe_documents(
    file: ShardFile, layout: ShardLayout, separator: int, decoder: Decoder | None
) -> Iterator[str]:
    position = shown_position(file, layout, separator, is_first=True)
    before = position is not None and position.is_before
    try:
        documents = first_documents(file, layout, separator, before, _DOCUMENTS_SHOWN)
    except InputError as failure:
        yield f"No document can be shown: {failure.problem.cause}."
        return
    by = "its index" if layout.documents else f"the separator {separator}"
    yield f"First documents, by {by}:" if documents else f"No whole document, by {by}."
    shown = _TOKENS_DECODED if decoder else _TOKENS_SHOWN
    for start, stop, _ in documents:
        ids = file.read(layout, start, min(stop, start + shown)).tolist()
        content = decoder.text_of(ids) if decoder else " ".join(map(str, ids))
        yield f"  {stop - start:,} tokens at {start:,}: {content}{' ...' if stop - start > shown else ''}"

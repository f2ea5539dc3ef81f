"""How val.bin is made from pieces: the plan, and the builder's tasks that carry it out."""

import hashlib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from shardfeed.daemon.jobs.shards.survey_task import StoredHead
from shardfeed.daemon.jobs.shards.val_sources import ValSelection, documents_taken
from shardfeed.daemon.problems import InputError
from shardfeed.daemon.store.objects import Entry, ListForm, Store
from shardfeed.daemon.store.outputs import Output, Published
from shardfeed.daemon.workers.heartbeat import Progress
from shardfeed.protocol.objects import version_of
from shardfeed.protocol.streams.validation.format import (
    Encoding,
    Manifest,
    Source,
    val_json,
)
from shardfeed.protocol.streams.validation.piece import Piece, joined

MAX_VAL_TOKENS = 1 << 30
_CACHE_BYTES = 128 << 20

# The tokens of the last version's pieces. With them, the next landing need not read each piece again.
_cached: dict[str, bytes] = {}

# These are plain tuples for speed: each landing makes one for every source and sends it to the builder.
Part = tuple[str, int, int]
"""A piece's key, the number of its documents, and how many of them are taken."""
Plan = list[tuple[str, tuple[Part, ...]]]
"""The name and the parts of each source of val.bin."""


@dataclass(frozen=True)
class ValVersion:
    """The catalog's record of a version of val.bin. `key` is that of its manifest in the store."""

    key: str
    joined_pieces: tuple[str, ...]
    """The pieces that were cut or joined from heads for this version. No survey keeps them in the store."""
    sources: int
    documents: int
    tokens: int


class Assembled(NamedTuple):
    version: ValVersion
    published: list[Published]
    """The files that were written. The list is empty if they could not be written."""


def plan_val(selection: ValSelection, heads: Mapping[str, StoredHead], documents: int) -> Plan:
    """Decide how many documents each head gives, up to `documents` for each source.

    A source that has no head is left out.
    """
    plan: Plan = []
    for source, shards in selection.sources:
        taken = documents_taken(shards, heads, documents)
        if parts := tuple(
            [(heads[name].piece, heads[name].documents, count) for name, count in taken]
        ):
            plan.append((source, parts))
    return plan


def documents_in(parts: tuple[Part, ...]) -> int:
    return sum([taken for _, _, taken in parts])


def assemble(
    progress: Progress,
    store: Store,
    outputs: list[Output],
    encoding: Encoding,
    plan: Plan,
    must_publish: bool = True,
) -> Assembled:
    """Store the version that `plan` describes, and write it out.

    A root's first version is stored even if it cannot be written out (`must_publish` is false),
    since a run that starts meanwhile needs a version to pin.
    """
    val_bin, json_output = outputs
    progress.begin(val_bin.name, len(plan))
    width, end, made, rows, body = encoding.width, 0, [], [], []
    contents: dict[str, bytes] = {}
    for name, parts in plan:
        piece, documents, taken = parts[0]
        if len(parts) > 1 or taken < documents:
            piece, taken = _join(store, parts, width), documents_in(parts)
            made.append(piece)
        if (tokens := _cached.get(piece)) is None:
            tokens = Piece.parse(store.read(piece)).tokens
            progress.tick()
        contents[piece] = tokens
        body.append(tokens)
        start, end = end, end + len(tokens) // width
        # Making a `Source` of each row takes time, so that waits until val.bin has been written.
        rows.append((name, start, end, taken, piece))
        if end > MAX_VAL_TOKENS:
            cause = f"it would pass the limit of {MAX_VAL_TOKENS:,} tokens"
            raise InputError(val_bin.path, cause, "Lower val.docs_per_source, or set val.group_by")
    _cached.clear()
    if end * width <= _CACHE_BYTES:
        _cached.update(contents)

    whole = [encoding.header(end), *body]
    published = []
    write_errors = () if must_publish else (OSError,)
    with suppress(*write_errors):
        published.append(val_bin.publish(whole))
    digest = hashlib.sha256()
    for part in whole:
        digest.update(part)
    sources = list(map(Source._make, rows))
    dumped = Manifest(encoding, digest.hexdigest(), sources).dump()
    key = store.put("val", dumped)
    if published:
        published.append(json_output.publish([val_json(version_of(key), dumped)]))
    documents = sum([source.documents for source in sources])
    return Assembled(ValVersion(key, tuple(made), len(sources), documents, end), published)


def restore(progress: Progress, store: Store, outputs: list[Output], key: str) -> list[Published]:
    """Write a stored version out again."""
    manifest = Manifest.parse(store.read(key))
    plan: Plan = [(s.name, ((s.piece, s.documents, s.documents),)) for s in manifest.sources]
    return assemble(progress, store, outputs, manifest.encoding, plan).published


def withdraw(progress: Progress, outputs: list[Output]) -> list[Published]:
    """Remove val.bin and val.json."""
    progress.begin(outputs[0].name)
    return [output.withdraw(lambda _: True) for output in outputs]


def pieces_of(store: Store, key: str) -> list[str]:
    """Return the keys of the pieces that a stored manifest refers to."""
    return [source.piece for source in Manifest.parse(store.read(key)).sources]


def _as_entries(manifest: bytes) -> list[Entry]:
    parsed = Manifest.parse(manifest)
    sources = [
        (name, end - start, documents, piece)
        for name, start, end, documents, piece in parsed.sources
    ]
    return [(None, parsed.sha256, *parsed.encoding), *sources]


def _as_manifest(entries: list[Entry]) -> bytes:
    (_, sha256, *encoding), *others = entries
    sources, end = [], 0
    for name, length, documents, piece in others:
        sources.append(Source(name, end, end := end + length, documents, piece))
    return Manifest(Encoding(*encoding), sha256, sources).dump()


def _pieces_in(entries: Iterable[Entry]) -> list[str]:
    return [entry[-1] for entry in entries if entry[0] is not None]


VAL_AS_LIST = ListForm(_as_entries, _as_manifest, _pieces_in)
"""The first entry has None, the digest and the encoding. Each other one is a source, with its length."""


def _join(store: Store, parts: tuple[Part, ...], width: int) -> str:
    pieces = [(Piece.parse(store.read(piece)), taken) for piece, _, taken in parts]
    return store.put("piece", joined(pieces, width).dump())

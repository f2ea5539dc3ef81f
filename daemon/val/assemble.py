"""Builder tasks that put val.bin and val.json together from pieces. No shard is read."""

import hashlib
from typing import NamedTuple

from shardfeed.daemon.building.builder import Progress
from shardfeed.daemon.problems import InputError
from shardfeed.daemon.store.objects import Store
from shardfeed.daemon.store.outputs import Output, Published
from shardfeed.daemon.val.sources import Parts, Plan
from shardfeed.protocol.objects import version_of
from shardfeed.protocol.streams.validation.manifest import Encoding, Manifest, Source, val_json
from shardfeed.protocol.streams.validation.piece import join_pieces, tokens_in

MAX_VAL_TOKENS = 1 << 30
_CACHE_BYTES = 128 << 20

# The pieces of the last version, which spare the next landing a read for each source.
_cached: dict[str, bytes] = {}


class Assembled(NamedTuple):
    key: str
    joined_pieces: tuple[str, ...]
    sources: int
    documents: int
    tokens: int
    outputs: tuple[Published, Published]


def assemble(
    progress: Progress, store: Store, outputs: tuple[Output, Output], encoding: Encoding, plan: Plan
) -> Assembled:
    progress.begin("val.bin", len(plan))
    width, end, joined, rows = encoding.width, 0, [], []
    contents: dict[str, bytes] = {}
    for name, parts in plan:
        piece, documents, taken = parts[0]
        if len(parts) > 1 or taken < documents:
            piece, taken = _join(store, parts, width), sum(part[2] for part in parts)
            joined.append(piece)
        if (tokens := _cached.get(piece)) is None:
            tokens = tokens_in(store.read(piece))
            progress.tick()
        contents[piece] = tokens
        rows.append((name, end, end := end + len(tokens) // width, taken, piece))
        if end > MAX_VAL_TOKENS:
            cause = f"it would pass the limit of {MAX_VAL_TOKENS:,} tokens"
            raise InputError(
                outputs[0].path, cause, "Lower val.docs_per_source, or set val.group_by"
            )
    _cached.clear()
    _cached.update(contents if end * width <= _CACHE_BYTES else {})

    parts_of_file = [encoding.header(end), *[contents[row[4]] for row in rows]]
    published = outputs[0].publish(parts_of_file)
    digest = hashlib.sha256()
    for part in parts_of_file:
        digest.update(part)
    manifest = Manifest(encoding, digest.hexdigest(), list(map(Source._make, rows)))
    dumped = manifest.dump()
    key = store.put("val", dumped)
    described = outputs[1].publish([val_json(version_of(key), dumped)])
    documents = sum([row[3] for row in rows])
    return Assembled(key, tuple(joined), len(rows), documents, end, (published, described))


def restore(
    progress: Progress, store: Store, outputs: tuple[Output, Output], key: str
) -> Assembled:
    """Write a stored version out again."""
    manifest = Manifest.parse(store.read(key))
    plan: Plan = [(s.name, ((s.piece, s.documents, s.documents),)) for s in manifest.sources]
    return assemble(progress, store, outputs, manifest.encoding, plan)


def _join(store: Store, parts: Parts, width: int) -> str:
    pieces = [(store.read(piece), taken) for piece, _, taken in parts]
    return store.put("piece", join_pieces(pieces, width))

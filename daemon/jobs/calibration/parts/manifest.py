"""Which of a set's compiled parts make up its next version, and how its rows are framed."""

from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from shardfeed.daemon.config.schema import Calibration
from shardfeed.daemon.file_io import write_at
from shardfeed.daemon.jobs.calibration.compiler import CompiledSet, is_tolerable
from shardfeed.daemon.jobs.calibration.framing import Framing
from shardfeed.daemon.jobs.calibration.parts.compiler import CompiledPart
from shardfeed.daemon.jobs.tokenizer.root_tokenizer import Identity
from shardfeed.daemon.problems import Problem, error, warning
from shardfeed.daemon.store.objects import Store
from shardfeed.daemon.workers.heartbeat import Progress
from shardfeed.protocol.files import sync_to_disk
from shardfeed.protocol.objects import digest_of, version_of
from shardfeed.protocol.streams.calibration.layouts import PART_KIND, Manifest, PartEntry, parts_of
from shardfeed.protocol.text import listed

Parts = Mapping[Path, CompiledPart]
"""A set's parts in their order, each by the path of the file that has its vectors."""


class Draft(NamedTuple):
    """A version of a set that has yet to be stored."""

    manifest: bytes
    compiled: CompiledSet


def fitting_parts(parts: Parts, in_service: CompiledSet | None) -> tuple[Parts, list[Problem]]:
    """Return the parts that can be served together, and the problems of the others and of their rows."""
    parts = {path: part for path, part in parts.items() if part.rows}
    shapes = Counter(map(_shape, parts.values()))
    width_now = in_service.width if in_service else None
    usual = max(shapes, key=lambda shape: (shapes[shape], shape[0] == width_now), default=None)
    problems = [
        error(
            path,
            f"it has {_in_words(_shape(part))}, and the set's other parts have {_in_words(usual)}",
            "Embed it as they were embedded, or move it to a set of its own",
        )
        for path, part in parts.items()
        if usual and _shape(part) != usual
    ]
    parts = {path: part for path, part in parts.items() if _shape(part) == usual}
    problems += _problems_of_rows(parts)
    left_out = {problem.file for problem in problems if problem.level == "error"}
    return {path: part for path, part in parts.items() if str(path) not in left_out}, problems


def draft_of(name: str, parts: Parts, settings: Calibration, identity: Identity | None) -> Draft:
    """Return the version that these fitting parts make. Of `settings`, only the keys that are set apply."""
    own, first = list(parts.values()), next(iter(parts.values()))
    opening, closing = (identity.opening, identity.closing) if identity else ((), ())
    query, doc = (
        getattr(settings, key) if settings.is_set(key) else None
        for key in ("query_prefix", "doc_prefix")
    )
    manifest = Manifest(
        name,
        rows=sum([part.rows for part in own]),
        samples=sum([part.samples for part in own]),
        width=first.width,
        tokens=sum([part.tokens for part in own]),
        query_prefix=query,
        doc_prefix=doc,
        eos=closing[-1] if all(part.is_closed for part in own) else None,
        pad=settings.pad if settings.is_set("pad") else (identity and identity.pad) or 0,
        parts=[
            PartEntry(
                version_of(one.key), one.rows, one.samples, one.tokens, len(opening) * one.is_opened
            )
            for one in own
        ],
        has_queries=first.has_queries,
        longest=max(part.longest for part in own),
        tokenizer=identity.text if identity else None,
    )
    usual = opening if all(part.is_opened for part in own) else ()
    query_shown, doc_shown = (usual if prefix is None else tuple(prefix) for prefix in (query, doc))
    framing = Framing(
        query_shown, doc_shown, None, manifest.eos, manifest.pad, padding_removed=False
    )
    key = f"calibration/{digest_of(data := manifest.pack())}"
    return Draft(
        data, CompiledSet(key, manifest.samples, first.width, (), framing, first.full_width)
    )


def store_draft(progress: Progress, store: Store, draft: Draft) -> CompiledSet:
    """Store the manifest. This is a task, since it waits for the disk."""
    progress.begin("a set's manifest")
    with store.scratch_file() as (scratch, descriptor):
        write_at(descriptor, draft.manifest, 0)
        sync_to_disk(descriptor)
        store.adopt(draft.compiled.key, scratch)
    return draft.compiled


def keys_of_parts(store: Store, key: str) -> list[str]:
    """Return the keys of the parts that a stored set refers to."""
    return [f"{PART_KIND}/{version}" for version in parts_of(store.path(key))]


def _shape(part: CompiledPart) -> tuple[int, bool]:
    return part.width, part.has_queries


def _in_words(shape: tuple[int, bool]) -> str:
    width, has_queries = shape
    return f"{'two vectors' if has_queries else 'one vector'} of width {width:,} for each text"


def _problems_of_rows(parts: Parts) -> Iterator[Problem]:
    """Yield a warning for each part with unusable rows. If the set loses many, the worst are errors."""
    rows = sum([part.rows for part in parts.values()])
    lost = rows - sum([part.samples for part in parts.values()])
    for path, part in parts.items():
        if not (own := part.rows - part.samples):
            continue
        cause = f"{own:,} of {part.rows:,} rows lack a text, or a finite vector other than zero"
        more = (
            f" and {own - len(part.first_unusable):,} more"
            if own > len(part.first_unusable)
            else ""
        )
        place = f"row {listed(part.first_unusable, len(part.first_unusable))}{more} (from 0)"
        if is_tolerable(lost, rows) or own * rows < lost * part.rows:
            yield warning(path, f"{cause}, and are left out", "Embed those samples again", place)
        else:
            cause += f", so the set would lose {lost:,} of its {rows:,} samples"
            yield error(path, cause, "Embed those samples again, or remove them", place)

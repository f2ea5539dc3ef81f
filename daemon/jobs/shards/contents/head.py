"""A shard's head: finding its first documents, and joining them as val.bin holds them."""

from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np

from shardfeed.daemon.jobs.shards.contents.layout import Documents, ShardFile, ShardLayout, Tokens
from shardfeed.daemon.jobs.shards.contents.masks import LossMask
from shardfeed.daemon.jobs.shards.contents.separators import likely_separator
from shardfeed.daemon.problems import InputError
from shardfeed.protocol.streams.documents import Flags
from shardfeed.protocol.streams.shuffle import Ints

MAX_DOCUMENT_TOKENS = 1 << 24
"""The longest document. A shard is searched no further than this for its next separator."""
MAX_HEAD_TOKENS = 1 << 27


class Document(NamedTuple):
    """Where a document lies in its shard, counted in tokens."""

    start: int
    stop: int
    """The end of the document's own tokens."""
    end: int
    """The end of the separator that closes the document, if one does."""


def listed_documents(file: ShardFile, layout: ShardLayout, separator: int) -> Documents | None:
    """Return the documents of the shard's own index, or None if its separators must be followed."""
    has_separators = layout.is_chunked and (file.read(layout, 0, 1 << 20) == separator).any()
    return None if has_separators else layout.documents


def first_documents(
    file: ShardFile, layout: ShardLayout, separator: int, before: bool, wanted: int
) -> list[Document]:
    """Return up to `wanted` whole documents that are not empty. The rest of the shard is not searched.

    `before` says that separators come before their documents.
    """
    if listed := listed_documents(file, layout, separator):
        found = _documents_by_index(file, layout, listed, separator, before)
    else:
        found = _documents_by_separator(file, layout, separator, before)
    documents = []
    for document in islice(found, wanted):
        if document.stop - document.start > MAX_DOCUMENT_TOKENS:
            raise _too_long_error(file, document.start)
        if document.end > MAX_HEAD_TOKENS:
            raise InputError(
                file.path,
                f"its first {wanted:,} documents pass the limit of {MAX_HEAD_TOKENS:,} tokens",
                "Lower val.docs_per_source",
            )
        documents.append(document)
    return documents


def held_out_tokens(layout: ShardLayout, documents: list[Document], wanted: int) -> int:
    """Return how many tokens a head of `wanted` documents keeps out of training.

    A shard that has fewer documents than that is held out whole.
    """
    if not wanted:
        return 0
    return documents[wanted - 1].end if len(documents) >= wanted else layout.tokens


def join_documents(
    file: ShardFile, layout: ShardLayout, documents: list[Document], separator: int, dtype: str
) -> tuple[Tokens, Ints]:
    """Return the documents in val.bin's dtype, each followed by one separator, and where each ends."""
    ends = np.cumsum([stop - start + 1 for start, stop, _ in documents])
    result = np.empty(ends[-1], np.dtype(dtype).newbyteorder("<"))
    highest = min(np.iinfo(result.dtype).max, (1 << 31) - 1)
    may_not_fit = layout.dtype.kind == "i" or np.iinfo(layout.dtype).max > highest
    for (start, stop, _), end in zip(documents, ends.tolist(), strict=True):
        tokens = file.read(layout, start, stop)
        if may_not_fit and not 0 <= int(tokens.min()) <= int(tokens.max()) <= highest:
            at = int(tokens.argmin() if tokens.min() < 0 else tokens.argmax())
            fits_wider = 0 <= int(tokens[at]) < 1 << 31
            raise InputError(
                file.path,
                f'the token {tokens[at]} does not fit shards.dtype = "{dtype}"',
                'Set shards.dtype = "uint32"' if fits_wider else "Ids go from 0 to 2,147,483,647",
                f"token {start + at:,}",
            )
        result[end - 1 - len(tokens) : end - 1] = tokens
    result[ends - 1] = separator
    return result, ends


def joined_mask(mask: LossMask | None, documents: list[Document]) -> Flags | None:
    """Return the loss mask of what `join_documents` gives, or None if it would leave nothing out.

    A separator that val.bin adds is not trained on.
    """
    if mask is None or (flags := mask.read(0, documents[-1].end)).all():
        return None
    parts = [
        np.append(flags[start:stop], stop < end and flags[stop]) for start, stop, end in documents
    ]
    return np.concatenate(parts)


def no_document_error(
    file: ShardFile, layout: ShardLayout, separator: int, searched: int
) -> InputError:
    """Return the error for a shard that has no whole document in its first `searched` tokens."""
    if layout.documents:
        return InputError(file.path, "its index lists no document with a token", "Remove it")
    likely = likely_separator(file, layout)
    hint = f"The likely separator is {likely.token}. " if likely else ""
    if (file.read(layout, 0, min(searched, 1 << 20)) == separator).any():
        is_another = likely and likely.is_convincing and likely.token != separator
        remedy = f"{hint}Set shards.separator" if is_another else "Check shards.separator_position"
        return InputError(
            file.path,
            f"it holds no whole document delimited by shards.separator = {separator}",
            f"{remedy}, or list the shard in val.exclude",
        )
    limit = ""
    if searched < layout.tokens:
        limit = f" in its first {MAX_DOCUMENT_TOKENS:,} tokens, the search limit"
    return InputError(
        file.path,
        f"shards.separator = {separator} never occurs{limit}",
        f"{hint}Set shards.separator, or list the shard in val.exclude if it has none",
    )


def _documents_by_separator(
    file: ShardFile, layout: ShardLayout, separator: int, before: bool
) -> Iterator[Document]:
    # With separators before documents, whatever precedes the first one is a fragment.
    start = None if before else 0
    offset, length, last_found = 0, 1 << 14, 0
    while offset < layout.tokens:
        marks = offset + np.flatnonzero(file.read(layout, offset, offset + length) == separator)
        if len(marks):
            starts = np.concatenate([[marks[0] if start is None else start], marks[:-1] + 1])
            whole = marks > starts
            for first, stop in zip(starts[whole].tolist(), marks[whole].tolist(), strict=True):
                last_found = stop + 1
                yield Document(first, stop, last_found)
            start = int(marks[-1]) + 1
        offset, length = offset + length, min(2 * length, 1 << 20)
        file.tick()
        if min(offset, layout.tokens) - last_found > MAX_DOCUMENT_TOKENS + 1:
            if last_found:
                raise _too_long_error(file, last_found)
            raise no_document_error(file, layout, separator, MAX_DOCUMENT_TOKENS)


def _documents_by_index(
    file: ShardFile, layout: ShardLayout, documents: Documents, separator: int, before: bool
) -> Iterator[Document]:
    """Yield the documents that the index lists, without the separators at their edges."""
    for start, end in documents():
        if end - start > MAX_DOCUMENT_TOKENS + 1:
            raise _too_long_error(file, start)
        content = file.read(layout, start, end) != separator
        file.tick()
        if content.any():
            first = start + int(content.argmax()) if before else start
            yield Document(first, end - int(content[::-1].argmax()), end)


def _too_long_error(file: ShardFile, start: int) -> InputError:
    return InputError(
        file.path,
        f"a document passes the limit of {MAX_DOCUMENT_TOKENS:,} tokens",
        "Check shards.separator, or list the shard in val.exclude",
        f"token {start:,}",
    )

"""A text file's records as documents: their ids, each with its separator, and their loss masks."""

import json
from collections.abc import Iterator
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardfeed.daemon.jobs.records.lines import Advance
from shardfeed.daemon.jobs.records.reader import Columns, Records, read_records
from shardfeed.daemon.jobs.tokenizer.chat import Chat, ConversationError, Rendered
from shardfeed.daemon.jobs.tokenizer.encoding import Encode, Encoded
from shardfeed.daemon.problems import InputError
from shardfeed.protocol.streams.documents import Flags
from shardfeed.protocol.streams.shuffle import Ints

MAX_DOCUMENT_TOKENS = 1 << 24
_MESSAGES, _TOOLS = "messages", "tools"


class TextSettings(NamedTuple):
    column: str | None
    separator: int
    dtype: str


class Documents(NamedTuple):
    ids: NDArray[np.uint32]
    lengths: Ints
    mask: Flags | None
    """Which of the ids are trained on. It is None for texts, of which all are."""


def text_columns(column: str | None) -> Columns:
    names = [column, _MESSAGES] if column else [_MESSAGES, "text", "content"]
    return Columns(names, "text.column", "A prompt and its reply must be written as `messages`")


class DocumentReader:
    """Reads one file's documents, and counts the records that give none."""

    def __init__(self, path: Path, settings: TextSettings, encode: Encode, chat: Chat) -> None:
        self._path, self._settings, self._encode, self._chat = path, settings, encode, chat
        self._columns = text_columns(settings.column)
        self.skipped = 0

    def read(self, advance: Advance) -> Iterator[Documents]:
        has_conversation = has_reply = False
        for records in read_records(self._path, self._columns, advance, also=[_TOOLS]):
            contents = [(at, self._content(records, at)) for at in range(len(records.records))]
            filled = [(at, content) for at, content in contents if content]
            self.skipped += len(contents) - len(filled)
            for is_text, group in groupby(filled, lambda pair: isinstance(pair[1], str)):
                indexes, run = zip(*group, strict=True)
                documents = self._texts(list(run)) if is_text else self._conversations(run)
                self._require_fit(documents, records, indexes)
                if documents.mask is not None:
                    has_conversation, has_reply = True, has_reply or bool(documents.mask.any())
                yield self._without_empty(documents)
                advance(0)
        if has_conversation and not has_reply:
            cause = "none of its conversations has a reply, so nothing of them would be trained on"
            raise InputError(self._path, cause, 'Give the replies the role "assistant"')

    def _content(self, records: Records, at: int) -> str | Rendered | None:
        """Return the record's text or its conversation, or None if it is empty."""
        column, value = records.first_value(at, self._columns)
        if column == _MESSAGES and not (value and isinstance(value, list)):
            column, value = self._text_beside(records, at, value)
        if value is None or value == []:
            return None
        if not (isinstance(value, list) and (column == _MESSAGES or isinstance(value[0], dict))):
            return records.checked_text(at, column, value)
        tools = records.records[at].get(_TOOLS)
        with suppress(TypeError, ValueError, RecursionError):  # tables often hold them as JSON
            tools = json.loads(tools)  # type: ignore[arg-type]
        try:
            rendered = self._chat.render(value, tools if isinstance(tools, list) else None)
        except ConversationError as failure:
            raise records.error(at, *failure.args) from None
        records.checked_text(at, column, rendered.text)
        return rendered

    def _text_beside(self, records: Records, at: int, messages: object) -> tuple[str, Any]:
        """Return the text of a record whose `messages` are empty, or are not a list."""
        names = [name for name in self._columns.names if name != _MESSAGES]
        if not records.records[at].keys().isdisjoint(names):
            return records.first_value(at, self._columns._replace(names=names))
        if messages == []:
            return "", None
        cause = f"its {_MESSAGES!r} is {messages!r:.60}, which is not a list"
        raise records.error(at, cause, "Write a list of objects, each with a role and a content")

    def _texts(self, texts: list[str]) -> Documents:
        ids, lengths = self._encode(texts)
        ends = np.cumsum(lengths)[lengths > 0]
        return Documents(
            np.insert(ids, ends, self._settings.separator), lengths + (lengths > 0), None
        )

    def _conversations(self, conversations: tuple[Rendered, ...]) -> Documents:
        separator, lists, masks = self._settings.separator, [], []
        for ids, mask in self._chat.encode(conversations):
            is_closed = ids[-1:] in ([], [separator])
            lists.append(ids if is_closed else [*ids, separator])
            masks.append(mask if is_closed else np.append(mask, False))
        return Documents(*Encoded.of(lists), np.concatenate(masks))

    def _without_empty(self, documents: Documents) -> Documents:
        """Leave out the texts that gave no id, as one of nothing but spaces may."""
        lengths = documents.lengths[documents.lengths > 0]
        self.skipped += len(documents.lengths) - len(lengths)
        return documents._replace(lengths=lengths)

    def _require_fit(
        self, documents: Documents, records: Records, indexes: tuple[int, ...]
    ) -> None:
        (ids, lengths, _), dtype = documents, self._settings.dtype
        if lengths.max() > MAX_DOCUMENT_TOKENS:
            cause = f"the document passes the limit of {MAX_DOCUMENT_TOKENS:,} tokens"
            raise records.error(indexes[lengths.argmax()], cause, "Split it")
        if ids.max(initial=0) > np.iinfo(dtype).max:
            at = int((ids > np.iinfo(dtype).max).argmax())
            raise records.error(
                indexes[np.cumsum(lengths).searchsorted(at, side="right")],
                f'it has the id {ids[at]}, which does not fit shards.dtype = "{dtype}"',
                'Set shards.dtype = "uint32"',
            )

"""A part's texts as rows of ids: tokenized, or as the part has them."""

from collections.abc import Callable, Iterator
from itertools import compress, groupby
from pathlib import Path

import numpy as np

from shardfeed.daemon.jobs.records.lines import Advance
from shardfeed.daemon.jobs.records.reader import Columns, Records, read_records
from shardfeed.daemon.jobs.tokenizer.encoding import Encode, Encoded
from shardfeed.daemon.jobs.tokenizer.root_tokenizer import Identity

MAX_ROW_TOKENS = 1 << 24
_ATTENTION_MASK = "attention_mask"


def text_columns(named: str | None, *, has_tokenizer: bool) -> Columns:
    """Return the columns to try. With a tokenizer the text comes first, since ids may be the teacher's."""
    usual = ["text", "input_ids"] if has_tokenizer else ["input_ids", "text"]
    return Columns([named] if named else usual, "calibration.text_column")


def read_rows(
    path: Path, columns: Columns, encode: Callable[[list[str]], Encoded], advance: Advance
) -> Iterator[Encoded]:
    """Yield the rows, some at a time. That of a null text has no id."""
    for records in read_records(path, columns, advance, also=[_ATTENTION_MASK]):
        values = [(at, *records.first_value(at, columns)) for at in range(len(records.records))]
        for are_ids, group in groupby(values, lambda one: isinstance(one[2], list | None)):
            run = list(group)
            if are_ids:
                rows = Encoded.of([_checked_ids(records, *one) for one in run])
            else:
                rows = encode([records.checked_text(*one) for one in run])
            if rows.lengths.max() > MAX_ROW_TOKENS:
                cause = f"the row passes the limit of {MAX_ROW_TOKENS:,} tokens"
                raise records.error(run[rows.lengths.argmax()][0], cause, "Shorten it")
            yield rows
            advance(0)


def with_special_tokens(encode: Encode, identity: Identity) -> Encode:
    """Return an encoder that puts around each text what the tokenizer itself does."""
    opening, closing = np.array(identity.opening, np.uint32), np.array(identity.closing, np.uint32)

    def encode_whole(texts: list[str]) -> Encoded:
        ids, lengths = encode(texts)
        ends = np.cumsum(lengths)
        places = np.repeat(
            np.stack([ends - lengths, ends], 1), [len(opening), len(closing)], axis=1
        )
        added = np.tile(np.append(opening, closing), len(texts))
        return Encoded(np.insert(ids, places.ravel(), added), lengths + places.shape[1])

    return encode_whole


def _checked_ids(records: Records, at: int, column: str, ids: list[int] | None) -> list[int]:
    if ids and not (set(map(type, ids)) == {int} and min(ids) >= 0 and max(ids) < 1 << 31):
        wrong = next(one for one in ids if type(one) is not int or not 0 <= one < 1 << 31)
        cause = f"its {column!r} is a list that holds {wrong!r:.60}, which is not a token id"
        raise records.error(at, cause, "Write each text as a string, or as a list of its ids")
    mask = records.records[at].get(_ATTENTION_MASK)
    if ids and isinstance(mask, list) and len(mask) == len(ids):  # the rest is padding
        return list(compress(ids, mask))
    return ids or []

"""Comparing a reader with the tokenizer that its file was made from."""

from shardfeed.daemon.jobs.encoder.reader import EncoderReader
from tests.encoder.texts import texts
from tests.support.c_reader import PLAIN_TEXT, SKIP_SPECIAL


class PythonReader:
    """The daemon's reader, with the flags of the C one."""

    def __init__(self, data):
        self._reader = EncoderReader(data)

    def encode(self, text, flags=0):
        return self._reader.encode(text, plain_text=bool(flags & PLAIN_TEXT))

    def decode(self, ids, flags=0):
        return self._reader.decode(ids, skip_special=bool(flags & SKIP_SPECIAL))


def mismatches(reader, tokenizer, seed, count):
    """Yield the seeded texts whose ids or decoded text differ. Every fifth is tried with flags too."""
    added = sorted(token.content for token in tokenizer.get_added_tokens_decoder().values())
    for number, text in enumerate(texts(seed, count, added or ["none"])):
        if not agrees(reader, tokenizer, text) or (
            number % 5 == 0 and not agrees(reader, tokenizer, text, PLAIN_TEXT | SKIP_SPECIAL)
        ):
            yield text


def agrees(reader, tokenizer, text, flags=0):
    before = tokenizer.encode_special_tokens
    tokenizer.encode_special_tokens = before or bool(flags & PLAIN_TEXT)
    try:
        ids = tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids
    finally:
        tokenizer.encode_special_tokens = before
    decoded = tokenizer.decode(ids, skip_special_tokens=bool(flags & SKIP_SPECIAL))
    return reader.encode(text, flags) == ids and _is_same_text(reader.decode(ids, flags), decoded)


def _is_same_text(raw, expected):
    """Where a byte has no token, the rest of its character is not UTF-8."""
    return raw.decode(errors="replace") == expected

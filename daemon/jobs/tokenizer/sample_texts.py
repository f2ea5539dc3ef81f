"""Texts on which two tokenizers are compared. They are the same at every run."""

import random
from collections.abc import Iterator
from typing import Any

VARIED_TEXT = [
    "The quick brown fox jumps over the lazy dog. It's 12,345.67 o'clock, isn't it?",
    "def f(x):\n\tif x >= 10:  # note\n        return {'a': [1, 2]}\r\n\n\n",
    "   leading, trailing   ",
    "## #hash ### a#b",
    "naïve café Straße ñandú é",
    "Привет, мир. Γειά σου. 你好，世界。こんにちは 안녕하세요 مرحبا नमस्ते",  # noqa: RUF001
    "🙂👩‍👩‍👧 \u00a0\u200b\x00\x7f",
    "a" * 70 + "=" * 70 + " " * 40,
]
_IDS_PER_TEXT = 64
_RANDOM_TEXTS = 300
_PARTS = [
    *" \t\n\r\x85\xa0\u2028\u3000_.,'$<\u2581aZ7\u00b2\u0663\u4e00\U0001f642\U0010ffff",
    *("  ", " " * 30, "\r\n", "'S", "'ll", "12345"),
    *("e\u0301", "\u0345\u0323", "\u1100\u1161\u11a8"),
]


def vocabulary_texts(tokenizer: Any, ids: list[int]) -> list[str]:
    """Return the tokens with these ids as texts, so that a comparison uses the late merges too."""
    return list(
        tokenizer.decode_batch(
            [ids[at : at + _IDS_PER_TEXT] for at in range(0, len(ids), _IDS_PER_TEXT)]
        )
    )


def mixed_texts(added_tokens: list[str]) -> Iterator[str]:
    """Yield texts that put words, spaces, marks and added tokens side by side in many ways."""
    yield from VARIED_TEXT
    yield from (f"a {token} b{token}{token}c" for token in added_tokens)
    rng, words = random.Random(0), " ".join(VARIED_TEXT).split()
    for _ in range(_RANDOM_TEXTS):
        kinds = rng.choices([_PARTS, words, added_tokens or words], [6, 2, 1], k=12)
        yield "".join(map(rng.choice, kinds))

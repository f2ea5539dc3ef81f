"""Names that say that a shard is not meant for training."""

import functools
import re

_VALIDATION_WORDS = frozenset({"val", "valid", "validation", "test"})
_WORD = re.compile(r"[^\W\d_]+")
_CAMEL_CASE_JOINT = re.compile(r"(?<=[a-z])(?=[A-Z])")


@functools.lru_cache(maxsize=1 << 18)
def looks_like_validation(name: str) -> bool:
    return bool(validation_words(name))


def validation_words(name: str) -> frozenset[str]:
    """Which of val, valid, validation and test are words of this path below `shards.dir`.

    A word is a run of letters, in any case: `val0.bin` and `webTest/a.bin` have one, and
    `latest.bin` and `eval.bin` have none.
    """
    words = _WORD.findall(_CAMEL_CASE_JOINT.sub(" ", name))
    return _VALIDATION_WORDS.intersection(word.lower() for word in words)

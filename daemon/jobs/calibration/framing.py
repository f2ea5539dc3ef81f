"""A set's framing (the ids that surround each text in its rows), and the settings that decide it."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # a builder starts sooner without pydantic
    from shardfeed.daemon.config.schema import Calibration

ORIGINAL_BOS_EOS = 2, 1
"""The original loader's bos and eos. Its other constants are the defaults only beside these."""
ENOUGH_LINES = 10
"""The fewest lines that show a pattern. Fewer can all begin with one word by chance."""


@dataclass(frozen=True)
class CompileSettings:
    """The settings that a set is compiled with. They go into its fingerprint in this order."""

    dim: int | None
    """The width to cut the embeddings to. None keeps their whole width."""
    query_prefix: tuple[int, ...] | None
    doc_prefix: tuple[int, ...] | None
    """A prefix of None is `[bos]` if the lines begin with that id, and else empty."""
    bos: int
    eos: int
    pad: int
    defaulted: tuple[str, ...] = ()
    """Which of bos, eos and pad the user has not set. A set is rejected if its lines contradict these."""
    revision: int = 2
    """The version of the rules. Raise it when they change, and every set is compiled again."""

    @property
    def has_original_ids(self) -> bool:
        """Whether bos and eos are the original loader's."""
        return (self.bos, self.eos) == ORIGINAL_BOS_EOS

    @property
    def longest_prefix(self) -> int:
        return max(1 if one is None else len(one) for one in (self.query_prefix, self.doc_prefix))

    def framing(self, lines_have_bos: bool, was_padded: bool) -> "Framing":
        opening = (self.bos,) if lines_have_bos else ()
        query = opening if self.query_prefix is None else self.query_prefix
        doc = opening if self.doc_prefix is None else self.doc_prefix
        return Framing(query, doc, self.bos, self.eos, self.pad, was_padded)


@dataclass(frozen=True)
class Framing:
    """A row is its role's prefix, the line without its bos, then eos, and then padding."""

    query_prefix: tuple[int, ...]
    doc_prefix: tuple[int, ...]
    bos: int | None
    eos: int | None
    """Only a set in parts can lack these."""
    pad: int
    padding_removed: bool
    """Whether the lines came padded."""

    def __str__(self) -> str:
        removed = " (removed from the lines)" if self.padding_removed else ""
        eos = "no eos" if self.eos is None else f"eos {self.eos}"
        return (
            f"query prefix {list(self.query_prefix)}, doc prefix {list(self.doc_prefix)}, "
            f"{eos}, pad {self.pad}{removed}"
        )


def compile_settings(section: "Calibration") -> CompileSettings:
    """Return the settings of `[calibration]`, less the defaults that need the original bos and eos."""

    def applies(key: str) -> bool:
        return section.is_set(key) or (section.bos, section.eos) == ORIGINAL_BOS_EOS

    return CompileSettings(
        section.dim if applies("dim") else None,
        tuple(section.query_prefix) if applies("query_prefix") else None,
        tuple(section.doc_prefix) if applies("doc_prefix") else None,
        section.bos,
        section.eos,
        section.pad,
        defaulted=tuple(key for key in ("bos", "eos", "pad") if not section.is_set(key)),
    )


def is_usual(count: int, lines: int) -> bool:
    """Return whether something that `count` of the lines do is true of the set, and not there by chance.

    An id that is bos to one tokenizer is a word to another: a few of GPT-2's lines begin with 2.
    """
    return count > 0 and 2 * count >= lines

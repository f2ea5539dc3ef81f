"""Which id separates a shard's documents, going by its tokens alone, and whether the setting fits.

With an index, it is the id that the documents end or begin with, and that text does not hold.
With none, no single sign will do: a shard may begin and end within a document, GPT-2's low ids are
punctuation, and GPT-2's end-of-text id is a run of spaces to GPT-NeoX. So each candidate gets
points for several signs, and the setting is doubted only if another id leads it clearly.
"""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from itertools import islice, takewhile
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardfeed.daemon.jobs.shards.contents.layout import ShardFile, ShardLayout, Tokens
from shardfeed.daemon.problems import Problem, warning

Offsets = NDArray[np.intp]

_WELL_KNOWN = {
    50256: 50263,  # GPT-2
    100257: 100351,  # cl100k
    199999: 201087,  # o200k
    128001: 128255,  # Llama 3
    128000: 128255,
    151643: 151935,  # Qwen
}
"""End-of-text ids, each with the highest that its tokenizer's added tokens are likely to have."""
_LOW_IDS = range(5)
"""The ids of the special tokens, in tokenizers that put those first."""
_USUAL_UNKNOWN = 3
_ROBERTA_FULL_STOP, _ROBERTA_MARKS = 4, (0, 2)
_BERT_SEPARATOR, _BERT_UNUSED = 102, range(1, 100)
_GLANCE_TOKENS, _SAMPLE_TOKENS = 1 << 14, 1 << 18
_INDEXED_DOCUMENTS = 32
_WINDOW, _MOST_WINDOWS = 48, 64
_FEW_OCCURRENCES, _MANY_OCCURRENCES, _FAR_MORE = 3, 12, 8
_IN_BURSTS, _AS_SENTENCES, _AS_DOCUMENTS = -2, -1, 1
"""The points that an id gets for how far apart its occurrences are."""
_SHORTEST_DOCUMENT, _LONGEST_SENTENCE = 5, 36
"""The usual limits of a document and of a sentence, in tokens."""
_TEXT_CHANGES, _TEXT_GOES_ON = 0.5, 0.9
"""Bounds on `_Sample._cohesion`. Below the first the text changes, and above the second it goes on."""
_ENOUGH_POINTS, _AMPLE_POINTS, _CLEAR_LEAD = 2, 5, 2


class IndexEdges(NamedTuple):
    """The id that an index's documents end with, and the id that they begin with, where there is one."""

    closing: int | None
    opening: int | None


class SeparatorCandidate(NamedTuple):
    """An id that may be the separator, and the points that it got."""

    token: int
    points: int
    signs: tuple[str, ...]
    """The signs in the id's favour, each as a predicate such as "ends the shard"."""

    @property
    def is_convincing(self) -> bool:
        return self.points >= _ENOUGH_POINTS

    @property
    def is_beyond_doubt(self) -> bool:
        return self.points >= _AMPLE_POINTS


def likely_separator(
    file: ShardFile, layout: ShardLayout, special: Collection[int] = ()
) -> SeparatorCandidate | None:
    """Return the best candidate, however weak. `special` has a tokenizer's ids that could be separators."""
    if not layout.tokens:
        return None
    if layout.documents:
        closing, opening = index_edges(file, layout)
        if closing is not None:
            return SeparatorCandidate(closing, _AMPLE_POINTS, ("ends the documents of the index",))
        if opening is not None:
            return SeparatorCandidate(
                opening, _AMPLE_POINTS, ("begins the documents of the index",)
            )
    return _Sample.of(file, layout, _SAMPLE_TOKENS).best(special)


def separator_doubt(file: ShardFile, layout: ShardLayout, separator: int) -> Problem | None:
    """Return a warning if the shard's tokens speak against this separator."""
    if not layout.tokens:
        return None
    if layout.documents:
        edges = index_edges(file, layout, separator)
        if separator in edges:
            return None
        likely = next((token for token in edges if token is not None), None)
        if likely is None:
            return _doubt_despite_index(file, layout, separator)
    elif _Sample.of(file, layout, _GLANCE_TOKENS).is_plainly_separator(separator):
        return None
    else:
        sample = _Sample.of(file, layout, _SAMPLE_TOKENS)
        if (likely := sample.rival_of(separator)) is None and sample.is_punctuation(separator):
            return _ordinary_token_warning(file, separator)
    return None if likely is None else _wrong_separator_warning(file, separator, likely)


def _doubt_despite_index(file: ShardFile, layout: ShardLayout, separator: int) -> Problem | None:
    """Judge the separator when the index shows none: its documents lack one, or are sentences or chunks."""
    if _Sample.of(file, layout, _GLANCE_TOKENS).is_end_of_text(separator):
        return None
    sample = _Sample.of(file, layout, _SAMPLE_TOKENS)
    offsets, rival = sample.offsets_of(separator), sample.rival_of(separator)
    if rival is not None and sample.is_end_of_text(rival):
        return _wrong_separator_warning(file, separator, rival)
    if len(offsets) < _FEW_OCCURRENCES:
        return None
    if sample.judge(separator).points < 0:
        return _ordinary_token_warning(file, separator)
    if not _lie_within_documents(layout, offsets):
        return None
    doubt = _ordinary_token_warning(file, separator)
    return doubt._replace(
        remedy=f"{doubt.remedy}. If the id is right, the index is another shard's"
    )


def _lie_within_documents(layout: ShardLayout, offsets: Offsets) -> bool:
    """Return whether many of the offsets are inside the index's documents, and not at their edges.

    Chunks that all have one size do not count as documents.
    """
    assert layout.documents is not None
    ranges = np.array(list(takewhile(lambda one: one[0] <= offsets[-1], layout.documents())))
    lengths = np.diff(ranges).ravel()
    if layout.is_chunked or 2 * np.count_nonzero(lengths == lengths[0]) > len(lengths):
        return False
    return bool(np.isin(offsets, ranges - [0, 1]).mean() < 0.9)


def _ordinary_token_warning(file: ShardFile, separator: int) -> Problem:
    return warning(
        file.path,
        f"shards.separator = {separator} seems to be an ordinary token of its documents",
        "Set shards.separator to the tokenizer's end-of-text id, or list the shard in val.exclude if "
        "it has neither separators nor an index",
    )


def _wrong_separator_warning(file: ShardFile, separator: int, likely: int) -> Problem:
    return warning(
        file.path,
        f"shards.separator = {separator} does not seem to be what delimits its documents",
        f"The likely separator is {likely}. Set shards.separator, or list the shard in val.exclude "
        "if it is meant to differ",
    )


def index_edges(file: ShardFile, layout: ShardLayout, expected: int | None = None) -> IndexEdges:
    """Return the ids at the edges of the index's first documents.

    An id that the text holds too, such as a full stop, counts only if it is the expected one.
    """
    documents = layout.documents() if layout.documents else ()
    ranges = [(start, end) for start, end in islice(documents, _INDEXED_DOCUMENTS) if end > start]
    if not ranges:
        return IndexEdges(None, None)
    firsts = [file.token(layout, start) for start, _ in ranges]
    lasts = [file.token(layout, end - 1) for _, end in ranges]

    def shared(tokens: list[int]) -> int | None:
        ((token, count),) = Counter(tokens).most_common(1)
        if count < 0.9 * len(tokens):
            return None
        if token == expected:
            return token
        sample = _Sample.of(file, layout, min(ranges[-1][1], _SAMPLE_TOKENS))
        at_edges = firsts.count(token) + lasts.count(token)
        is_only_there = len(sample.offsets_of(token)) <= 2 * at_edges
        is_special = token >= sample.highest or sample.may_be_special(token)
        # Functions all begin with `def`, and the lines of a file all end with a line break.
        return (
            token if is_only_there and is_special and (count > 1 or token in _WELL_KNOWN) else None
        )

    return IndexEdges(shared(lasts), shared(firsts))


def _spacing(offsets: Offsets) -> int:
    """Return `_IN_BURSTS`, `_AS_SENTENCES` or `_AS_DOCUMENTS`, by the gaps between these offsets."""
    gaps = np.diff(offsets)
    gaps = gaps[gaps > 1]  # padding and empty documents say nothing
    if not len(gaps) or (gaps < max(_SHORTEST_DOCUMENT, gaps.mean() / 10)).mean() > 0.3:
        return _IN_BURSTS
    return _AS_SENTENCES if (gaps < _LONGEST_SENTENCE).mean() > 0.5 else _AS_DOCUMENTS


@dataclass(frozen=True)
class _Sample:
    """A shard's first tokens, and its very last."""

    tokens: Tokens
    last: int
    highest: int

    @classmethod
    def of(cls, file: ShardFile, layout: ShardLayout, length: int) -> "_Sample":
        tokens, last = file.read(layout, 0, length), file.token(layout, layout.tokens - 1)
        return cls(tokens, last, max(int(tokens.max()), last))

    @property
    def first(self) -> int:
        return int(self.tokens[0])

    def offsets_of(self, token: int) -> Offsets:
        return np.flatnonzero(self.tokens == token)

    def is_end_of_text(self, token: int) -> bool:
        """Return whether the id is a well-known end of text, and the shard fits that id's tokenizer."""
        if token not in _WELL_KNOWN or token > self.highest:
            return False
        count = len(self.offsets_of(token)) + (token == self.last)
        return bool(np.count_nonzero(self.tokens > _WELL_KNOWN[token]) < count)

    def may_be_special(self, token: int) -> bool:
        """Return whether the id's value alone sets it apart from the ids of words."""
        return bool(self._signs_of_id(token, (), stands_out=True))

    def is_plainly_separator(self, separator: int) -> bool:
        """Return whether this short sample already confirms the separator.

        That spares nearly every shard of a right configuration the longer sample.
        """
        if self.is_end_of_text(separator):
            return True
        is_edge, count = separator in (self.first, self.last), len(self.offsets_of(separator))
        if separator in _LOW_IDS:
            lowest = min(int(self.tokens.min()), self.last)
            recurs = count >= _FEW_OCCURRENCES and self._spacing_points(separator) >= 0
            has_no_rival = separator == lowest or not count or self._are_paired(separator, lowest)
            fits = has_no_rival and (is_edge or (recurs and not self._is_within_text(separator)))
        else:
            fits = separator == self.highest and (is_edge or count >= _MANY_OCCURRENCES)
        return fits and not any(map(self.is_end_of_text, _WELL_KNOWN))

    def is_punctuation(self, token: int) -> bool:
        """Return whether a low id acts as a mark within the text, as the ids below it do."""
        offsets = self.offsets_of(token)
        if token not in _LOW_IDS or token in (self.first, self.last) or not len(offsets):
            return False
        marks = [one for one in range(token) if _spacing(self.offsets_of(one)) == _IN_BURSTS]
        if sum(len(self.offsets_of(one)) >= _FEW_OCCURRENCES for one in marks) < 2:
            return False
        cohesion = self._cohesion(offsets)
        changes_text = cohesion is not None and cohesion < _TEXT_CHANGES
        return (
            len(offsets) >= _FEW_OCCURRENCES
            and _spacing(offsets) == _IN_BURSTS
            and not changes_text
        )

    def best(self, special: Collection[int] = (), with_words: bool = True) -> SeparatorCandidate:
        """Return the candidate with the most points, and among equals the one that is listed first here.

        With `with_words`, an ordinary token is a candidate too if it begins or ends the shard.
        """
        edges = (one for one in (self.last, self.first) if with_words or self.may_be_special(one))
        bert = filter(self.may_be_special, [_BERT_SEPARATOR])
        tokens = *edges, *_WELL_KNOWN, *special, *_LOW_IDS, *bert, self.highest
        candidates = (self.judge(token, special) for token in dict.fromkeys(tokens))
        return max(candidates, key=lambda candidate: candidate.points)

    def rival_of(self, separator: int) -> int | None:
        """Return an id that is clearly more likely than `separator`, if there is one."""
        # An ordinary token that lies at an edge says little against a low id that recurs.
        recurs = separator in _LOW_IDS and len(self.offsets_of(separator)) >= _FEW_OCCURRENCES
        best, own = self.best(with_words=not recurs), self.judge(separator)
        # A shard that is cut by size often begins or ends with a full stop by chance.
        is_full_stop = self._may_be_full_stop(separator, best.token)
        lead = 1 if is_full_stop or self._is_stray(separator, best.token) else _CLEAR_LEAD
        if not best.is_convincing or best.points < own.points + lead:
            return None
        if self._are_paired(separator, best.token):
            return None
        is_certain = best.is_beyond_doubt and best.token in (self.first, self.last, *_WELL_KNOWN)
        if not (is_certain or is_full_stop) and self._may_be_unknown_token(best.token, separator):
            return None
        return best.token

    def judge(self, token: int, special: Collection[int] = ()) -> SeparatorCandidate:
        """Give an id points for each sign that it is the separator, less those against."""
        offsets, is_edge = self.offsets_of(token), token in (self.first, self.last)
        if not (is_edge or len(offsets)):
            return SeparatorCandidate(token, -2, ())
        signs = self._signs_of_id(token, special, is_edge or len(offsets) >= _MANY_OCCURRENCES)
        # Ordinary tokens are many, so some of them show any sign by chance.
        weight = 2 if signs else 1
        if is_edge:
            signs["ends the shard" if token == self.last else "begins the shard"] = weight
        if len(offsets) < _FEW_OCCURRENCES:
            doubt = 0 if is_edge and weight > 1 else 1
            return SeparatorCandidate(token, sum(signs.values()) - doubt, tuple(signs))
        if (cohesion := self._cohesion(offsets)) is not None and cohesion < _TEXT_CHANGES:
            signs["lies where the text changes its words"] = weight
        doubt = int(cohesion is not None and cohesion > _TEXT_GOES_ON)
        spacing = self._spacing_points(token)
        if spacing == _AS_DOCUMENTS and weight > 1:
            signs["recurs as documents would"] = spacing
        return SeparatorCandidate(
            token, sum(signs.values()) + min(spacing, 0) - doubt, tuple(signs)
        )

    def _may_be_full_stop(self, separator: int, rival: int) -> bool:
        """Return whether the separator looks like RoBERTa's full stop, and the rival like its real mark."""
        is_like_roberta = separator == _ROBERTA_FULL_STOP and rival in _ROBERTA_MARKS
        is_stray_rival = len(self.offsets_of(rival)) < _MANY_OCCURRENCES and self._is_within_text(
            rival
        )
        as_sentences = _spacing(self.offsets_of(separator)) == _AS_SENTENCES
        return is_like_roberta and as_sentences and not is_stray_rival

    def _is_stray(self, separator: int, rival: int) -> bool:
        """Return whether the separator is rare beside the lowest id, and the text does not change at it."""
        offsets = self.offsets_of(separator)
        if rival != self.tokens.min() or len(self.offsets_of(rival)) < _FAR_MORE * len(offsets):
            return False
        cohesion = self._cohesion(offsets)
        return cohesion is not None and cohesion >= _TEXT_CHANGES

    def _may_be_unknown_token(self, rival: int, separator: int) -> bool:
        """Return whether the rival may be `<unk>`, which looks like a separator but lies within text."""
        offsets = self.offsets_of(separator)
        own, theirs = self._cohesion(offsets), self._cohesion(self.offsets_of(rival))
        if rival == _USUAL_UNKNOWN and len(offsets) and (theirs is None or theirs >= _TEXT_CHANGES):
            return True
        if own is None or (_spacing(offsets) == _IN_BURSTS and own >= _TEXT_CHANGES):
            return False
        return theirs is not None and theirs > max(0.8, own)

    def _is_within_text(self, token: int) -> bool:
        cohesion = self._cohesion(self.offsets_of(token))
        return cohesion is not None and cohesion > _TEXT_GOES_ON

    def _spacing_points(self, token: int) -> int:
        spacing = _spacing(self.offsets_of(token))
        if spacing == _AS_SENTENCES and self.tokens.min() == token < _ROBERTA_FULL_STOP:
            return 0  # no tokenizer has a lower full stop, so these are short documents
        return spacing

    def _are_paired(self, token: int, other: int) -> bool:
        """Return whether `token` mostly stands at or near `other`'s side, as `</s>` does beside `<s>`."""
        offsets, others = self.offsets_of(token), self.offsets_of(other)
        beside = np.isin(offsets[:, None] + [-1, 1, 2], others).any(axis=1)
        # An occurrence at the sample's edge may have lost its partner.
        return bool(beside.sum() >= max(1, 0.9 * len(offsets) - 1, len(others) / 2))

    def _signs_of_id(
        self, token: int, special: Collection[int], stands_out: bool
    ) -> dict[str, int]:
        """Return the signs that the id's value gives, each with its points."""
        if self.is_end_of_text(token):
            return {"is a well-known end-of-text id": 5}
        if token in special:
            return {"is one of the tokenizer's special ids": 3}
        if token == _BERT_SEPARATOR and not np.isin(self.tokens, _BERT_UNUSED).any():
            return {"is BERT's [SEP]": 3} if len(self.offsets_of(token)) >= _FEW_OCCURRENCES else {}
        if token in _LOW_IDS:
            is_lowest = token <= self.tokens.min() and token != _USUAL_UNKNOWN
            return {"is the lowest id": 2} if is_lowest else {"is a low id": 1}
        # Every sample has a highest id, but that is a rare token as a rule.
        return {"is the highest id": 1} if token == self.highest and stands_out else {}

    def _cohesion(self, offsets: Offsets) -> float | None:
        """Measure how much the text on the two sides of these offsets has in common.

        The result is how often rare tokens recur across them, divided by how often they do anywhere. So it
        is near 1 within a document, and near 0 between two. It is None if there is too little to tell.
        """
        tokens = self.tokens
        offsets = offsets[(offsets >= _WINDOW) & (offsets < len(tokens) - _WINDOW - 1)]
        if len(offsets) < 3:
            return None
        counts = np.bincount(tokens[: 1 << 15].astype(np.uint16), minlength=1 << 16)
        most = min(len(tokens), 1 << 15) / 200

        def recurring(at: Offsets) -> float:
            at = at[:: -(-len(at) // _MOST_WINDOWS), None]
            steps = np.arange(1, _WINDOW + 1)
            earlier, later = tokens[at - steps], tokens[at + steps]
            recurs = (later[:, :, None] == earlier[:, None, :]).any(axis=2)
            return float((recurs & (counts[later.astype(np.uint16)] <= most)).mean())

        anywhere = np.linspace(_WINDOW, len(tokens) - _WINDOW - 1, _MOST_WINDOWS).astype(np.intp)
        usual = recurring(anywhere)
        return recurring(offsets) / usual if usual > 0.02 else None

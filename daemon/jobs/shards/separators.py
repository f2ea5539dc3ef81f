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

from shardfeed.daemon.jobs.shards.layout import ShardFile, ShardLayout, Tokens
from shardfeed.daemon.problems import Problem, warning

Places = NDArray[np.intp]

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
"""Where tokenizers that put their special tokens first have them."""
_USUAL_UNKNOWN = 3
_ROBERTA_FULL_STOP, _ROBERTA_MARKS = 4, (0, 2)
_BERT_SEPARATOR, _BERT_UNUSED = 102, range(1, 100)
_GLANCE_TOKENS, _SAMPLE_TOKENS = 1 << 14, 1 << 18
_INDEXED_DOCUMENTS = 32
_WINDOW, _MOST_WINDOWS = 48, 64
_FEW_PLACES, _MANY_PLACES, _FAR_MORE = 3, 12, 8
_IN_BURSTS, _AS_SENTENCES, _AS_DOCUMENTS = -2, -1, 1
"""Points for how far apart an id's places are."""
_SHORTEST_DOCUMENT, _LONGEST_SENTENCE = 5, 36
"""In tokens, as a rule."""
_TEXT_CHANGES, _TEXT_GOES_ON = 0.5, 0.9
"""Cohesions; see `_Sample._cohesion`."""
_ENOUGH_POINTS, _AMPLE_POINTS, _CLEAR_LEAD = 2, 5, 2


class Edges(NamedTuple):
    """The separators that an index shows."""

    closing: int | None
    opening: int | None


class Candidate(NamedTuple):
    token: int
    points: int
    signs: tuple[str, ...]
    """Those in its favour. Each follows "it"."""

    @property
    def is_convincing(self) -> bool:
        return self.points >= _ENOUGH_POINTS

    @property
    def is_beyond_doubt(self) -> bool:
        return self.points >= _AMPLE_POINTS


def likely_separator(
    file: ShardFile, layout: ShardLayout, special: Collection[int] = ()
) -> Candidate | None:
    """The best candidate, however weak. `special` has a tokenizer's ids that could be one."""
    if not layout.tokens:
        return None
    if layout.documents:
        closing, opening = index_edges(file, layout)
        if closing is not None:
            return Candidate(closing, _AMPLE_POINTS, ("ends the documents of the index",))
        if opening is not None:
            return Candidate(opening, _AMPLE_POINTS, ("begins the documents of the index",))
    return _Sample.of(file, layout, _SAMPLE_TOKENS).best(special)


def separator_doubt(file: ShardFile, layout: ShardLayout, separator: int) -> Problem | None:
    """What the shard's tokens have against this separator, as a warning."""
    if not layout.tokens:
        return None
    if layout.documents:
        edges = index_edges(file, layout, separator)
        if separator in edges:
            return None
        likely = next((token for token in edges if token is not None), None)
        if likely is None:
            return _against_unmarked(file, layout, separator)
    elif _Sample.of(file, layout, _GLANCE_TOKENS).is_plainly(separator):
        return None
    else:
        sample = _Sample.of(file, layout, _SAMPLE_TOKENS)
        if (likely := sample.rival_of(separator)) is None and sample.is_punctuation(separator):
            return _ordinary_token(file, separator)
    return None if likely is None else _wrong_separator(file, separator, likely)


def _against_unmarked(file: ShardFile, layout: ShardLayout, separator: int) -> Problem | None:
    """For an index of documents that have no separators, or of sentences or chunks."""
    if _Sample.of(file, layout, _GLANCE_TOKENS).is_end_of_text(separator):
        return None
    sample = _Sample.of(file, layout, _SAMPLE_TOKENS)
    places, rival = sample.places(separator), sample.rival_of(separator)
    if rival is not None and sample.is_end_of_text(rival):
        return _wrong_separator(file, separator, rival)
    if len(places) < _FEW_PLACES:
        return None
    if sample.judge(separator).points < 0 or _lie_within_documents(layout, places):
        return _ordinary_token(file, separator)
    return None


def _lie_within_documents(layout: ShardLayout, places: Places) -> bool:
    """Whether most places are inside what the index calls documents. Chunks of one size are none."""
    assert layout.documents is not None
    ranges = np.array(list(takewhile(lambda one: one[0] <= places[-1], layout.documents())))
    lengths = np.diff(ranges).ravel()
    if layout.is_chunked or 2 * np.count_nonzero(lengths == lengths[0]) > len(lengths):
        return False
    return bool(np.isin(places, ranges - [0, 1]).mean() < 0.9)


def _ordinary_token(file: ShardFile, separator: int) -> Problem:
    return warning(
        file.path,
        f"shards.separator = {separator} seems to be an ordinary token of its documents",
        "Set shards.separator to the tokenizer's end-of-text id, or list the shard in val.exclude if "
        "it has neither separators nor an index",
    )


def _wrong_separator(file: ShardFile, separator: int, likely: int) -> Problem:
    return warning(
        file.path,
        f"shards.separator = {separator} does not seem to be what delimits its documents",
        f"The likely separator is {likely}. Set shards.separator, or list the shard in val.exclude "
        "if it is meant to differ",
    )


def index_edges(file: ShardFile, layout: ShardLayout, expected: int | None = None) -> Edges:
    """An id that text holds too, such as a full stop, counts only if it is the expected one."""
    documents = layout.documents() if layout.documents else ()
    ranges = [(start, end) for start, end in islice(documents, _INDEXED_DOCUMENTS) if end > start]
    if not ranges:
        return Edges(None, None)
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
        is_only_there = len(sample.places(token)) <= 2 * at_edges
        is_special = token >= sample.highest or sample.may_be_special(token)
        # Functions all begin with `def`, and the lines of a file all end with a line break.
        return (
            token if is_only_there and is_special and (count > 1 or token in _WELL_KNOWN) else None
        )

    return Edges(shared(lasts), shared(firsts))


def _spacing(places: Places) -> int:
    gaps = np.diff(places)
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

    def places(self, token: int) -> Places:
        return np.flatnonzero(self.tokens == token)

    def is_end_of_text(self, token: int) -> bool:
        """Whether it is a well-known one, in a shard with hardly an id that its tokenizer lacks."""
        if token not in _WELL_KNOWN or token > self.highest:
            return False
        count = len(self.places(token)) + (token == self.last)
        return bool(np.count_nonzero(self.tokens > _WELL_KNOWN[token]) < count)

    def may_be_special(self, token: int) -> bool:
        """Whether its value alone sets it apart from the ids of words."""
        return bool(self._signs_of_id(token, (), stands_out=True))

    def is_plainly(self, separator: int) -> bool:
        """Spares nearly every shard of a right configuration the longer look."""
        if self.is_end_of_text(separator):
            return True
        is_edge, count = separator in (self.first, self.last), len(self.places(separator))
        if separator in _LOW_IDS:
            lowest = min(int(self.tokens.min()), self.last)
            recurs = count >= _FEW_PLACES and self._spacing_points(separator) >= 0
            has_no_rival = separator == lowest or not count or self._are_paired(separator, lowest)
            fits = has_no_rival and (is_edge or (recurs and not self._is_within_text(separator)))
        else:
            fits = separator == self.highest and (is_edge or count >= _MANY_PLACES)
        return fits and not any(map(self.is_end_of_text, _WELL_KNOWN))

    def is_punctuation(self, token: int) -> bool:
        """Whether a low id acts as a mark within the text, as the ids below it do."""
        places = self.places(token)
        if token not in _LOW_IDS or token in (self.first, self.last) or not len(places):
            return False
        marks = [one for one in range(token) if _spacing(self.places(one)) == _IN_BURSTS]
        if sum(len(self.places(one)) >= _FEW_PLACES for one in marks) < 2:
            return False
        cohesion = self._cohesion(places)
        changes_text = cohesion is not None and cohesion < _TEXT_CHANGES
        return len(places) >= _FEW_PLACES and _spacing(places) == _IN_BURSTS and not changes_text

    def best(self, special: Collection[int] = (), with_words: bool = True) -> Candidate:
        """Among equals, the one that is named first here. A word can only be at the shard's edge."""
        edges = (one for one in (self.last, self.first) if with_words or self.may_be_special(one))
        bert = filter(self.may_be_special, [_BERT_SEPARATOR])
        tokens = *edges, *_WELL_KNOWN, *special, *_LOW_IDS, *bert, self.highest
        candidates = (self.judge(token, special) for token in dict.fromkeys(tokens))
        return max(candidates, key=lambda candidate: candidate.points)

    def rival_of(self, separator: int) -> int | None:
        """An id that is clearly more likely."""
        # A word that lies at an edge says little against a low id that recurs.
        recurs = separator in _LOW_IDS and len(self.places(separator)) >= _FEW_PLACES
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

    def judge(self, token: int, special: Collection[int] = ()) -> Candidate:
        places, is_edge = self.places(token), token in (self.first, self.last)
        if not (is_edge or len(places)):
            return Candidate(token, -2, ())
        signs = self._signs_of_id(token, special, is_edge or len(places) >= _MANY_PLACES)
        # Ordinary tokens are many, so some of them show any sign by chance.
        weight = 2 if signs else 1
        if is_edge:
            signs["ends the shard" if token == self.last else "begins the shard"] = weight
        if len(places) < _FEW_PLACES:
            doubt = 0 if is_edge and weight > 1 else 1
            return Candidate(token, sum(signs.values()) - doubt, tuple(signs))
        if (cohesion := self._cohesion(places)) is not None and cohesion < _TEXT_CHANGES:
            signs["lies where the text changes its words"] = weight
        doubt = int(cohesion is not None and cohesion > _TEXT_GOES_ON)
        spacing = self._spacing_points(token)
        if spacing == _AS_DOCUMENTS and weight > 1:
            signs["recurs as documents would"] = spacing
        return Candidate(token, sum(signs.values()) + min(spacing, 0) - doubt, tuple(signs))

    def _may_be_full_stop(self, separator: int, rival: int) -> bool:
        is_like_roberta = separator == _ROBERTA_FULL_STOP and rival in _ROBERTA_MARKS
        is_stray_rival = len(self.places(rival)) < _MANY_PLACES and self._is_within_text(rival)
        as_sentences = _spacing(self.places(separator)) == _AS_SENTENCES
        return is_like_roberta and as_sentences and not is_stray_rival

    def _is_stray(self, separator: int, rival: int) -> bool:
        """Whether the separator is rare beside the lowest id, and the text does not change at it."""
        places = self.places(separator)
        if rival != self.tokens.min() or len(self.places(rival)) < _FAR_MORE * len(places):
            return False
        cohesion = self._cohesion(places)
        return cohesion is not None and cohesion >= _TEXT_CHANGES

    def _may_be_unknown_token(self, rival: int, separator: int) -> bool:
        """`<unk>` can look much like a separator, but the text goes on across it."""
        places = self.places(separator)
        own, theirs = self._cohesion(places), self._cohesion(self.places(rival))
        if rival == _USUAL_UNKNOWN and len(places) and (theirs is None or theirs >= _TEXT_CHANGES):
            return True
        if own is None or (_spacing(places) == _IN_BURSTS and own >= _TEXT_CHANGES):
            return False
        return theirs is not None and theirs > max(0.8, own)

    def _is_within_text(self, token: int) -> bool:
        cohesion = self._cohesion(self.places(token))
        return cohesion is not None and cohesion > _TEXT_GOES_ON

    def _spacing_points(self, token: int) -> int:
        spacing = _spacing(self.places(token))
        if spacing == _AS_SENTENCES and self.tokens.min() == token < _ROBERTA_FULL_STOP:
            return 0  # no tokenizer has a lower full stop, so these are short documents
        return spacing

    def _are_paired(self, token: int, other: int) -> bool:
        """Whether `token` mostly stands beside `other`, as `</s>` does beside `<s>`, or nearly."""
        places, others = self.places(token), self.places(other)
        beside = np.isin(places[:, None] + [-1, 1, 2], others).any(axis=1)
        # One at the sample's edge may have lost its partner.
        return bool(beside.sum() >= max(1, 0.9 * len(places) - 1, len(others) / 2))

    def _signs_of_id(
        self, token: int, special: Collection[int], stands_out: bool
    ) -> dict[str, int]:
        if self.is_end_of_text(token):
            return {"is a well-known end-of-text id": 5}
        if token in special:
            return {"is one of the tokenizer's special ids": 3}
        if token == _BERT_SEPARATOR and not np.isin(self.tokens, _BERT_UNUSED).any():
            return {"is BERT's [SEP]": 3} if len(self.places(token)) >= _FEW_PLACES else {}
        if token in _LOW_IDS:
            is_lowest = token <= self.tokens.min() and token != _USUAL_UNKNOWN
            return {"is the lowest id": 2} if is_lowest else {"is a low id": 1}
        # Every sample has a highest id, but that is a rare token as a rule.
        return {"is the highest id": 1} if token == self.highest and stands_out else {}

    def _cohesion(self, places: Places) -> float | None:
        """How many rare tokens recur across these places, against places anywhere: 1 is the same.

        None if the places or the recurring tokens are too few to tell.
        """
        tokens = self.tokens
        places = places[(places >= _WINDOW) & (places < len(tokens) - _WINDOW - 1)]
        if len(places) < 3:
            return None
        counts = np.bincount(tokens[: 1 << 15].astype(np.uint16), minlength=1 << 16)
        most = min(len(tokens), 1 << 15) / 200

        def recurring(at: Places) -> float:
            at = at[:: -(-len(at) // _MOST_WINDOWS), None]
            steps = np.arange(1, _WINDOW + 1)
            earlier, later = tokens[at - steps], tokens[at + steps]
            recurs = (later[:, :, None] == earlier[:, None, :]).any(axis=2)
            return float((recurs & (counts[later.astype(np.uint16)] <= most)).mean())

        anywhere = np.linspace(_WINDOW, len(tokens) - _WINDOW - 1, _MOST_WINDOWS).astype(np.intp)
        usual = recurring(anywhere)
        return recurring(places) / usual if usual > 0.02 else None

"""What each kind of stream may serve. A judge remembers one stream's past, and is saved with it."""

import itertools
import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from shardfeed.protocol.streams.tokens.ledger import read_ledger
from tests.tools.model.files import (
    SETS,
    Files,
    Past,
    places_in,
    prefix_and_sample,
    samples_in,
    span_of,
)
from tests.tools.model.mixtures import Extent, PassJudge, ShareJudge
from tests.tools.model.rules import Rule


@dataclass
class Step:
    """One step of a job, and how things stood when the first of its ranks took it."""

    info: tuple
    state: dict
    warnings: list
    files: Files | None
    """Those of the snapshot, in a token stream."""
    newest: Files | None
    """Those of the first endpoint, unless it was down."""
    is_pinned: bool
    """Whether a run or `snapshot=` may hold the job to older data."""
    validation: dict
    """By origin, the tokens of the run's validation version, if it was pinned before this snapshot."""
    settings: dict
    """Those that the step was taken under. They alone decide what it may hold."""
    past: Past
    batches: dict = field(default_factory=dict)
    """By rank."""

    def column(self, name):
        return [row for rank in sorted(self.batches) for row in self.batches[rank][name]]


class TokenJudge:
    def __init__(self):
        self._epoch = self.snapshot = None
        self._held_out = Counter()
        """By origin, the most that the stream has held out. No warning excuses serving it."""
        self._asked = Counter()
        """By origin, what this round should hold out. A warning about that shard excuses it."""
        self._first_trained = {}
        self._warned_of = set()
        self._rows = Counter()
        """By origin, in the whole job."""
        self._passes, self._shares = PassJudge(), ShareJudge()
        self._begin_epoch()

    def hear(self, warning, known_files):
        raised = re.search(r"\[val\] now asks for more of (.+?) than", warning)
        if match := raised or re.search(
            r"(?:shardfeed: |^)(.+?) has grown since it joined", warning
        ):
            for files in known_files:
                names = files.shards.keys()
                if not match[1].endswith(" more"):  # a warning names five shards at most
                    names &= match[1].split(", ")
                self._warned_of |= {files.shards[name].origin for name in names}

    def judge(self, step):
        is_new_epoch = step.info.epoch != self._epoch
        if is_new_epoch:
            self._begin_epoch()
        if is_new_epoch or step.info.snapshot != self.snapshot:
            self._join(step)
        self._epoch, self.snapshot = step.info.epoch, step.info.snapshot
        if is_new_epoch and step.newest:
            self._require_warnings(step.newest.validated())
            if not step.is_pinned:
                assert _names(step.files) == _names(step.newest), "the epoch reads older shards"
        rule, spans = Rule.of(step.settings), list(map(span_of, step.column("tokens")))
        extents = _extents(step, rule)
        self._passes.begin_step(rule, self._epoch, len(spans), extents)
        for span in spans:
            self._judge_row(span, step.files, rule)
            self._passes.judge(span.origin, span.start)
        if rule.stages:
            for name, shard in step.files.shards.items():  # a rewritten one too
                is_due = rule.reads(name) and not step.past.was_copied(shard.origin)
                assert shard.origin in extents or not is_due, f"a shard is in no pass: {name}"
            self._judge_sources(step, rule, spans)
        self._rows.update(span.origin for span in spans)

    def judge_progress(self, progress, settings, past):
        """Rows count by their shard's name, so those of one that had several may go with any of them."""
        rule = Rule.of(settings)
        assert list(progress) == rule.keys, f"progress has other sources: {progress}"
        sources = {origin: set(map(rule.source_of, past.names[origin])) for origin in self._rows}
        for count in range(1, len(progress) + 1):
            for keys in map(set, itertools.combinations(progress, count)):
                least = sum(self._rows[origin] for origin in sources if sources[origin] <= keys)
                most = sum(self._rows[origin] for origin in sources if sources[origin] & keys)
                told = sum(progress[key]["tokens"] for key in keys) / rule.seq_len
                assert least <= told <= most, (
                    f"progress miscounts: {keys} gave {least} to {most} rows, not {told}"
                )

    def _begin_epoch(self):
        self._served, self._copies = Counter(), defaultdict(set)
        self._origins_named, self._joined_size, self._least_size = defaultdict(set), {}, {}

    def _join(self, step):
        files = step.files
        self._asked = Counter(files.validated()) | Counter(step.validation)
        for name, shard in files.shards.items():
            origin = shard.origin
            is_first = not self._copies[origin]
            self._copies[origin].add(shard.identity)
            self._origins_named[name].add(origin)
            self._least_size[origin] = min(shard.size, self._least_size.get(origin, shard.size))
            # One that takes another's name may wait for the next epoch, and then has no hold-out yet.
            if is_first and self._origins_named[name] == {origin}:
                self._joined_size[origin] = shard.size
                self._hold_out(origin, min(self._asked[origin], shard.size))
            if origin in files.reserved() and origin in self._joined_size:
                self._hold_out(origin, min(self._joined_size[origin], shard.size))
        present = {shard.origin for shard in files.shards.values()}
        self._require_warnings({origin: self._asked[origin] for origin in present})

    def _hold_out(self, origin, tokens):
        self._held_out[origin] = max(self._held_out[origin], tokens)

    def _require_warnings(self, validated):
        for origin, tokens in validated.items():
            if self._first_trained.get(origin, tokens) < tokens:
                assert origin in self._warned_of, f"validation grew into shard {origin}, unwarned"

    def _judge_row(self, span, files, rule):
        origin = span.origin
        assert origin not in files.reserved(), f"a reserved shard is served: {span}"
        assert span.start >= self._held_out[origin], f"the stream's hold-out is served: {span}"
        if span.start < self._asked[origin]:
            assert origin in self._warned_of, f"validation tokens are served, unwarned: {span}"
        self._first_trained[origin] = min(span.start, self._first_trained.get(origin, span.start))
        for target in range(span.start + 1, span.stop):
            if rule.may_repeat:  # of several copies, one may have given it every time
                self._served[origin, target] = max(1, self._served[origin, target])
                continue
            self._served[origin, target] += 1
            is_new = self._served[origin, target] <= len(self._copies[origin])
            assert is_new, f"a window is repeated within an epoch: {span}"

    def _judge_sources(self, step, rule, spans):
        shards, past = step.files.shards, step.past
        filled = {
            rule.source_of(name)
            for name, (origin, _, _) in shards.items()
            if self._least_size[origin] - past.most_held_out(origin) > rule.seq_len
            and not past.was_copied(origin)
        }
        rows = enumerate(zip(spans, step.column("source"), strict=True), self._rows.total())
        for number, (span, place) in rows:
            source = step.info.sources[place]
            names = [name for name, shard in shards.items() if shard.origin == span.origin]
            assert source in map(rule.source_of, names), f"a row is not of its source: {span}"
            weights = rule.weights_at(number)
            self._shares.judge(rule, (self._epoch, self.snapshot), weights, filled, source)


class CalibrationJudge:
    def __init__(self):
        self._epoch = self.snapshot = None
        self._shape, self._served = {}, set()
        self.was_told_of_new_shape = False

    def hear(self, warning, known_files):
        if "this stream keeps its snapshot" in warning:
            self.was_told_of_new_shape = True

    def judge(self, step):
        is_first, is_new_epoch = self._epoch is None, step.info.epoch != self._epoch
        if is_new_epoch:
            self._end_epoch()
        else:
            # Another mix may list the sets in another order.
            before, now = (set(name.split("+")) for name in (self.snapshot, step.info.snapshot))
            assert now == before, "the snapshot changed within an epoch"
        self._epoch, self.snapshot = step.info.epoch, step.info.snapshot
        for batch in step.batches.values():
            self._judge_batch(batch, may_repeat=isinstance(step.settings["sets"], dict))
        if is_new_epoch and step.newest:
            self._compare_with(step.newest, step.is_pinned, is_first)

    def _end_epoch(self):
        versions = {sample.version for sample in self._served}
        if versions:
            assert len(versions) == len(SETS), f"an epoch read these versions of sets: {versions}"
            assert len(self._served) == sum(map(samples_in, versions)), "an epoch lost samples"
        self._served = set()

    def _judge_batch(self, batch, may_repeat):
        self._require_same("dim", batch["embedding"].shape[1])
        for row, is_query in zip(batch["tokenized"], batch["is_query"], strict=True):
            prefix, sample = prefix_and_sample(row)
            self._require_same("query_prefix" if is_query else "doc_prefix", prefix)
            if batch.info.weight:
                is_new = sample not in self._served
                assert is_new or may_repeat, f"a sample is repeated within an epoch: {sample}"
                self._served.add(sample)

    def _require_same(self, key, value):
        first = self._shape.setdefault(key, value)
        assert value == first, f"the stream's shape changed: {key} was {first}, and is {value}"

    def _compare_with(self, newest, has_run, is_first):
        if not self._shape.items() <= newest.shape._asdict().items():
            assert self.was_told_of_new_shape, "the stream keeps an old shape, unwarned"
            assert has_run or not is_first, "a new stream has an old shape"
        elif not (has_run or self.was_told_of_new_shape):
            versions = {sample.version for sample in self._served}
            assert versions <= set(newest.sets.values()), "the epoch reads older sets"


class ValidationJudge:
    def __init__(self):
        self.snapshot, self._served = None, set()

    def hear(self, warning, known_files):
        """No warning excuses anything here."""

    def judge(self, step):
        assert self.snapshot in (None, step.info.snapshot), "the version changed within a pass"
        self.snapshot = step.info.snapshot
        for batch in step.batches.values():
            rows = zip(batch["tokens"], batch["mask"], batch["source"], strict=True)
            for row, mask, source in rows:
                targets = {(int(source), place) for place in places_in(row[1:][mask])}
                assert not targets & self._served, f"a row is repeated within a pass: {row}"
                self._served |= targets


def _extents(step, rule):
    """By origin, for the shards whose rows can be told apart.

    Where a shard's windows begin and end is the stream's own word, since hold-outs are judged apart.
    """
    position = step.batches[0].position
    ledger = read_ledger(position.settings, position.segment)
    return {
        origin: Extent(name, range(held_out, tokens - rule.seq_len, rule.seq_len))
        for name, _, _, tokens, _, held_out in itertools.compress(ledger.shards, ledger.live)
        if not step.past.was_copied(origin := step.files.shards[name].origin)
    }


def _names(files):
    return {name: shard.origin for name, shard in files.shards.items()}

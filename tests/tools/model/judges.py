"""What each kind of stream may serve. A judge remembers one stream's past, and is saved with it."""

import itertools
import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from tests.tools.model.contents import content_of, is_masked, is_trained, places_in
from tests.tools.model.documents import CopyJudge, EpochJudge, judge_packed_step
from tests.tools.model.files import SETS, Files, Past, prefix_and_sample, samples_in
from tests.tools.model.mixtures import Extent, PassJudge, ShareJudge
from tests.tools.model.rows import entries_of, rows_of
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
    validated_quotes: set
    """Those in the version of val.bin that the snapshot names."""
    settings: dict
    """Those that the step was taken under. They alone decide what it may hold."""
    past: Past
    batches: dict = field(default_factory=dict)
    """By rank."""

    @property
    def position(self):
        return self.batches[0].position

    @property
    def ends_epoch(self):
        return self.position.after.epoch != self.info.epoch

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
        self._numbers = defaultdict(dict)
        """By entry, a number for each row that has come, by its first token."""
        self._row_with = {}
        """By entry and target, the first token of the row that has it."""
        self._passes, self._shares = PassJudge(), ShareJudge()
        self._copies, self._epochs = CopyJudge(), EpochJudge()
        self._begin_epoch()

    def hear(self, warning, known_files):
        if raised := re.search(r"\[val\] now asks for more of (.+?) than", warning):
            self._warned_of |= _origins_in(raised[1], known_files)
        if stale := re.search(r"There are copies in (.+?) of documents", warning):
            self._copies.warned_of |= _origins_in(stale[1], known_files)

    def judge(self, step):
        rule, rows, entries = Rule.of(step.settings), rows_of(step), entries_of(step)
        is_new_epoch = step.info.epoch != self._epoch
        if is_new_epoch:
            self._begin_epoch()
        if is_new_epoch or step.info.snapshot != self.snapshot:
            self._join(step)
        self._epoch, self.snapshot = step.info.epoch, step.info.snapshot
        if is_new_epoch and step.newest:
            self._require_warnings(step.newest.validated())
            if not step.is_pinned:
                _require_newest(step, rule)
        self._copies.judge(step, rows)
        for row in rows:
            self._judge_row(row, step.files, rule)
        self._judge_passes(rule, rows, entries)
        _require_every_shard(step.files, rule, entries)
        if rule.pack:
            judge_packed_step(step, rule, rows)
            heads = {one.origin: one.span.first for one in reversed(entries)}
            self._epochs.judge(step, rule, rows, heads)
        if rule.stages:
            self._judge_sources(step, rule, rows)
        self._rows.update(row.origin for row in rows)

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
        self._served = set()
        self._origins_named, self._joined_size, self._least_size = defaultdict(set), {}, {}

    def _join(self, step):
        files = step.files
        self._asked = Counter(files.validated()) | Counter(step.validation)
        for name, shard in files.shards.items():
            origin = shard.origin
            is_first = origin not in self._least_size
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

    def _judge_row(self, row, files, rule):
        origin = row.origin
        assert origin not in files.reserved(), f"a reserved shard is served: {row}"
        assert rule.pack or not is_masked(origin), f"a masked shard is served in windows: {row}"
        assert row.start >= self._held_out[origin], f"the stream's hold-out is served: {row}"
        if row.start < self._asked[origin]:
            assert origin in self._warned_of, f"validation tokens are served, unwarned: {row}"
        self._first_trained[origin] = min(row.start, self._first_trained.get(origin, row.start))
        targets = {(origin, target) for target in row.targets}
        is_new = self._served.isdisjoint(targets)
        assert is_new or rule.may_repeat, f"a target is repeated within an epoch: {row}"
        self._served |= targets

    def _judge_passes(self, rule, rows, entries):
        """Rows share no target, and come once in a pass. So no target counts twice in one."""
        extents = {one: Extent(name, range(one.span.rows)) for one, name in entries.items()}
        self._passes.begin_step(rule, self._epoch, len(rows), extents)
        for row in rows:
            own = [
                one for one in entries if one.origin == row.origin and one.span.first <= row.start
            ]
            assert own, f"a row is of no entry: {row}"
            entry, numbers = own[-1], self._numbers[own[-1]]
            for target in row.targets:
                first = self._row_with.setdefault((entry, target), row.start)
                assert first == row.start, f"two rows have one target: {row}, and that at {first}"
            self._passes.judge(entry, numbers.setdefault(row.start, len(numbers)))

    def _judge_sources(self, step, rule, rows):
        shards, past = step.files.shards, step.past
        filled = {
            rule.source_of(name)
            for name, (origin, _, _) in shards.items()
            if _has_a_row(origin, past.most_held_out(origin), self._least_size[origin], rule)
            and not past.was_copied(origin)
        }
        sourced = zip(rows, step.column("source"), strict=False)  # fillers come last
        for number, (row, place) in enumerate(sourced, self._rows.total()):
            source = step.info.sources[place]
            names = [name for name, shard in shards.items() if shard.origin == row.origin]
            assert source == rule.source_of_copies(names), f"a row is not of its source: {row}"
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
                places = places_in(row[1:][mask])
                assert all(is_trained(*one) for one in places), f"a masked token counts: {row}"
                targets = {(int(source), place) for place in places}
                assert not targets & self._served, f"a row is repeated within a pass: {row}"
                self._served |= targets


def _origins_in(listed, known_files):
    """A warning names five shards at most. If it has left some out, it may mean any."""
    return {
        shard.origin
        for files in known_files
        for name, shard in files.shards.items()
        if listed.endswith(" more") or name in listed.split(", ")
    }


def _require_newest(step, rule):
    def origins(files):
        left_out = set() if rule.pack else files.masked()
        return {name: shard.origin for name, shard in files.shards.items() if name not in left_out}

    assert origins(step.files) == origins(step.newest), "the epoch reads older shards"
    assert step.validated_quotes == step.newest.validated_quotes(), (
        "the epoch holds out an older version"
    )


def _require_every_shard(files, rule, entries):
    """What is added to a shard joins at once. So does a mixture's new shard, a rewritten one too."""
    stops = {entry.origin: entry.span.stop for entry in entries}
    for name, (origin, _, size) in files.shards.items():
        if rule.reads(name) and (rule.pack or not is_masked(origin)):
            assert origin in stops or not rule.stages, f"a shard is in no pass: {name}"
            assert stops.get(origin, size) == size, f"a shard's end is in no pass: {name}"


def _has_a_row(origin, first, stop, rule):
    """Whether these tokens are sure to give a row, whichever quotes are held out."""
    if is_masked(origin) and not rule.pack:
        return False
    content = content_of(origin)
    quoted = {positions.start for positions in content.quotes.values()}
    return any(
        first <= start and end <= stop and start not in quoted
        for start, end in itertools.pairwise([0, *content.ends])
        if rule.pack or end - start >= 2 * rule.seq_len
    )

"""A training job: its ranks, its checkpoints, and what its user does after an error."""

import copy
import itertools
import json
import logging
import re
from collections import Counter, deque
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from shardfeed import (
    Client,
    NotReadyError,
    RejectedInputError,
    ShardChangedError,
    ShardfeedError,
    SnapshotGoneError,
    StateError,
    UsageError,
)
from shardfeed.protocol.objects import versions_in
from tests.tools.model.contents import places_in
from tests.tools.model.files import BASE, MASKED
from tests.tools.model.judges import CalibrationJudge, Step, TokenJudge, ValidationJudge
from tests.tools.model.rules import Rule

JUDGES = {"tokens": TokenJudge, "calibration": CalibrationJudge, "validation": ValidationJudge}
_LONGEST_SEGMENT = 60
_REPLAYED_STEPS = 12
NEVER = 10**9
"""A stage at so many tokens is never reached, so the epoch before it never ends."""
_MOST_REMEDIES = 8
_MASK_REMEDY = "leave such shards out with mix="
_run_numbers = itertools.count()


@dataclass
class Run:
    name: str = field(default_factory=lambda: f"run-{next(_run_numbers)}")
    snapshots: set = field(default_factory=set)
    version: str | None = None
    """That of val.bin, which its first token round or validation pass has pinned."""
    validation: dict = field(default_factory=dict)
    was_wiped: bool = False

    def forget_pins(self):
        self.snapshots, self.version, self.validation = set(), None, {}
        self.was_wiped = True


class Checkpoint(NamedTuple):
    state: dict | None
    judge: object
    run: Run | None


class Job:
    def __init__(self, hosts, add_shards, kind, variants, shortcut, world_size, has_run):
        """It begins with the first of its `variants` of the settings. Its user can `add_shards`."""
        self._hosts, self._add_shards, self._kind = hosts, add_shards, kind
        self._variants, self._settings = variants, variants[0]
        self._client = Client([host.root for host in hosts.both], timeout=30, shortcut=shortcut)
        self._ranks, self._runs, self._first_epoch = [], [], 0
        self._state, self._judge = None, JUDGES[kind]()
        self._was_wiped, self._snapshot = False, None
        self.awaited_shard = None
        """The name of a shard that its user will put back, so that an error about it can wait."""
        self.disturbed_shards = set()
        """The names under which a shard has gone, or was late to reach the replica."""
        self._open(world_size, self._new_run() if has_run or world_size > 1 else None)
        self.save()

    def close(self):
        self._client.close()

    def pins_were_wiped(self):
        self._was_wiped = self._has_lost_pins = True
        for run in self._runs:
            run.forget_pins()

    def save(self):
        """After the last step that every rank has taken."""
        self._saved = Checkpoint(self._state, copy.deepcopy(self._judge), self._run)

    def resume(self, world_size, run):
        self._state, self._judge = self._saved.state, copy.deepcopy(self._saved.judge)
        is_held = run == "snapshot" and self._kind == "tokens" and self._state
        # Windows follow a snapshot= even into a masked shard, and only warn.
        is_fit = self._settings.get("pack") or not self._hosts.first.files.masked()
        self._snapshot = self._hosts.first.snapshot if is_held and is_fit else None
        if run == "none":
            self._open(1, None)
        elif run == "same" and self._saved.run:
            self._open(world_size, self._saved.run)
        else:
            self._open(world_size, self._new_run())

    def change_settings(self, variant):
        """Go on from the last step that every rank has taken."""
        self._settings = self._variants[variant % len(self._variants)]
        self._open(len(self._ranks), self._run)

    def finish_epoch(self):
        """Bring every rank of a token job to where an epoch begins, if its epochs end."""
        if self._kind == "tokens" and not self._is_endless():
            for _ in range(_LONGEST_SEGMENT):
                self.take_steps([1] * len(self._ranks), asks_progress=False)
                if self._read and self._read[-1].state["cursor"]["step"] == 0:
                    break

    def replay(self, rank):
        """A replay from a few steps back gives what the job read, or says that nothing records it."""
        steps = list(self._read) if self._run or self._snapshot else self._steps_on_one_snapshot()
        if len(steps) < 2 or self._has_lost_pins:
            return
        first, *later = steps
        rank, state = rank % len(self._ranks), json.loads(json.dumps(first.state))
        self._hosts.first.start()
        with self._client.replay(state, rank=rank, world_size=len(self._ranks)) as stream:
            try:
                for step in later:
                    assert _is_same(next(stream), step.batches[rank]), (
                        f"a replay differs from what the job read: {step.info}"
                    )
            except ShardfeedError as error:
                if not self._may_stop_a_replay(error):
                    raise AssertionError(f"a replay was stopped: {error!r}") from error

    def take_new_sets(self):
        """What the warning about a new shape says to do."""
        if self._kind == "calibration" and self._judge.was_told_of_new_shape:
            self._start_epoch_again(self._ranks[0].epoch)

    def validate(self):
        """A whole pass under this job's run, which pins a version."""
        if not (run := self._run):
            return
        with self._client.validation(4, 8, run=run.name) as stream:
            batches = self._hosts.waiting_for(lambda: list(stream))
        version = batches[0].info.snapshot
        assert run.version in (None, version), "the run's validation version changed"
        run.version, run.validation = version, Counter()
        for batch in batches:
            for origin, position in places_in(batch["tokens"][:, 1:][batch["mask"]]):
                run.validation[origin] = max(run.validation[origin], position + 1)

    def take_steps(self, pace, asks_progress=True):
        """Each rank in turn goes to its own number of steps past the slowest."""
        order = sorted(range(len(self._ranks)), key=lambda rank: -pace[rank])
        behind = [pace[rank] - self._taken[rank] for rank in range(len(self._ranks))]
        try:
            for rank in order:
                for _ in range(behind[rank]):
                    self._take_step(rank)
            if asks_progress and self._kind == "tokens" and self._state:
                self._check_progress()
        except StopIteration:
            self._begin_another_pass()
        except ShardfeedError as error:
            self._recover(error, tried=[])

    def _steps_on_one_snapshot(self):
        """A job with no run and no `snapshot=` has no record but the snapshot that its state names."""
        steps = list(self._read)
        return list(
            itertools.takewhile(lambda step: step.info.snapshot == steps[0].info.snapshot, steps)
        )

    def _is_endless(self):
        stages = Rule.of(self._settings).stages
        return bool(stages) and stages[-1][0] >= NEVER

    def _check_progress(self):
        """The slowest rank stands just after the last step that was judged."""
        progress = self._hosts.waiting_for(self._ranks[self._taken.index(0)].progress)
        self._judge.judge_progress(progress, self._settings, self._hosts.past)

    def _new_run(self):
        self._runs.append(Run())
        return self._runs[-1]

    def _open(self, world_size, run):
        for stream in self._ranks:
            stream.close()
        self._run, self._has_lost_pins = run, False
        self._steps, self._taken = [], [0] * world_size
        """The steps that some rank has yet to take, and how many of them each has taken."""
        self._read = deque(maxlen=_REPLAYED_STEPS)
        """The last steps that all of these ranks have taken."""
        self._heard = []
        """Any rank's warnings since the last new step. They excuse no step that came before them."""
        self._ranks = [self._stream(rank, world_size) for rank in range(world_size)]

    def _stream(self, rank, world_size):
        options = {"rank": rank, "world_size": world_size, "run": self._run and self._run.name}
        if self._snapshot:
            options["snapshot"] = self._snapshot
        stream = getattr(self._client, self._kind)(**self._settings, **options)
        if self._state:
            state = json.loads(json.dumps(self._state))
            stream.load_state_dict(state, allow=["batch_size", "batch_tokens", "mix"])
        else:
            stream.skip_to_epoch(self._first_epoch)
        return stream

    def _next(self, rank):
        return self._hosts.waiting_for(self._ranks[rank].__next__)

    def _take_step(self, rank):
        first = self._hosts.first
        # With snapshot=, nothing takes a stream back to the first daemon after a failover.
        may_be_behind = self._snapshot and self._hosts.replica.files != first.files
        newest = first.files if first.is_up and not may_be_behind else None
        with _warnings() as warnings:
            try:
                batch = self._next(rank)
            except StopIteration:
                assert self._kind == "validation", "an endless stream ended"
                assert self._taken[rank] == len(self._steps), "ranks part: one ended early"
                raise
        self._hear(warnings, batch.info, newest)
        state = self._ranks[rank].state_dict()
        if self._taken[rank] == len(self._steps):
            self._steps.append(self._new_step(batch.info, state, newest))
        step = self._steps[self._taken[rank]]
        self._taken[rank] += 1
        step.batches[rank] = batch
        if (_place(batch.info), state) != (_place(step.info), step.state):
            self._require_an_error(f"ranks part: rank {rank} is at {batch.info}, not {step.info}")
        if min(self._taken):
            self._judge_oldest_step()

    def _files_of(self, info):
        return self._hosts.files_of(info.snapshot) if self._kind == "tokens" else None

    def _hear(self, warnings, info, newest):
        """A warning has names in it, and the judge needs the files that they may refer to."""
        for warning in warnings:
            is_alone = len(self._ranks) == 1
            assert is_alone or "lost the pins" not in warning, "ranks may part, and only warn"
            for name in re.findall(r"\w+\.bin", warning) if "These shards" in warning else ():
                assert self._reads(name), f"a warning names a shard that is not read: {warning}"
        named = [one for one in (self._files_of(info), newest or self._hosts.replica.files) if one]
        if not newest:
            named.append(self._hosts.first.files)  # it may have come back meanwhile
        self._heard += [(warning, named) for warning in warnings]

    def _new_step(self, info, state, newest):
        run, validation = self._run, {}
        if run and not self._snapshot and self._kind == "tokens":
            # A step that only continues the last step's snapshot makes no pin, even after a wipe.
            before = self._steps[-1].info.snapshot if self._steps else self._judge.snapshot
            if info.snapshot not in run.snapshots and info.snapshot != before:
                validation = run.validation
                _, version = versions_in(info.snapshot)
                assert run.version in (None, version), f"the run's version is not held out: {info}"
                run.version = version
            run.snapshots.add(info.snapshot)
        heard, self._heard = self._heard, []
        files, is_pinned = self._files_of(info), bool(run or self._snapshot)
        quotes = self._hosts.quotes_validated_in(info.snapshot) if files else set()
        return Step(
            info,
            state,
            heard,
            files,
            newest,
            is_pinned,
            validation,
            quotes,
            self._settings,
            self._hosts.past,
        )

    def _judge_oldest_step(self):
        step = self._steps.pop(0)
        self._taken = [taken - 1 for taken in self._taken]
        for warning, known_files in step.warnings:
            self._judge.hear(warning, known_files)
        try:
            self._judge.judge(step)
        except AssertionError as error:
            error.add_note(f"At {step.info}, under {step.settings}, in {step.files}")
            raise
        self._state = step.state
        self._read.append(step)

    def _require_an_error(self, fault):
        """A rank that began after a wipe cannot know of it. The others must stop the job soon."""
        assert self._has_lost_pins, fault
        for _, rank in itertools.product(range(_LONGEST_SEGMENT), range(len(self._ranks))):
            with suppress(StopIteration):
                self._next(rank)
        raise AssertionError(f"{fault}, and none raises")

    def _begin_another_pass(self):
        self._state, self._judge = None, ValidationJudge()
        self._open(len(self._ranks), self._run)

    def _recover(self, error, tried):
        """Follow the error's remedy. It must lead to a step, or to an error with another cause."""
        if self._is_rightly_refused(error) or self._awaits_its_shard(error):
            return
        is_new = _cause_of(error) not in tried and len(tried) < _MOST_REMEDIES
        assert is_new, f"a remedy did not work: {error!r}"
        self._follow_remedy(error)
        try:
            for rank in range(len(self._ranks)):
                self._take_step(rank)
        except StopIteration:
            self._begin_another_pass()
        except ShardfeedError as another:
            self._recover(another, [*tried, _cause_of(error)])

    def _reads(self, name):
        return Rule.of(self._settings).reads(name)

    def _awaits_its_shard(self, error):
        name = self.awaited_shard
        return name and f"The shard {name} is missing" in str(error) and self._reads(name)

    def _has_lost_its_shard(self, error):
        name = re.search(r"The shard (\S+)", str(error))[1]
        return name in self.disturbed_shards and self._reads(name)

    def _is_rightly_refused(self, error):
        """A new job may not start on a root that has a fault. It tries again after the next step."""
        if "No new token stream starts" not in str(error) or _MASK_REMEDY in str(error):
            return False
        assert self._state is None, f"a stream that was under way was refused: {error!r}"
        assert any(host.has_a_fault for host in self._hosts.both), (
            f"a right root is refused: {error!r}"
        )
        return True

    def _may_stop_a_replay(self, error):
        if isinstance(error, ShardChangedError):
            return self._has_lost_its_shard(error)
        if isinstance(error, SnapshotGoneError):
            return self._was_wiped
        return not (self._run or self._snapshot) and "had no run" in str(error)

    def _follow_remedy(self, error):
        """Do what the error says and no more, once it is clear that it has a cause."""
        message, needless = str(error), f"a healthy run was stopped: {error!r}"
        if isinstance(error, ShardChangedError) and "under another run" in message:
            assert self._has_lost_its_shard(error), needless
        elif isinstance(error, StateError) and "load the last checkpoint" in message:
            # A client remembers a run's validation pin from one pass to the next.
            since_last_pass = self._kind == "validation" and self._run.was_wiped
            assert self._has_lost_pins or since_last_pass, needless
        elif isinstance(error, SnapshotGoneError):
            assert self._was_wiped, needless
            if epoch := re.search(r"skip_to_epoch\((\d+)\)", message):
                self._start_epoch_again(int(epoch[1]))
                return
            assert "state under a new run name" in message, f"no remedy: {error!r}"
        elif isinstance(error, RejectedInputError) and "val.reserved now keeps" in message:
            assert self._state is None, needless
            assert self._hosts.first.files.reserved(), needless
        elif isinstance(error, RejectedInputError) and _MASK_REMEDY in message:
            masked = set().union(*(host.files.masked() for host in self._hosts.both))
            assert any(map(self._reads, masked)), needless
            assert not self._settings.get("pack"), needless
            self._settings = {**self._settings, "mix": Rule.of(self._settings).without(MASKED)}
        elif isinstance(error, UsageError) and (key := re.search(r"'(\S+)' of mix", message)):
            self._mend_key(key[1], message)
        elif isinstance(error, UsageError) and "Add shards" in message:
            assert Rule.of(self._settings).exhausted == "stop", needless  # the base fills a step
            self._add_shards()
        elif isinstance(error, NotReadyError) and "has never had a shard. Land one" in message:
            self._add_shards()
        else:
            raise AssertionError(needless) from error
        if "no snapshot=" in message:
            self._snapshot = None
        needs_new_run = self._run and re.search("another run|new run name", message)
        self._open(len(self._ranks), self._new_run() if needs_new_run else self._run)

    def _mend_key(self, key, message):
        """A new mix has an empty source."""
        if "give this one the weight 0" in message:
            other_key = None
        else:
            assert re.search(rf"The names are .*{BASE}.* Give one of those", message), message
            other_key = BASE
        mix = Rule.of(self._settings).with_weight_moved(key, other_key)
        # A stage that is left with no weight is refused, with the remedy to give one source a weight.
        mix = [
            (at, weights if any(weights.values()) else {**weights, BASE: 1}) for at, weights in mix
        ]
        self._settings = {**self._settings, "mix": mix}

    def _start_epoch_again(self, epoch):
        self._state, self._judge, self._first_epoch = None, JUDGES[self._kind](), epoch
        self._open(len(self._ranks), self._run and self._new_run())
        self.save()


def _cause_of(error):
    """Each key of a mix can be at fault, but one remedy mends all the shards or all the pins."""
    return type(error), *re.findall(r"'(\S+)' of mix", str(error))


def _is_same(batch, other):
    is_equal = (np.array_equal(batch[name], other[name]) for name in other)
    return _place(batch.info) == _place(other.info) and all(is_equal)


def _place(info):
    return info.epoch, info.step, info.snapshot


@contextmanager
def _warnings():
    heard, handler, logger = [], logging.Handler(), logging.getLogger("shardfeed")
    handler.emit = lambda record: heard.append(record.getMessage())
    logger.addHandler(handler)
    try:
        yield heard
    finally:
        logger.removeHandler(handler)

"""The steps of the model-based test. After each, every job trains on, and is judged.

A step's arguments are plain JSON, and any list of steps after `begin` is valid. So a failure can be
printed, replayed and cut down without hypothesis, which would need hours to shrink it.
"""

import itertools
from dataclasses import replace

from hypothesis import strategies as st

from tests.tools.model.contents import FIRST_MASKED, ORIGINS, content_of, is_masked
from tests.tools.model.files import BASE, MASKED, SETS, Files, Shard, Val
from tests.tools.model.jobs import NEVER, Job

_SIZES = [{"batch_size": size} for size in (2, 1, 3)]
_RULES = [
    {"batch_size": 1, "mix": {"web_*": 3, "*": 1}},
    {"batch_size": 1, "mix": {"web_*": 3, "*": 1}, "exhausted": "drop"},
    {"batch_size": 2, "mix": {"web_*": 1, "*": 1}},
    {"batch_size": 1, "mix": {"web_*": 1, "*": 1}, "exhausted": "stop"},
    {"batch_size": 2},
]
_STAGES = [(0, {"*": 1}), (200, {"web_*": 1, "code_*": 2, "*": 0.5})]
_KEYS = [
    {"batch_size": 1, "mix": {"web_*": 1, BASE: 1}, "exhausted": "stop"},
    {"batch_size": 1, "mix": _STAGES},
    {"batch_size": 3},
    {"batch_size": 3, "mix": _STAGES, "exhausted": "drop"},
    {"batch_size": 2, "mix": {"code_*": 2, "web_*": 0, BASE: 1}},
    {"batch_size": 3, "mix": {"web_*": 3, "*": 1}, "exhausted": "stop"},
    {"batch_size": 2, "mix": {"web_*": 1, BASE: 2}, "exhausted": "drop"},
]
_ENDLESS = [(0, {"web_*": 3, BASE: 1}), (NEVER, {BASE: 1})]
_PACKED = {"pack": True, "seq_len": 8}
_PACKED_RULES = [
    {"batch_size": 2, "mix": {"web_*": 1, "*": 1}},
    {"batch_size": 3, "mix": {"web_*": 1, "*": 2}, "exhausted": "drop"},
    {"batch_size": 1, "mix": [(0, {"*": 1}), (100, {"web_*": 1, "*": 3})]},
    {"batch_size": 2, "mix": {"web_*": 1, BASE: 1}, "exhausted": "stop"},
    {"batch_size": 2},
]
JOBS = [
    ("tokens", _SIZES[:1]),
    ("tokens", _SIZES),
    ("tokens", _RULES),
    ("tokens", _KEYS),
    ("tokens", [{"batch_size": size, "mix": _ENDLESS} for size in (3, 2)]),
    ("tokens", [_PACKED | variant for variant in _SIZES]),
    ("tokens", [_PACKED | variant for variant in _PACKED_RULES]),
    ("calibration", [{"sets": SETS, "batch_tokens": budget} for budget in (32, 20, 50)]),
    ("calibration", [{"sets": sets, "batch_tokens": 32} for sets in (SETS, {"b": 2, "a": 1})]),
    ("validation", _SIZES),
]
"""Each one's kind, and the settings that it changes between."""
MOST_RANKS = 3
MOST_SHARDS = 5
"""A warning names no more. Only masked shards, a remedy, and shards that stay for one step go past it."""
CROWD = 17
"""When so many shards go and as many land, there are hundreds of ways to pair them."""
SOURCES = ["web", "code"]
NAMES = [f"{source}_{number}.bin" for number in range(4) for source in SOURCES]
OUTAGES = ["kill", "fail_over", "wipe", "kill_and_wipe"]

names = st.sampled_from(NAMES)
picks = st.integers(0, MOST_SHARDS - 2)
documents = st.integers(3, 8)
variants = st.integers(0, 209)
"""Each job takes it modulo its own number of variants."""
world_sizes = st.integers(1, MOST_RANKS)
paces = st.lists(st.sampled_from([0, 1, 2, 3, 5, 8, 13]), min_size=MOST_RANKS, max_size=MOST_RANKS)
vals = st.fixed_dictionaries(
    {
        "docs_per_source": st.integers(1, 4),
        "sources": st.sampled_from([["*"], [BASE, "web_*", MASKED], [BASE]]),
        "exclude": st.sampled_from([[], ["code_*"], ["*_0.bin"]]),
        "reserved": st.sampled_from([[], [], ["code_0.bin"], ["*_1.bin"]]),
    }
)
job_options = st.fixed_dictionaries(
    {"shortcut": st.booleans(), "world_size": world_sizes, "has_run": st.booleans()}
)


beginnings = st.fixed_dictionaries(
    {
        "step": st.just("begin"),
        "val": vals,
        "seed": st.integers(0, 9),
        "rounds": st.sampled_from([7, 12, 20]),
        "jobs": st.lists(job_options, min_size=len(JOBS), max_size=len(JOBS)),
    }
)
STEPS = {}
"""By name, the strategy for each step but `begin` and the outages."""


def step(**strategies):
    def register(method):
        name = method.__name__
        STEPS[name] = st.fixed_dictionaries({"step": st.just(name), **strategies, "pace": paces})
        return method

    return register


def _name_for(shard, name):
    """A masked shard's names are such that one key of a mix can leave them all out."""
    return MASKED.replace("*", name) if is_masked(shard.origin) else name


class Machine:
    def __init__(self, hosts):
        self._hosts, self._jobs, self._crowds = hosts, [], []
        self._replica_lags = False
        self._identities, self._set_versions = itertools.count(), itertools.count()
        self._masked_origins = itertools.count(FIRST_MASKED)

    def teardown(self):
        for job in self._jobs:
            job.close()
        for host in self._hosts.both:
            assert "Traceback" not in host.daemon.log, host.daemon.log

    def begin(self, val, seed, rounds, jobs):
        shards = {name: self._new_shard(6) for name in NAMES[:2]} | {BASE: self._new_shard(12)}
        sets = {name: next(self._set_versions) for name in SETS}
        self._hosts.reset(Files(shards, sets, Val(**val)))
        self._crowds = [
            {f"aux_{letter}{number}.bin": self._new_shard(1) for number in range(CROWD)}
            for letter in "ab"
        ]
        settings = {
            "tokens": {"seq_len": 4, "seed": seed, "refresh_windows": rounds, "epochs": None},
            "calibration": {"seed": seed, "epochs": None},
            "validation": {"seq_len": 4},
        }
        for (kind, variants), options in zip(JOBS, jobs, strict=True):
            variants = [settings[kind] | variant for variant in variants]
            self._jobs.append(Job(self._hosts, self._add_shards, kind, variants, **options))

    # Shards and sets

    @step(name=names, documents=documents)
    def land(self, name, documents, pace):
        """Under a name that is in use, it replaces that shard."""
        self._change(self._files.with_shard(name, self._new_shard(documents)), pace)

    @step(name=st.sampled_from(NAMES[:3]), documents=documents)
    def land_masked(self, name, documents, pace):
        """The packed jobs read it. The others must leave it out."""
        shard = self._new_shard(documents + 2, next(self._masked_origins))
        self._hold(self._files.with_shard(_name_for(shard, name), shard))
        self._train([steps + 5 for steps in pace])

    @step(pick=picks, documents=documents)
    def grow(self, pick, documents, pace):
        name = self._pick(pick) or BASE
        self._change(self._files.with_shard(name, self._grown(name, documents)), pace)

    @step(source=st.sampled_from(["web", *SOURCES]), documents=documents, is_whole=st.booleans())
    def rewrite(self, source, documents, is_whole, pace):
        """A source's first shard, or all of its shards, get other content under their names."""
        files = self._files
        names = sorted(name for name in files.shards if name.startswith(source))
        for name in names if is_whole else names[:1]:
            files = files.with_shard(name, self._new_shard(documents + 2))
        self._change(files, pace)
        self._train([2 * steps for steps in pace])

    @step(shift=st.integers(1, len(NAMES) - 1), documents=documents)
    def rename_all(self, shift, documents, pace):
        """Every shard grows and takes another name, while one crowd of shards goes and another lands."""
        files, (going, landing) = self._files, self._crowds
        self._hold(replace(files, shards=files.shards | going))
        self._train(pace)
        shards = {name: shard for name, shard in self._files.shards.items() if name not in going}
        renamed = {name: shard for name, shard in shards.items() if name not in NAMES}
        for name in shards.keys() - renamed.keys():
            to = NAMES[(NAMES.index(name) + shift) % len(NAMES)]
            renamed[to] = self._grown(name, documents)
        self._hold(replace(files, shards=renamed | landing))
        self._train(pace)
        shards = {name: shard for name, shard in self._files.shards.items() if "aux" not in name}
        self._hold(replace(files, shards=shards))

    @step(pick=picks, to=names)
    def rename(self, pick, to, pace):
        files = self._files
        if name := self._pick(pick):
            shard = files.shards[name]
            files = files.without_shard(name).with_shard(_name_for(shard, to), shard)
        self._change(files, pace)

    @step(pick=picks, to=names)
    def copy(self, pick, to, pace):
        shard = self._files.shards[self._pick(pick) or BASE]
        copy = shard._replace(identity=next(self._identities))
        self._change(self._files.with_shard(_name_for(copy, to), copy), pace)

    @step(documents=documents)
    def land_twice(self, documents, pace):
        """A shard lands in one source, and a copy of it in another. Later both go."""
        web, code = (f"{source}_twin.bin" for source in SOURCES)
        shard = self._new_shard(documents + 4)
        copy = shard._replace(identity=next(self._identities))
        self._hold(self._files.with_shard(web, shard).with_shard(code, copy))
        self._train([steps + 8 for steps in pace])
        self._hold(self._files.without_shard(web).without_shard(code))

    @step(pick=picks)
    def delete(self, pick, pace):
        self._change(self._files.without_shard(self._pick(pick)), pace)

    @step(pick=picks)
    def mislay(self, pick, pace):
        """A job that misses the shard waits until it is put back, which must be remedy enough."""
        if not (name := self._pick(pick)):
            return
        shard = self._files.shards[name]
        waiting = [job for job in self._jobs if name not in job.disturbed_shards]
        for job in waiting:
            job.awaited_shard = name
        self._change(self._files.without_shard(name), pace)
        self._hold(self._files.with_shard(name, shard))
        for job in waiting:
            job.awaited_shard = None
            job.disturbed_shards.discard(name)
        self._train([steps + 1 for steps in pace])

    @step(name=st.sampled_from(SETS))
    def replace_set(self, name, pace):
        sets = {**self._files.sets, name: next(self._set_versions)}
        self._change(replace(self._files, sets=sets), pace)

    # Settings

    @step(val=vals)
    def reload_val(self, val, pace):
        self._change(replace(self._files, val=Val(**val)), pace)

    @step()
    def hold_out_quotes(self, pace):
        """In an epoch that began with no quote held out, the base's two quotes come to be.

        A reserved shard lands with the later one, and `[val]` reaches into the earlier one.
        """
        val, quotes = self._files.val, content_of(self._files.shards[BASE].origin).quotes
        later = max(quotes, key=lambda quote: quotes[quote].start)
        self._hold(replace(self._files, val=Val(docs_per_source=1)))
        for job in self._jobs:
            job.finish_epoch()
        self._train([1] * MOST_RANKS)
        fresh = map(self._new_shard, itertools.repeat(6))
        shard = next(one for one in fresh if later in content_of(one.origin).quotes)
        more = Val(docs_per_source=2, sources=(BASE,), reserved=("bench*",))
        self._hold(replace(self._files, val=more).with_shard("bench.bin", shard))
        self._train([steps + 13 for steps in pace])
        self._hold(replace(self._files, val=val).without_shard("bench.bin"))

    @step(dim=st.sampled_from([8, 4]), prefix=st.sampled_from([[2, 6], [2, 16, 17]]))
    def reload_calibration(self, dim, prefix, pace):
        shape = self._files.shape._replace(dim=dim, query_prefix=tuple(prefix))
        self._change(replace(self._files, shape=shape), pace)

    @step(wrong=st.sampled_from([{"separator": 5}, {"dtype": "uint32"}, {"dir": "elsewhere"}]))
    def reload_wrong_shards(self, wrong, pace):
        self._hosts.first.start()
        with self._hosts.first.with_wrong_settings(wrong):
            self._train(pace)

    # Hosts

    def kill(self, pace):
        self._hosts.first.kill()
        self._hosts.first.start()
        self._train(pace)

    def fail_over(self, pace):
        """The first daemon stays down until a stream waits for it."""
        self._hosts.first.kill()
        self._train(pace)

    def wipe(self, pace):
        self._wipe(pace)

    def kill_and_wipe(self, pace):
        self._hosts.first.kill()
        self._wipe(pace)

    @step(lags=st.booleans())
    def set_replica(self, lags, pace):
        self._replica_lags = lags
        self._change(self._files, pace)

    # Jobs

    @step()
    def save(self, pace):
        for job in self._jobs:
            job.save()
        self._train(pace)

    @step(
        world_size=world_sizes,
        runs=st.lists(st.sampled_from(["same", "new", "none", "snapshot"]), min_size=3, max_size=3),
        save_first=st.booleans(),
    )
    def resume(self, world_size, runs, save_first, pace):
        for job, run in zip(self._jobs, itertools.cycle(runs)):
            if save_first:
                job.save()
            job.resume(world_size, run)
        self._train(pace)

    @step(series=st.lists(variants, min_size=2, max_size=4, unique=True))
    def change_settings(self, series, pace):
        for variant in series:
            for job in self._jobs:
                job.change_settings(variant)
            self._train(pace)

    @step(repeating=st.sampled_from([0, 2]), then=st.sampled_from([1, 3, 4]))
    def forbid_repeats(self, repeating, then, pace):
        """One job repeats until a small source is likely in its second pass, and then it may not."""
        job = self._jobs[JOBS.index(("tokens", _RULES))]
        for variant, steps in ((repeating, 13 + max(pace)), (then, 8)):
            job.change_settings(variant)
            job.take_steps([steps] * MOST_RANKS)

    @step(variant=variants)
    def change_between_epochs(self, variant, pace):
        for job in self._jobs:
            job.finish_epoch()
            job.change_settings(variant)
        self._train(pace)

    @step(rank=st.integers(0, MOST_RANKS - 1))
    def replay(self, rank, pace):
        for job in self._jobs:
            job.replay(rank)
        self._train(pace)

    @step()
    def validate(self, pace):
        for job, (kind, _) in zip(self._jobs, JOBS, strict=True):
            if kind == "tokens":
                job.validate()
        self._train(pace)

    @step()
    def take_new_sets(self, pace):
        for job in self._jobs:
            job.take_new_sets()
        self._train(pace)

    @property
    def _files(self):
        return self._hosts.first.files

    def _new_shard(self, documents, masked_origin=None):
        identity = next(self._identities)
        origin = masked_origin or identity
        assert identity < FIRST_MASKED, "an example has too many steps"
        assert origin < ORIGINS, "an example has too many masked shards"
        return Shard(origin, identity, content_of(origin).size_of(documents))

    def _grown(self, name, documents):
        shard = self._files.shards[name]
        if self._hosts.past.was_copied(shard.origin):
            return shard
        content = content_of(shard.origin)
        return shard._replace(size=content.size_of(content.ends.index(shard.size) + 1 + documents))

    def _add_shards(self):
        """As a user does whom an error tells to: a large one for each source, under new names."""
        files = self._files
        for source in SOURCES:
            shard = self._new_shard(12)
            files = files.with_shard(f"{source}_{shard.identity}.bin", shard)
        self._hosts.first.start()
        self._hold(files)

    def _pick(self, pick):
        names = sorted(self._files.shards.keys() - {BASE})
        return names[pick % len(names)] if names else None

    def _change(self, files, pace):
        before, after = (len(one.shards.keys() - one.masked()) for one in (self._files, files))
        if after <= max(MOST_SHARDS, before):
            self._hold(files)
        self._train(pace)

    def _hold(self, files):
        # Reserving a copy of the base shard could leave nothing to train on, which is a true error.
        if files.shards[BASE].origin in files.reserved():
            return
        self._hosts.past.add(files)
        for host in [self._hosts.first] if self._replica_lags else self._hosts.both:
            self._note_losses(host.files, files)
            host.hold(files)
        self._note_losses(self._hosts.replica.files, files)
        self._note_losses(files, self._hosts.replica.files)

    def _note_losses(self, before, after):
        for name, shard in before.shards.items():
            now = after.shards.get(name)
            if not now or now.origin != shard.origin or now.size < shard.size:
                for job in self._jobs:
                    job.disturbed_shards.add(name)

    def _wipe(self, pace):
        self._hosts.first.wipe()
        for job in self._jobs:
            job.pins_were_wiped()
        self._train(pace)

    def _train(self, pace):
        for job in self._jobs:
            job.take_steps(pace)

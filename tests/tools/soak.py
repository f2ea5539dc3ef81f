"""A soak on loopback: files land, and workers, trainers and the daemon are killed at random.

    python -m tests.tools.soak                 # ten minutes, 16 trainers

Afterwards every batch that a trainer saw is compared with an undisturbed read, and that read is
judged by `soak_corpus`. The daemon is spared for the last part of the run, so that its memory and open
files have time to drift.
"""

import argparse
import itertools
import json
import logging
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict, deque
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import psutil

from shardfeed import Client
from tests.support.batches import digest
from tests.support.daemon import Daemon, free_port, until
from tests.support.repository import REPOSITORY
from tests.support.root import Root
from tests.tools.soak_corpus import HEAD, RESERVED, Shards, ends_epoch

WORLD = 2
KILLING_SHARE = 0.6
BATCHES_PER_CHANGE = 70
KINDS = ["calibration", "windows", "packed mixture", "calibration mixture", "windows mixture"]


def kind_of(job):
    return KINDS[job % len(KINDS)]


def open_stream(root, tcp, trainer, number):
    """Trainers are ranks of jobs of two. The jobs differ in stream and in the way to the daemon.

    The weights and batch sizes of a mixture depend on the batch's `number`.
    """
    job, rank = divmod(trainer, WORLD)
    client = Client(tcp if job % 3 == 0 else root, timeout=300, shortcut=job % 3 == 1)
    common = {"seed": job, "epochs": None, "rank": rank, "world_size": WORLD, "run": f"job{job}"}
    turn = number // BATCHES_PER_CHANGE % 3
    match kind_of(job):
        case "calibration":
            return client.calibration("v6", 600, **common)
        case "windows":  # it begins before any masked shard lands, and must leave those out
            return client.tokens(32, 4, refresh_windows=300, **common)
        case "packed mixture":
            mix = {"mix": {"web_1.bin": 1 + turn, "*": 2}, "exhausted": "drop"}
            return client.tokens(64, 6 + turn, refresh_windows=100, pack=True, **mix, **common)
        case "calibration mixture":
            return client.calibration({"v6": 1 + turn, "v7": 1}, 500 + 100 * turn, dim=32, **common)
        case "windows mixture":
            mix = {"web_*1.bin": 1 + turn, "web_*": 2}
            return client.tokens(
                32, 3 + turn, refresh_windows=300, mix=mix, documents=True, **common
            )


def read(root, tcp, trainer, number=0, state=None):
    """Yield each batch from `number` on, with its stream."""
    while True:
        with open_stream(root, tcp, trainer, number) as stream:
            if state:
                stream.load_state_dict(state, allow=["batch_size", "batch_tokens", "mix"])
            for batch in stream:
                yield batch, stream
                number += 1
                if "mixture" in kind_of(trainer // WORLD) and number % BATCHES_PER_CHANGE == 0:
                    break
            state = stream.state_dict()


def train(folder, tcp, trainer):
    """Log each batch's number and digest, and checkpoint now and then."""
    checkpoint = folder / f"{trainer}.json"
    number, state = json.loads(checkpoint.read_text()) if checkpoint.exists() else (0, None)
    with open(folder / f"{trainer}.log", "ab", buffering=0) as log:
        for batch, stream in read(folder / "data", tcp, trainer, number, state):
            log.write(f"{number} {digest(batch)}\n".encode())
            if (number := number + 1) % 23 == 0:
                checkpoint.with_suffix(".tmp").write_text(json.dumps([number, stream.state_dict()]))
                checkpoint.with_suffix(".tmp").replace(checkpoint)
            time.sleep(0.02)


class Soak:
    def __init__(self, folder, seed):
        self.folder, self.chance, self.events = folder, random.Random(seed), Counter()
        self.tcp = f"tcp://127.0.0.1:{free_port()}"
        self.root = Root(folder / "data").configure(
            server={"bind": self.tcp},
            watch={"settle_seconds": 0.1},
            shards={"dtype": "uint32"},
            val={"docs_per_source": HEAD, "group_by": "^.", "reserved": [RESERVED]},
        )
        self.daemon, self.trainers = Daemon(self.root), {}
        self.shards = Shards(self.root, self.chance)
        self.root.calibration("v7", samples=300, width=48)
        self.land_set()
        self.land_shard()
        self.land_shard()

    def land_set(self):
        self.root.calibration(
            seed=self.chance.getrandbits(32), samples=self.chance.randint(500, 1500), width=64
        )

    def land_shard(self):
        self.shards.land(has_mask=False)

    def land_masked_shard(self):
        self.shards.land(has_mask=True)

    def start_trainer(self, trainer):
        command = [
            sys.executable,
            "-m",
            "tests.tools.soak",
            "--trainer",
            self.folder,
            self.tcp,
            str(trainer),
        ]
        with open(self.folder / f"{trainer}.err", "a") as errors:
            self.trainers[trainer] = subprocess.Popen(command, stderr=errors, cwd=REPOSITORY)

    def kill_trainer(self):
        trainer = self.chance.choice(list(self.trainers))
        self.require_alive()
        self.trainers[trainer].kill()
        self.trainers[trainer].wait()
        self.start_trainer(trainer)

    def kill_worker(self):
        with suppress(psutil.NoSuchProcess, IndexError):
            self.chance.choice(psutil.Process(self.daemon.process.pid).children()).kill()

    def kill_daemon(self):
        self.daemon.kill()
        self.daemon.launch()

    def require_alive(self):
        assert self.daemon.process.poll() is None, self.daemon.log
        for trainer, process in self.trainers.items():
            assert process.poll() is None, (self.folder / f"{trainer}.err").read_text()

    def usage(self):
        """The private memory and open files of the supervisor and its long-lived workers."""
        supervisor, memory, files = psutil.Process(self.daemon.process.pid), 0, 0
        for process in [supervisor, *supervisor.children()]:
            with suppress(psutil.Error):
                if time.time() - process.create_time() > 2:
                    info = process.memory_info()
                    memory, files = (
                        memory + info.rss - getattr(info, "shared", 0),
                        files + process.num_fds(),
                    )
        return memory, files

    def disturb(self, seconds):
        """Cause random events for this long, and return samples of `usage` from the last part."""
        mean_pause = min(1, seconds / 20)  # a short run must have time for each kind of event
        gentle = [self.land_set, self.land_shard, self.land_masked_shard, self.kill_trainer]
        harsh = [*gentle, self.kill_worker, self.kill_worker, self.kill_daemon]

        def lacks_a_kind():
            return not all(self.events[event.__name__] for event in harsh)

        turns, samples = [], []
        started = time.monotonic()
        while (share := (time.monotonic() - started) / seconds) < 1 or lacks_a_kind():
            # The events are drawn without replacement, so each kind comes soon.
            choices = harsh if share < KILLING_SHARE or lacks_a_kind() else gentle
            turns = [turn for turn in turns if turn in choices] or self.chance.sample(
                choices, len(choices)
            )
            (event := turns.pop())()
            self.events[event.__name__] += 1
            time.sleep(mean_pause * self.chance.uniform(0.2, 1.8))
            self.require_alive()
            if share > KILLING_SHARE + 0.1:
                samples.append(self.usage())
        return samples

    def await_progress(self):
        def sizes():
            logs = (self.folder / f"{trainer}.log" for trainer in self.trainers)
            return [log.stat().st_size if log.exists() else 0 for log in logs]

        before = sizes()
        until(
            lambda: self.require_alive() or all(map(int.__gt__, sizes(), before)),
            120,
            "every trainer",
        )

    def judge(self, job):
        """Judge all that a job's trainers saw, and return how many batches that was."""
        logs = {trainer: self.log_of(trainer) for trainer in range(job * WORLD, (job + 1) * WORLD)}
        steps = self.undisturbed(logs)
        if "calibration" in kind_of(job):
            deque(steps, maxlen=0)
        else:
            self.shards.judge(steps)
        return sum(len(seen) for log in logs.values() for seen in log.values())

    def log_of(self, trainer):
        """Return, by each batch's number, its digest from each time that the trainer took it."""
        log = defaultdict(list)
        for line in (self.folder / f"{trainer}.log").read_text().splitlines():
            number, seen = line.split()
            log[int(number)].append(seen)
        assert log.keys() == set(range(len(log))), f"trainer {trainer} skipped a batch"
        return log

    def undisturbed(self, logs):
        """Yield a job's steps, each compared with the logs. The run's pins replay its data.

        A packed job is read on to its epoch's end, so that every epoch can be judged whole.
        """
        with ExitStack() as stack:
            ranks = [stack.enter_context(closing(read(self.root, self.tcp, one))) for one in logs]
            for number in itertools.count():
                step = [next(rank)[0] for rank in ranks]
                for (trainer, log), batch in zip(logs.items(), step, strict=True):
                    is_same = set(log.get(number, ())) <= {digest(batch)}
                    assert is_same, f"trainer {trainer} got another batch {number}"
                yield step
                is_logged = any(number + 1 in log for log in logs.values())
                if not is_logged and ("mask" not in step[0] or ends_epoch(step[0])):
                    return


def soak(folder, seconds, trainers, seed):
    run = Soak(folder, seed)
    with run.daemon:
        try:
            for trainer in range(trainers):
                run.start_trainer(trainer)
            run.await_progress()
            samples = run.disturb(seconds)
            run.await_progress()
        finally:
            for process in run.trainers.values():
                process.kill()
                process.wait()
        batches = sum(map(run.judge, range(trainers // WORLD)))
        assert "Traceback" not in run.daemon.log, run.daemon.log
    third = max(1, len(samples) // 3)
    early, late = (
        [statistics.median(c) for c in zip(*part, strict=True)]
        for part in (samples[:third], samples[-third:])
    )
    return {
        "batches": batches,
        **run.events,
        "memory": (early[0], late[0]),
        "files": (early[1], late[1]),
    }


def main():
    parser = argparse.ArgumentParser(
        prog="python -m tests.tools.soak", description=__doc__.splitlines()[0]
    )
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--trainers", type=int, default=16, help="an even number")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--trainer", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.trainer:
        train(Path(options.trainer[0]), options.trainer[1], int(options.trainer[2]))
    # The undisturbed reads would warn of every pass over the tiny sources.
    logging.getLogger("shardfeed").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory(prefix="shardfeed-soak-") as folder:
        result = soak(Path(folder), options.seconds, options.trainers, options.seed)
    print(json.dumps(result))
    for name in ("memory", "files"):
        early, late = result[name]
        assert late <= 1.15 * early, f"the daemon's {name} grew from {early:,} to {late:,}"


if __name__ == "__main__":
    main()

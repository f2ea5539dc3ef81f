"""Running a daemon, a command, or one of `programs/`, on either side."""

import json
import subprocess
from contextlib import closing, contextmanager

from tests.support.daemon import Daemon
from tests.support.released import REPOSITORY


@contextmanager
def serving(side, root, **options):
    daemon = Daemon(root, side.command, **options)
    with closing(daemon.client):
        try:
            yield daemon.start()
        finally:
            daemon.stop()
    assert "Traceback" not in daemon.log, daemon.log


def command(side, *arguments, **options):
    line = [*side.command, *map(str, arguments)]
    result = subprocess.run(line, capture_output=True, text=True, timeout=180, **options)
    assert "Traceback" not in result.stderr, result.stderr
    return result


@contextmanager
def launched(side, program, **request):
    """A program reads its request as a line of JSON, and prints its answer as another."""
    line = [side.python, "-m", f"tests.compatibility.programs.{program}"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(line, cwd=REPOSITORY, **pipes) as process:
        try:
            print(json.dumps(request, default=str), file=process.stdin, flush=True)
            yield process
        finally:
            process.kill()


def answer(process):
    line = process.stdout.readline()
    assert line, "the program failed: see its standard error"
    return json.loads(line)


def ask(side, program, **request):
    with launched(side, program, **request) as process:
        return answer(process)


def train(side, target, streams, **options):
    """For each stream: its `batches`, its `states`, and more. See programs/trainer.py."""
    return ask(side, "trainer", target=target, streams=streams, **options)


def batches(read):
    return {name: stream["batches"] for name, stream in read.items()}


def resumptions(streams, read):
    """Each of `streams` once for every state that it went through when it was `read`."""
    return {
        f"{name}, after {taken}": {**stream, "state": state}
        for name, stream in streams.items()
        for taken, state in enumerate(read[name]["states"])
    }


def remainders(streams, read):
    """The batches that followed each of those states."""
    return {
        f"{name}, after {taken}": read[name]["batches"][taken:]
        for name in streams
        for taken in range(len(read[name]["states"]))
    }

"""Launching ranks with torchrun, on the loopback interface. One agent stands for one host."""

import os
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress

import psutil

from tests.support.daemon import free_port
from tests.support.repository import REPOSITORY


@contextmanager
def agent(arguments, ranks, *, port=None, hosts=1, host=0, cwd=REPOSITORY, **variables):
    """Start a torchrun agent with `ranks` processes, and kill whatever is left of it on exit.

    The process that is yielded has a method `finish`, which waits and returns the exit code and the output.
    """
    launch = f"--nproc-per-node {ranks} --nnodes {hosts} --node-rank {host} --master-addr 127.0.0.1"
    command = [sys.executable, "-P", "-m", "torch.distributed.run", *launch.split()]
    command += ["--master-port", str(port or free_port()), *map(str, arguments)]
    loopback = "lo" if sys.platform == "linux" else "lo0"
    env = {**os.environ, "GLOO_SOCKET_IFNAME": loopback, **variables}
    with tempfile.TemporaryFile("a+") as log:
        process = subprocess.Popen(command, cwd=cwd, env=env, stdout=log, stderr=log)

        def finish():
            code = process.wait(280)
            log.seek(0)
            return code, log.read()

        process.finish = finish
        try:
            yield process
        finally:
            kill(process)


def kill(process):
    """Kill an agent and its ranks at once, as when their host is lost."""
    if process.poll() is None:
        for one in [psutil.Process(process.pid), *psutil.Process(process.pid).children()]:
            with suppress(psutil.NoSuchProcess):
                one.kill()
        process.wait()


def run(arguments, ranks, **options):
    """Run one agent to its end, require that it succeeds, and return its output."""
    with agent(arguments, ranks, **options) as process:
        code, output = process.finish()
    assert code == 0, output
    return output

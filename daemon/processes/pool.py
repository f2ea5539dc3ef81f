"""The supervisor's children: spawned, heard from, and killed when they fall silent."""

import gc
import os
import select
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

from shardfeed.daemon.processes.link import Link

_ENVIRONMENT = {
    # Idle thread pools cost start-up time and memory.
    "OPENBLAS_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
    # glibc would otherwise hand each batch's memory back to the kernel, and fault it in again.
    "MALLOC_ARENA_MAX": "1",
    "MALLOC_MMAP_THRESHOLD_": str(16 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(32 << 20),
}


def back_off(failures: int, longest: float) -> float:
    """How long to wait after this many failures in a row."""
    return min(longest, 0.1 * 2.0 ** min(failures - 1, 20))


def collect_seldom() -> None:
    """A landing makes a few tuples for each shard, and would set off a full collection of 50 ms."""
    gc.freeze()
    gc.set_threshold(20_000)


class Worker:
    """One child. It may send None as a heartbeat; other messages go to `on_message`."""

    def __init__(
        self,
        role: str,
        on_message: Callable[[Any], None],
        on_exit: Callable[[str], None],
        descriptors: Sequence[int] = (),
    ) -> None:
        self.role, self.on_message, self.on_exit = role, on_message, on_exit
        ours, theirs = socket.socketpair()
        self.link = Link(ours)
        with theirs:
            arguments = [role, str(theirs.fileno()), str(os.getpid())]
            environment = {k: v for k, v in os.environ.items() if k != "NOTIFY_SOCKET"}
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "shardfeed.daemon.processes.child", *arguments],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno(), *descriptors],
                env=environment | _ENVIRONMENT,
                process_group=0,  # Ctrl-C reaches the supervisor alone
            )
        self.pid = self._process.pid
        self.started = self.heard = time.monotonic()

    def give_way(self) -> None:
        """Lower its priority, so that a long build does not make trainers wait for the CPU."""
        with suppress(OSError):
            os.setpriority(os.PRIO_PROCESS, self.pid, os.getpriority(os.PRIO_PROCESS, 0) + 8)

    def end(self) -> str:
        """Kill the process if it still runs, and say how it ended."""
        self._process.kill()
        self.link.close()
        # One that is stuck in the kernel, on a dead network volume say, is not waited for.
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(1)
        status = self._process.returncode
        if status is None or status >= 0:
            return f"exited with status {status}"
        names = {known.value: known.name for known in signal.Signals}
        return f"was killed by {names.get(-status, -status)}"


class Pool:
    def __init__(self, hang_seconds: float) -> None:
        self.hang_seconds = hang_seconds
        self._workers: list[Worker] = []

    def __iter__(self) -> Iterator[Worker]:
        return iter(self._workers)

    def add(self, worker: Worker) -> Worker:
        self._workers.append(worker)
        return worker

    def dismiss(self, worker: Worker) -> None:
        """End a worker that is no longer needed. Its `on_exit` is not called."""
        self._workers.remove(worker)
        worker.end()

    def fail(self, worker: Worker, reason: str | None = None) -> None:
        self._workers.remove(worker)
        ended = worker.end()
        worker.on_exit(reason or ended)

    def attend(self, timeout: float, wake_on: int | None = None) -> None:
        """Wait for messages, or for `wake_on` to become readable, and deliver what has come."""
        poller = select.poll()
        by_descriptor = {worker.link.fileno(): worker for worker in self._workers}
        for descriptor, worker in by_descriptor.items():
            poller.register(descriptor, select.POLLIN | select.POLLOUT * worker.link.has_unsent)
        if wake_on is not None:
            poller.register(wake_on, select.POLLIN)
        ready = poller.poll(max(0.0, timeout) * 1000)
        now = time.monotonic()
        for descriptor, events in ready:
            if descriptor != wake_on and by_descriptor[descriptor] in self._workers:
                self._serve(by_descriptor[descriptor], events, now)
        for worker in list(self._workers):
            if now - worker.heard > self.hang_seconds and worker in self._workers:
                self.fail(worker, f"was silent for {self.hang_seconds:g} s (server.hang_seconds)")

    def close(self) -> None:
        for worker in list(self._workers):
            self.dismiss(worker)

    def _serve(self, worker: Worker, events: int, now: float) -> None:
        worker.link.flush()
        if events == select.POLLOUT:
            return
        try:
            messages = worker.link.receive()
        except EOFError:
            self.fail(worker)
            return
        worker.heard = now
        for message in messages:
            if message is not None and worker in self._workers:
                worker.on_message(message)

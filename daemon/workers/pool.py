"""Waiting on all the worker slots at once."""

import select
import time
from collections.abc import Iterator

from shardfeed.daemon.workers.process import WorkerProcess
from shardfeed.daemon.workers.slot import WorkerSlot


class Pool:
    def __init__(self, hang_seconds: float) -> None:
        self.hang_seconds = hang_seconds
        self._slots: list[WorkerSlot] = []

    def running(self) -> Iterator[tuple[WorkerSlot, WorkerProcess]]:
        return ((slot, slot.process) for slot in self._slots if slot.process)

    def add(self, slot: WorkerSlot) -> WorkerSlot:
        self._slots.append(slot)
        return slot

    def remove(self, slot: WorkerSlot) -> None:
        slot.stop()
        self._slots.remove(slot)

    def poll(self, timeout: float, wake_on: int | None = None) -> None:
        """Wait for messages, or for `wake_on` to become readable, and deliver what has come."""
        timeout = min([timeout, *(slot.due - time.monotonic() for slot in self._slots)])
        poller = select.poll()
        by_descriptor = {process.link.fileno(): (slot, process) for slot, process in self.running()}
        for descriptor, (_, process) in by_descriptor.items():
            writing = select.POLLOUT if process.link.has_unsent else 0
            poller.register(descriptor, select.POLLIN | writing)
        if wake_on is not None:
            poller.register(wake_on, select.POLLIN)
        for descriptor, events in poller.poll(max(0.0, timeout) * 1000):
            if descriptor != wake_on:
                _exchange_messages(*by_descriptor[descriptor], events)
        # Hangs are checked last, so that a worker whose messages were still unread is not called silent.
        for slot in list(self._slots):
            slot.poll(self.hang_seconds)

    def close(self) -> None:
        for slot in list(self._slots):
            self.remove(slot)


def _exchange_messages(slot: WorkerSlot, process: WorkerProcess, events: int) -> None:
    if slot.process is not process:  # an earlier message has stopped this process
        return
    process.link.flush()
    if events == select.POLLOUT:
        return
    try:
        messages = process.link.receive()
    except EOFError:
        slot.exited()
    else:
        slot.heard(messages)

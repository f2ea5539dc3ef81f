"""One process that holds some ranks of a job. It does what each line of its input says.

`steps N`: each rank takes N batches, in lockstep. `burst`: all ask for their first batch at once.
"""

import inspect
import json
import os
import resource
import sys
import threading
import time
from contextlib import suppress

from shardfeed import Client, ShardfeedError
from tests.tools.benchmarks.workloads import BATCH_SIZE, SEQ_LEN

TIMEOUT = inspect.signature(Client).parameters["timeout"].default


def open_stream(target, timeout=TIMEOUT, **options):
    return Client(target, timeout).tokens(SEQ_LEN, BATCH_SIZE, epochs=None, **options)


def steps(streams, count, saving):
    saved, before = 0, time.process_time()
    for _ in range(count):
        for stream in streams:
            next(stream)
            if saving:
                asked = time.perf_counter()
                stream.state_dict()
                saved += time.perf_counter() - asked
    return {"cpu": time.process_time() - before, "saving": saved}


def burst(streams):
    """When each rank that was served in time had its batch."""
    served, started = [], time.monotonic()

    def first_batch(stream):
        with suppress(ShardfeedError):
            next(stream)
            served.append(time.monotonic() - started)

    threads = [threading.Thread(target=first_batch, args=[stream]) for stream in streams]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(started + TIMEOUT - time.monotonic())
    return served


def main(ranks, saving=False, **job):
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    streams = [open_stream(rank=rank, **job) for rank in ranks]
    print(json.dumps("ready"), flush=True)
    for command, *count in map(str.split, sys.stdin):
        reply = burst(streams) if command == "burst" else steps(streams, int(*count), saving)
        print(json.dumps(reply), flush=True)
    os._exit(0)  # ranks of a burst may still be waiting


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))

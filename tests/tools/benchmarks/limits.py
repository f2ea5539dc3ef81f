"""The most that any loader could do: copy the bytes, or move them through bare ZeroMQ."""

import subprocess
import sys
import time

import numpy as np
import zmq


def copy_rate(path, like):
    """Samples a second, if a consumer's batches were plain copies out of the mapped file."""
    size = int(like["bytes"] // like["batches"])
    data = np.memmap(path, np.uint8, "r").view(np.ndarray)
    started = time.perf_counter()
    for batch in range(int(like["batches"])):
        start = batch * size % (len(data) - size)
        data[start : start + size].copy()
    return like["samples"] / (time.perf_counter() - started)


def zeromq_rate(like):
    """Samples a second, if each batch were one ready frame sent over loopback TCP."""
    size, batches = int(like["bytes"] // like["batches"]), int(like["batches"])
    with zmq.Context() as context, context.socket(zmq.PULL) as socket:
        socket.rcvhwm = 16
        port = socket.bind_to_random_port("tcp://127.0.0.1")
        with subprocess.Popen([sys.executable, __file__, str(port), str(size), str(batches + 1)]):
            socket.recv(copy=False)
            started = time.perf_counter()
            for _ in range(batches):
                socket.recv(copy=False)
            return like["samples"] / (time.perf_counter() - started)


def _send(port, size, batches):
    data = np.ones(size, np.uint8)
    with zmq.Context() as context, context.socket(zmq.PUSH) as socket:
        socket.sndhwm = 16
        socket.connect(f"tcp://127.0.0.1:{port}")
        for _ in range(batches):
            socket.send(data, copy=False)


if __name__ == "__main__":
    _send(*map(int, sys.argv[1:]))

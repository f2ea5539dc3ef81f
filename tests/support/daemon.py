"""A real daemon in a process of its own, and waiting on conditions."""

import atexit
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress

import psutil

from shardfeed import Client, UnreachableError


def command_of(python):
    """The `shardfeed` command of the environment that `python` belongs to."""
    return [python, "-P", "-m", "shardfeed.daemon"]


COMMAND = command_of(sys.executable)
# The kernel gives outgoing connections ports from 32768 up, so it never takes one of these.
_PORTS = range(20_000, 29_000, 2)
is_in_quick_test = False
"""conftest.py sets this for each test, so that none can start a command and not be marked slow."""


def _require_slow_marker():
    assert not is_in_quick_test, (
        "This test runs shardfeed in a process, so mark it pytest.mark.slow."
    )


def until(condition, seconds=60, what=None):
    """Return the first truthy result of `condition`, or fail after `seconds`.

    The pauses grow, because many conditions ask for a status, which costs about 5 ms of CPU.
    """
    began = time.monotonic()
    while not (result := condition()):
        waited = time.monotonic() - began
        assert waited < seconds, f"timed out waiting for {what or condition}"
        time.sleep(min(0.02 + waited / 20, 0.1))
    return result


def shardfeed(*arguments, **options):
    _require_slow_marker()
    result = subprocess.run(
        [*COMMAND, *map(str, arguments)], capture_output=True, text=True, timeout=180, **options
    )
    assert "Traceback" not in result.stderr, result.stderr
    return result


def with_hook(folder, body):
    """Return an environment in which every Python process runs `body` at each audited call."""
    (folder / "sitecustomize.py").write_text(
        f"import os, sys\ndef hook(event, details):\n{body}\nsys.addaudithook(hook)"
    )
    return {**os.environ, "PYTHONPATH": str(folder)}


def notable(messages):
    """Leave out the warnings that most tests get because their shards have so few documents."""
    usual = "is held out whole", "holds out more than half"
    return [message for message in messages if not any(words in message for words in usual)]


def free_port():
    """A loopback TCP port that no other test gets while this process lives.

    The port after it is left free too, because mlx.launch gives that to its second rank.
    """
    for port in _PORTS:
        # Test processes claim a TCP port by holding the UDP port of the same number.
        claim = socket.socket(type=socket.SOCK_DGRAM)
        try:
            claim.bind(("127.0.0.1", port))
            socket.create_server(("127.0.0.1", port)).close()
        except OSError:
            claim.close()
        else:
            atexit.register(claim.close)
            return port
    raise RuntimeError(f"Every port from {_PORTS.start} to {_PORTS.stop} is taken.")


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def memory_of(pid, field="RssAnon"):
    """Bytes, from Linux's /proc. RssAnon is private memory: it leaves out mapped files."""
    with open(f"/proc/{pid}/status") as status:
        return next((int(line.split()[1]) * 1024 for line in status if line.startswith(field)), 0)


class Daemon:
    def __init__(self, root, command=COMMAND, **options):
        self.root, self._command, self._options = root, command, options
        self._log = tempfile.TemporaryFile("a+", errors="replace")  # noqa: SIM115
        self.client = Client(root, timeout=60)
        self.process = None

    def __enter__(self):
        try:
            return self.start()
        except BaseException:
            self.close()
            raise

    def __exit__(self, *_):
        self.close()

    def close(self):
        """Stop for good, and return the whole log."""
        self.client.close()
        with self._log:
            self.stop()
            return self.log

    def launch(self):
        _require_slow_marker()
        command = [*self._command, "serve", str(self.root)]
        self.process = subprocess.Popen(command, stderr=self._log, **self._options)
        return self

    def start(self):
        """Launch, and wait until the daemon has built what it can."""
        starts = self.log.count("Serving")
        self.launch()

        def answers():
            assert self.process.poll() is None, self.log
            if self.log.count("Serving") == starts:
                return False  # reading the log is much cheaper than trying to connect
            with suppress(UnreachableError):
                return Client(self.root, timeout=0.5).status()["pid"] == self.process.pid

        until(answers)
        self.settle()
        return self

    def settle(self):
        """Wait until every file that the daemon has seen has settled, and has been built."""

        def is_settled():
            jobs = self.status()["jobs"].values()
            # The first release's daemon does not say what is settling.
            return not any(job["state"] == "building" or job.get("settling") for job in jobs)

        until(is_settled, 300)

    def stop(self, how=signal.SIGTERM):
        if self.process and self.process.poll() is None:
            self.process.send_signal(how)
            self.process.send_signal(signal.SIGCONT)
        return self.process and self.process.wait(30)

    def kill(self):
        children = [child.pid for child in psutil.Process(self.process.pid).children()]
        self.stop(signal.SIGKILL)
        until(lambda: not any(map(is_running, children)), what="the workers to end")

    def reload(self):
        """Send SIGHUP, and wait until the daemon has taken or refused the configuration."""

        def outcomes():
            return self.log.count("Reloaded") + self.log.count("The old configuration stays")

        before = outcomes()
        self.process.send_signal(signal.SIGHUP)
        until(lambda: outcomes() > before, what="the reload")

    def status(self):
        return self.client.status()

    def workers(self, role):
        return [worker["pid"] for worker in self.status()["workers"] if worker["role"] == role]

    def problems(self):
        return "\n".join(notable(problem["message"] for problem in self.status()["problems"]))

    def snapshot(self, name="v6"):
        return next((one["snapshot"] for one in self.status()["sets"] if one["name"] == name), None)

    def corpus(self):
        return self.status()["corpus"]

    @property
    def log(self):
        size = os.fstat(self._log.fileno()).st_size
        return os.pread(self._log.fileno(), size, 0).decode(errors="replace")


@contextmanager
def serving(root, *, tracebacks=False, **options):
    """A running daemon. Its log is searched for tracebacks once it has stopped."""
    daemon = Daemon(root, **options)
    try:
        yield daemon.start()
    finally:
        log = daemon.close()
        print(log)
    assert tracebacks or "Traceback" not in log, "the daemon logged a traceback"

"""Daemons that clients start, which are no children of the test's."""

import os
import re
import signal
from contextlib import suppress

import psutil

from tests.support.daemon import is_running, until


def daemons_on(root):
    """Return the pids of the autostarted daemons on `root` that are running or starting."""
    commands = {one.pid: one.info["cmdline"] or [] for one in psutil.process_iter(["cmdline"])}
    return [
        pid
        for pid, command in commands.items()
        if "--detached" in command and str(root) in command and command[0] != "/bin/sh"
    ]


def holder_of(root):
    return int(re.search(r"pid (\d+)", (root / ".shardfeed/lock").read_text())[1])


def stop_daemons_on(root):
    for pid in daemons_on(root):
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGTERM)
            os.kill(pid, signal.SIGCONT)
        until(lambda pid=pid: not is_running(pid), what="the daemon to end")

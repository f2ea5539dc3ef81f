"""The commands' own code, run in the test's process, for the variations of a rule.

That saves the start of an interpreter. One test of each rule still runs the real command.
"""

import io
import logging
import sys
from logging.handlers import BufferingHandler
from subprocess import CompletedProcess
from unittest import mock

import pytest

from shardfeed.daemon.cli.main import main
from shardfeed.daemon.jobs.registry import JOBS
from tests.support.daemon import notable
from tests.support.in_process import Jobs


def shardfeed_in_process(*arguments):
    """Run a command that starts no worker, and return its exit code and its output."""
    argv, log = ["shardfeed", *map(str, arguments)], logging.getLogger("shardfeed")
    out, err = (io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True) for _ in range(2))
    level = log.level
    try:
        with (
            mock.patch.multiple(sys, argv=argv, stdout=out, stderr=err, excepthook=sys.excepthook),
            mock.patch.object(log, "handlers", []),
            pytest.raises(SystemExit) as ending,
        ):
            main()
    finally:
        log.setLevel(level)
    return CompletedProcess(
        argv, ending.value.code, *(s.buffer.getvalue().decode() for s in (out, err))
    )


def build_in_process(root, status=0, kinds=JOBS):
    """Run these jobs as `shardfeed build` does, and return the problems and warnings that it prints."""
    logged, log = BufferingHandler(capacity=10_000), logging.getLogger("shardfeed")
    logged.setLevel(logging.WARNING)
    log.addHandler(logged)
    try:
        with Jobs(root, serving=False, kinds=kinds) as jobs:
            jobs.run()
            has_errors = jobs.scheduler.health.count("error") > 0
    finally:
        log.removeHandler(logged)
    text = "".join(
        notable(f"{one.levelname.lower()}: {one.getMessage()}\n" for one in logged.buffer)
    )
    assert has_errors == bool(status), text
    return text

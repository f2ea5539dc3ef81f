"""A trainer's progress bar, while the daemon works on what it waits for."""

import os
import pty
import sys
from contextlib import closing, suppress
from itertools import count
from threading import Thread

import pytest

from shardfeed import Client, UsageError
from tests.support.scripted import ScriptedDaemon, answer, refusal

pytestmark = pytest.mark.slow


def wait_for_a_slow_daemon(rank):
    """The daemon makes progress on 80 requests, which takes over a second, and then refuses."""
    asked = count()

    def script(request):
        if request["type"] != "resolve":
            return []
        if (done := next(asked)) == 80:
            return [refusal(request, "usage")]
        message = f"[red]Indexing\x1b[2J {done}."
        return [
            answer(
                request, "error", code="not_ready", message=message, progress=done, share=done / 80
            )
        ]

    with closing(ScriptedDaemon(script)) as daemon, pytest.raises(UsageError):
        next(Client(daemon.endpoint).tokens(rank=rank, world_size=2, run="job"))


def shown_in_a_terminal(monkeypatch, rank):
    ours, theirs = pty.openpty()
    shown = bytearray()

    def read():
        with suppress(OSError):
            while data := os.read(ours, 4096):
                shown.extend(data)

    (reader := Thread(target=read)).start()
    with open(theirs, "w", encoding="utf-8") as terminal, monkeypatch.context() as patch:
        patch.setenv("TERM", "xterm")
        patch.setattr(sys, "stderr", terminal)
        wait_for_a_slow_daemon(rank)
    reader.join()
    os.close(ours)
    return shown.decode()


def test_in_a_terminal_only_rank_0_draws_and_the_cursor_comes_back(monkeypatch, caplog):
    shown = shown_in_a_terminal(monkeypatch, rank=0)
    assert "shardfeed: [red]Indexing\\x1b[2J 79." in shown
    assert "\N{BOX DRAWINGS HEAVY HORIZONTAL}" * 39 in shown
    assert shown.rindex("\x1b[?25h") > shown.rindex("\x1b[?25l")
    assert shown_in_a_terminal(monkeypatch, rank=1) == ""
    assert caplog.records == []


def test_anywhere_else_a_line_is_logged(caplog, capfd):
    wait_for_a_slow_daemon(rank=1)
    assert ["Indexing" in record.message for record in caplog.records] == [True]
    assert capfd.readouterr().err == ""

"""Closing from another thread, or from a signal handler."""

import gc
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
import weakref
from concurrent.futures import Future

import pytest

from shardfeed import Client, ShardfeedError, UsageError
from shardfeed.clients.transport import guard
from tests.support.batches import digest, digests
from tests.support.daemon import until
from tests.support.scripted import ScriptedDaemon, answer, no_answer

CALLS = {
    "next": lambda client, _: next(client.tokens(8, 1)),
    "events": lambda client, _: next(client.events()),
    "status": lambda client, _: client.status(),
    "fetch": lambda client, folder: client.fetch("val.bin", folder),
}


def on_a_thread(work):
    future = Future()

    def run():
        try:
            future.set_result(work())
        except BaseException as failure:
            future.set_exception(failure)

    threading.Thread(target=run, daemon=True).start()
    return future


@pytest.fixture
def on_signal():
    """Sets what SIGUSR1 does."""
    before = signal.getsignal(signal.SIGUSR1)
    yield lambda action: signal.signal(signal.SIGUSR1, lambda *_: action())
    signal.signal(signal.SIGUSR1, before)


def signal_on_request(_):
    os.kill(os.getpid(), signal.SIGUSR1)
    return []


def events_of(*names):
    events = [{"type": "calibration", "name": name, "version": "1"} for name in names]
    return lambda request: [answer(request, "events", events=events)]


@pytest.mark.parametrize("call", CALLS)
def test_a_call_that_waits_for_an_answer_ends(call, tmp_path):
    with ScriptedDaemon(no_answer, beat=0.2) as daemon:
        client = Client(daemon.endpoint, timeout=None)
        reader = on_a_thread(lambda: CALLS[call](client, tmp_path))
        until(lambda: daemon.requests)
        client.close()
        with pytest.raises(ShardfeedError, match=r"close\(\) was called"):
            reader.result(30)
    assert list(tmp_path.iterdir()) == []


def test_a_reader_with_no_daemon_ends(tmp_path, caplog):
    stream = Client(tmp_path, timeout=None).tokens(8, 1)
    reader = on_a_thread(lambda: next(stream))
    until(lambda: caplog.records)
    stream.close()
    with pytest.raises(ShardfeedError, match=r"close\(\) was called"):
        reader.result(30)


@pytest.mark.parametrize("call", CALLS)
def test_a_signal_handler_ends_the_call_that_it_interrupts(call, tmp_path, on_signal):
    with ScriptedDaemon(signal_on_request, beat=0.2) as daemon:
        client = Client(daemon.endpoint, timeout=30)
        on_signal(client.close)
        with pytest.raises(ShardfeedError, match=r"close\(\) was called"):
            CALLS[call](client, tmp_path)


def test_a_signal_handler_cannot_read_what_it_interrupts(on_signal):
    with ScriptedDaemon(signal_on_request) as daemon:
        events = Client(daemon.endpoint, timeout=30).events()
        on_signal(lambda: next(events))
        with pytest.raises(UsageError, match="being read already"):
            next(events)


def test_events_go_on_after_the_client_closes_and_end_after_their_own_close():
    scripts = iter([events_of("a"), events_of("a", "b")])
    with ScriptedDaemon(lambda request: next(scripts)(request), beat=0.2) as daemon:
        client = Client(daemon.endpoint)
        events = client.events()
        assert next(events).name == "a"
        client.close()
        assert next(events).name == "b"
        events.close()
        assert list(events) == []


@pytest.mark.slow
@pytest.mark.parametrize("closer", ["thread", "signal handler"])
def test_no_batch_is_lost_or_repeated(client, closer, on_signal):
    expected = digests(client.tokens(4, 1))
    stream, seen, closes = client.tokens(4, 1), [], []
    done = threading.Event()

    def close():
        closes.append(len(seen))
        client.close()

    def keep_closing():
        while not done.wait(0.001):
            if not closes or len(seen) > closes[-1]:
                close() if closer == "thread" else os.kill(os.getpid(), signal.SIGUSR1)

    on_signal(close)
    closing = on_a_thread(keep_closing)
    try:
        while not done.is_set():
            try:
                seen.append(digest(next(stream)))
            except guard.ClosedError:
                continue
            except StopIteration:
                break
    finally:
        done.set()
        closing.result(30)
    assert closes
    assert seen == expected


def test_close_does_not_wait_for_work_that_hangs(monkeypatch):
    monkeypatch.setattr(guard, "_CLOSE_SECONDS", 0.05)
    guarded, log = guard.Guard(), []
    began, may_end = threading.Event(), threading.Event()

    def work():
        began.set()
        may_end.wait(30)
        log.append("worked")
        return "result"

    def release():
        log.append("released")

    worker = on_a_thread(lambda: guarded.run(work, release))
    began.wait(30)
    guarded.close(release)
    assert log == []
    may_end.set()
    assert (worker.result(30), log) == ("result", ["worked", "released"])


def test_ctrl_c_does_not_take_a_lent_socket_from_its_borrower():
    guarded, log, borrowed = guard.Guard(), [], threading.Event()

    def borrow():
        borrowed.set()
        time.sleep(0.2)  # the lender has then begun to wait for its socket
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        time.sleep(0.2)
        log.append("given back")

    def read():
        on_a_thread(lambda: guarded.run_while_lent(borrow))
        borrowed.wait(30)

    with pytest.raises(KeyboardInterrupt):
        guarded.lend(read)
    assert log == ["given back"]


def test_a_client_holds_nothing_alive_and_can_be_pickled(tmp_path):
    client = Client(tmp_path)
    opened = [client.events(), client.tokens(8, 1)]
    assert isinstance(pickle.loads(pickle.dumps(client)), Client)
    references = list(map(weakref.ref, opened))
    gc.disable()
    try:
        opened.clear()
        assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()


@pytest.mark.slow
def test_a_trainer_exits_and_forks_while_its_prefetch_thread_reads(served):
    code = f"""
import atexit, os, threading, time
atexit.register(time.sleep, 0.3)
from shardfeed import Client
stream, going = Client({served.tcp!r}).tokens(4, 1, epochs=None), threading.Event()
def prefetch():
    for batch in stream:
        going.set()
threading.Thread(target=prefetch, daemon=True).start()
going.wait()
if os.fork() == 0:
    next(stream)
    os._exit(0)
print(os.wait()[1])
"""
    command = [sys.executable, "-P", "-W", "ignore::DeprecationWarning", "-c", code]
    trainer = subprocess.run(command, capture_output=True, text=True, timeout=60)
    said = [line for line in trainer.stderr.splitlines() if "tokenized/2.bin" not in line]
    assert (trainer.returncode, trainer.stdout, said) == (0, "0\n", [])

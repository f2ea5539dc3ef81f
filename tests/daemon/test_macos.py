"""The code for macOS, as far as any system can run it. FSEvents itself is not tested here."""

import fcntl
import os
import queue
import sys

import pytest
from watchdog import events

from shardfeed.daemon.store.pins import Pins
from shardfeed.daemon.watching.events import FolderEvents
from shardfeed.daemon.watching.listing import WatchSpec
from shardfeed.protocol.files import written_whole


@pytest.fixture
def watch():
    """Gives armed events for a folder, and the queue that they go to."""
    watching = []

    def start(folder, recursive=False, is_macos=True):
        inbox = queue.SimpleQueue()
        watching.append(FolderEvents(WatchSpec(folder, "a", recursive), inbox.put, is_macos))
        watching[-1].arm()
        return watching[-1], inbox

    yield start
    for one in watching:
        one._observer.stop()


def watched(folder_events):
    """Whether each watch is recursive, by its folder's name."""
    watches = [emitter.watch for emitter in folder_events._observer.emitters]
    return {os.path.basename(one.path): one.is_recursive for one in watches}


def test_the_parents_tree_is_watched_only_for_a_missing_or_linked_folder(tmp_path, watch):
    folder = tmp_path / "home" / "data"
    folder.parent.mkdir()
    folder_events, inbox = watch(folder)
    assert watched(folder_events) == {"home": True}
    folder.mkdir()
    assert folder_events.names_in(inbox.get(timeout=30)) == [""]
    assert folder_events.arm()
    assert watched(folder_events) == {"data": True}
    folder.rename(tmp_path / "elsewhere")
    folder.symlink_to(tmp_path / "elsewhere")
    assert folder_events.arm()
    assert watched(folder_events) == {"elsewhere": True, "home": True}


@pytest.mark.parametrize(("recursive", "names"), [(False, ["a"]), (True, ["below/a", "a"])])
def test_a_flat_folder_takes_no_name_from_below(tmp_path, watch, recursive, names):
    folder_events, _ = watch(tmp_path, recursive)
    event = events.FileMovedEvent(f"{tmp_path}/below/a", f"{tmp_path}/a")
    assert folder_events.names_in(event) == names


@pytest.mark.parametrize(("is_macos", "names"), [(True, ["Cafe\u0301.bin"]), (False, [])])
def test_the_disk_may_spell_the_folder_otherwise(tmp_path, watch, is_macos, names):
    folder_events, _ = watch(tmp_path / "donn\u00e9es", is_macos=is_macos)
    event = events.FileCreatedEvent(f"{tmp_path}/Donne\u0301es/Cafe\u0301.bin")
    assert folder_events.names_in(event) == names


@pytest.mark.parametrize(
    ("is_macos", "kind"), [(True, events.FileClosedEvent), (False, events.FileModifiedEvent)]
)
def test_modified_stands_for_closed(tmp_path, is_macos, kind):
    seen = []
    FolderEvents(WatchSpec(tmp_path), seen.append, is_macos).dispatch(events.FileModifiedEvent("a"))
    assert seen == [kind("a")]


@pytest.mark.skipif(sys.platform == "darwin", reason="it stands in for macOS's own call")
@pytest.mark.parametrize(("command", "plain_syncs"), [(fcntl.F_GETFD, 0), (9999, 2)])
def test_a_full_sync_is_used_where_the_file_system_has_it(
    tmp_path, monkeypatch, command, plain_syncs
):
    synced = []
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", command, raising=False)
    monkeypatch.setattr(os, "fsync", synced.append)
    with written_whole(tmp_path / "file", durable=True) as file:
        file.write(b"whole")
    assert ((tmp_path / "file").read_bytes(), len(synced)) == (b"whole", plain_syncs)


@pytest.mark.skipif(sys.platform == "darwin", reason="it stands in for macOS's own call")
def test_a_pin_gets_a_full_sync(tmp_path, monkeypatch):
    journal = Pins(tmp_path).of("run", {})
    journal.pin((0, 0), "first")
    commands = []
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", lambda _, command: commands.append(command))
    journal.pin((1, 0), "second")
    assert commands == [51]

"""Starting and opening a pass over one version of val.bin."""

from shardfeed.protocol.cursor import Cursor
from shardfeed.protocol.errors import NotReadyError, RejectedInputError
from shardfeed.protocol.objects import read_object
from shardfeed.protocol.streams.interface import (
    Host,
    Location,
    Pin,
    Segment,
    SegmentWanted,
    Shared,
    SnapshotWanted,
    StreamKind,
)
from shardfeed.protocol.streams.validation.manifest import Manifest
from shardfeed.protocol.streams.validation.reader import ValidationReader
from shardfeed.protocol.streams.validation.settings import ValidationSettings


def choose_snapshot(settings: ValidationSettings, wanted: SnapshotWanted, host: Host) -> Pin:
    """The corpus of the moment holds this version out. Attached, it lets the run's token streams
    do so too, whatever `[val]` becomes."""
    corpus, version = _newest_corpus(host), host.newest()
    if corpus != _newest_corpus(host):
        raise NotReadyError("The shards are changing.")
    if corpus is None:
        return Pin(version)
    (stored,) = host.locate(corpus, "corpus")
    return Pin(version, read_object(host.store_dir, stored.key))


def start_segment(settings: ValidationSettings, wanted: SegmentWanted, host: Host) -> Segment:
    (stored,) = host.locate(wanted.snapshot)
    location = {"store": host.store_dir, "manifest": stored.key}
    return Segment(wanted.cursor._replace(snapshot=wanted.snapshot), location)


def open_reader(
    settings: ValidationSettings, cursor: Cursor, location: Location, shared: Shared
) -> ValidationReader:
    manifest = Manifest.parse(read_object(location["store"], location["manifest"]))
    return ValidationReader(settings, location["store"], manifest, shared)


def _newest_corpus(host: Host) -> str | None:
    try:
        return host.newest("corpus")
    except (NotReadyError, RejectedInputError):
        return None


KIND = StreamKind(
    ValidationSettings,
    "val",
    start_segment,
    open_reader,
    has_shortcut=False,  # released clients ask for one for every kind, and cannot read this one
    choose_snapshot=choose_snapshot,
)

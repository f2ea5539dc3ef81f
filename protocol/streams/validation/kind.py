"""Starting and opening a pass over one version of val.bin."""

from shardfeed.protocol.cursor import Cursor
from shardfeed.protocol.objects import read_object
from shardfeed.protocol.streams.interface import (
    Host,
    Location,
    Segment,
    SegmentWanted,
    Shared,
    StreamKind,
)
from shardfeed.protocol.streams.validation.manifest import Manifest
from shardfeed.protocol.streams.validation.pin import newest_version
from shardfeed.protocol.streams.validation.reader import ValidationReader
from shardfeed.protocol.streams.validation.settings import ValidationSettings


def start_segment(settings: ValidationSettings, wanted: SegmentWanted, host: Host) -> Segment:
    (stored,) = host.locate(wanted.snapshot)
    location = {"store": host.store_dir, "manifest": stored.key}
    return Segment(wanted.cursor._replace(snapshot=wanted.snapshot), location)


def open_reader(
    settings: ValidationSettings, cursor: Cursor, location: Location, shared: Shared
) -> ValidationReader:
    manifest = Manifest.parse(read_object(location["store"], location["manifest"]))
    return ValidationReader(settings, location["store"], manifest, shared)


KIND = StreamKind(
    ValidationSettings,
    "val",
    start_segment,
    open_reader,
    choose_snapshot=lambda _, __, host: newest_version(host),
)

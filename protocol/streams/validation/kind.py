"""Starting and opening a pass over one version of val.bin."""

from shardfeed.protocol.cursor import Cursor
from shardfeed.protocol.objects import read_object
from shardfeed.protocol.streams.interface import Host, Location, Segment, StreamKind
from shardfeed.protocol.streams.validation.manifest import Manifest
from shardfeed.protocol.streams.validation.reader import ValidationReader
from shardfeed.protocol.streams.validation.settings import ValidationSettings


def start_segment(
    settings: ValidationSettings, cursor: Cursor, snapshot: str, recover: bool, host: Host
) -> Segment:
    (stored,) = host.locate(snapshot)
    location = {"store": host.store_dir, "manifest": stored.key}
    return Segment(cursor._replace(snapshot=snapshot), location)


def open_reader(
    settings: ValidationSettings, cursor: Cursor, location: Location
) -> ValidationReader:
    manifest = Manifest.parse(read_object(location["store"], location["manifest"]))
    return ValidationReader(settings, location["store"], manifest)


# Released clients ask for a shortcut for every kind, and cannot read this one.
KIND = StreamKind(ValidationSettings, "val", start_segment, open_reader, has_shortcut=False)

"""The kind `validation`."""

from shardfeed.protocol.objects import read_object
from shardfeed.protocol.streams.cursor import Cursor
from shardfeed.protocol.streams.interface import Cache, Location, StreamKind
from shardfeed.protocol.streams.validation.format import Manifest
from shardfeed.protocol.streams.validation.reader import ValidationReader
from shardfeed.protocol.streams.validation.settings import ValidationSettings


def open_reader(
    settings: ValidationSettings, cursor: Cursor, location: Location, cache: Cache
) -> ValidationReader:
    manifest = Manifest.parse(read_object(location["store"], location["manifest"]))
    return ValidationReader(settings, location["store"], manifest, cache)


KIND = StreamKind(ValidationSettings, "val", open_reader)

"""Reading the daemon's store. An object is an immutable file, and its key is `KIND/DIGEST`."""

from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from shardfeed.protocol.errors import NotReadyError
from shardfeed.protocol.stamp import Stamp


class StoredObject(NamedTuple):
    key: str
    stamp: Stamp
    """As it was when the daemon last verified it."""


class DamagedObjectError(NotReadyError):
    """A stored file is not as the daemon last verified it."""

    def __init__(self, *_: object) -> None:  # unpickling passes the message back in
        super().__init__("A file in the daemon's store changed, and is being checked or rebuilt.")


def kind_of(key: str) -> str:
    return key.partition("/")[0]


def version_of(key: str) -> str:
    """Clients see the digest alone, as a snapshot's name or a version."""
    return key.partition("/")[2]


def snapshot_name(versions: Iterable[str]) -> str:
    """A snapshot of several objects is named by their versions, joined by plus signs."""
    return "+".join(versions)


def versions_in(snapshot: str) -> list[str]:
    return snapshot.split("+")


def keys_in(snapshot: str, kind: str) -> list[str]:
    return [f"{kind}/{version}" for version in versions_in(snapshot)]


def digest_of(*parts: bytes) -> str:
    import xxhash  # here, since a trainer never needs it

    digest = xxhash.xxh3_128()
    for part in parts:
        digest.update(part)
    return digest.hexdigest()


def read_object(store_dir: str, key: str) -> bytes:
    """The object's bytes, checked against its digest."""
    with suppress(FileNotFoundError), open(f"{store_dir}/{key}", "rb", buffering=0) as file:
        data = file.readall()
        if digest_of(data) == version_of(key):
            return data
    raise DamagedObjectError

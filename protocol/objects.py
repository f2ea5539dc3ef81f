"""Reading the daemon's store.

An object is an immutable file, and its key is `KIND/DIGEST`. Clients see the digest alone, and call
it the object's version. A snapshot is one object or several, and is named by their versions.
"""

from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from shardfeed.protocol.errors import NotReadyError
from shardfeed.protocol.files import Stamp

CACHE_FOLDER = "cache"
"""The store's folder for the files that feeders work out from objects, and can make again."""


class StoredObject(NamedTuple):
    key: str
    stamp: Stamp
    """The file's stamp when the daemon last verified its content."""


class DamagedObjectError(NotReadyError):
    """A stored file is not as the daemon last verified it."""

    def __init__(self, *_: object) -> None:  # unpickling passes the message back in
        super().__init__("A file in the daemon's store changed, and is being checked or rebuilt.")


def kind_of(key: str) -> str:
    return key.partition("/")[0]


def version_of(key: str) -> str:
    return key.partition("/")[2]


def snapshot_name(versions: Iterable[str]) -> str:
    """Return the name of a snapshot, which is its objects' versions joined by plus signs."""
    return "+".join(versions)


def versions_in(snapshot: str) -> list[str]:
    return snapshot.split("+")


def keys_in(snapshot: str, kind: str) -> list[str]:
    return [f"{kind}/{version}" for version in versions_in(snapshot)]


def digest_of(*parts: bytes) -> str:
    import xxhash  # imported late, since most trainers never need it

    digest = xxhash.xxh3_128()
    for part in parts:
        digest.update(part)
    return digest.hexdigest()


def read_object(store_dir: str, key: str) -> bytes:
    """Return the object's bytes, after checking them against its digest."""
    with suppress(FileNotFoundError), open(f"{store_dir}/{key}", "rb", buffering=0) as file:
        data = file.readall()
        if digest_of(data) == version_of(key):
            return data
    raise DamagedObjectError

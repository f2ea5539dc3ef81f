"""Packing a root into an archive, and unpacking it as if it had never left its disk."""

import io
import json
import sqlite3
import tarfile
import zlib
from contextlib import closing
from pathlib import Path

import msgpack

from tests.support.root import Root

RELEASES = Path(__file__).with_name("releases")
FIRST_RELEASE = "fae7718"
_RECORD = "record.json"


def releases_with(name):
    """Return the releases that have an archive of the root `name`."""
    return sorted(path.parent.name for path in RELEASES.glob(f"*/{name}.tar.xz"))


def files_of(root):
    """Return the bytes and the stamp of each file, by its path in `root`. Lock files are left out."""
    return {
        str(path.relative_to(root)): (path.read_bytes(), _stamp(path))
        for path in sorted(root.path.rglob("*"))
        if path.is_file() and path.name != "lock"
    }


def pack(archive, root, files, expected):
    stamps = {name: stamp for name, (_, stamp) in files.items()}
    record = {"root": str(root), "stamps": stamps, "expected": expected}
    members = {name: data for name, (data, _) in files.items()}
    with tarfile.open(archive, "x:xz") as tar:
        for name, data in {**members, _RECORD: json.dumps(record).encode()}.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            tar.addfile(member, io.BytesIO(data))


def unpack(release, name, folder, in_place=True):
    """Unpack an archive. Return the root, and what its release expected of it.

    Unpacked files have new inodes and times, so the daemon reads them all again, as it does in a
    root that was copied. With `in_place`, the catalog is given the new stamps and the new path.
    The daemon then trusts the release's records, as it does after a real upgrade.
    """
    root = Root(folder)
    (root / "tokenized").rmdir()  # some archives have none
    with tarfile.open(RELEASES / release / f"{name}.tar.xz") as tar:
        members = {member.name: tar.extractfile(member).read() for member in tar}
    record = json.loads(members.pop(_RECORD))
    for path, data in members.items():
        root.land(path, data)
    if in_place:
        stamps = {tuple(old): _stamp(root / path) for path, old in record["stamps"].items()}
        for catalog in root.path.rglob("catalog.sqlite"):
            _rewrite_catalog(catalog, stamps, record["root"], str(root))
    return root, record["expected"]


def _stamp(path):
    status = path.stat()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino


def _rewrite_catalog(path, stamps, old_root, new_root):
    """Put the new stamps and path into a catalog, whose rows are MessagePack with a CRC-32."""

    def moved(value):
        if isinstance(value, dict):
            return {key: moved(item) for key, item in value.items()}
        if isinstance(value, tuple):
            is_stamp = all(isinstance(item, int) for item in value) and value in stamps
            return stamps[value] if is_stamp else tuple(map(moved, value))
        return value.replace(old_root, new_root) if isinstance(value, str) else value

    with closing(sqlite3.connect(path)) as database, database:
        for kind, key, value in database.execute("SELECT kind, key, value FROM records").fetchall():
            value = msgpack.packb(moved(msgpack.unpackb(value, use_list=False)))
            row = kind, key, value, zlib.crc32(kind.encode() + key + value)
            database.execute("REPLACE INTO records VALUES (?, ?, ?, ?)", row)

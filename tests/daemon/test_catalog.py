"""Records take new fields, and a row that does not decode costs only its own rebuild."""

import re
import sqlite3
import zlib
from contextlib import closing
from dataclasses import dataclass

import msgpack
import pytest

from shardfeed.daemon.store.catalog import Catalog
from tests.support.in_process import Jobs
from tests.support.root import documents

TABLES = "shards", "corpus", "val", "val_outputs", "objects"


@dataclass(frozen=True)
class Today:
    key: str
    size: int


@dataclass(frozen=True, kw_only=True)
class Tomorrow:
    colour: str = "red"
    key: str
    size: int


def rewrite_rows(state_dir, change):
    """Replace each row by `change(table, decoded row)`, which may return a row or its bytes."""
    with closing(sqlite3.connect(state_dir / "catalog.sqlite")) as database, database:
        for table, key, value, _ in database.execute("SELECT * FROM records").fetchall():
            row = change(table, msgpack.unpackb(value))
            value = row if isinstance(row, bytes) else msgpack.packb(row)
            checksum = zlib.crc32(table.encode() + key + value)
            database.execute(
                "REPLACE INTO records VALUES (?, ?, ?, ?)", (table, key, value, checksum)
            )


def with_extra_fields(row):
    if not isinstance(row, dict):
        return row
    return {"extra": [1], **{name: with_extra_fields(value) for name, value in row.items()}}


def set_in_format_1(row):
    files, _ = row["fingerprint"]
    settings = [640, [2, 6], [2, 7], 2, 1, 0]
    result, stamps = row["result"], [stamp for _, stamp in files]
    snapshot = [result["snapshot"][name] for name in ("key", "samples", "width", "warnings")]
    return [[settings, stamps], None, snapshot, stamps, [], row["built"]]


@pytest.fixture
def versions(root):
    """Build a root with a shard and a set, and return the versions that are in service."""
    root.shard("a.bin", documents(1))
    root.calibration(samples=10)
    with Jobs(root) as jobs:
        jobs.run()
        return jobs.versions


@pytest.mark.parametrize(
    ("saved", "loaded"),
    [
        (Today("k", 3), Tomorrow(key="k", size=3)),
        (Tomorrow(colour="blue", key="k", size=3), Today("k", 3)),
    ],
    ids=["upgrade", "downgrade"],
)
def test_a_record_takes_a_new_field(tmp_path, saved, loaded):
    with closing(Catalog(tmp_path)) as catalog:
        catalog.table("things", type(saved))["one"] = saved
        catalog.save()
    with closing(Catalog(tmp_path)) as catalog:
        assert catalog.table("things", type(loaded)) == {"one": loaded}


def positional_with_an_extra_field(table, row):
    if table == "objects":
        return [row["stamp"], row["used"], "extra"]
    return [*set_in_format_1(row), "extra"] if table == "sets" else row


@pytest.mark.parametrize(
    "change",
    [lambda _, row: with_extra_fields(row), positional_with_an_extra_field],
    ids=["named", "positional"],
)
def test_rows_with_a_field_too_many_are_kept(root, versions, caplog, change):
    rewrite_rows(root / ".shardfeed", change)
    with Jobs(root) as jobs:
        jobs.run()
        runners = jobs.scheduler.runners
        # A set of an earlier release is compiled once more, under today's rules.
        compiled = int(change is positional_with_an_extra_field)
        assert (runners["calibration"].builds, runners["store"].builds) == (compiled, 0)
        assert (jobs.versions, jobs.problems) == (versions, "")
    assert "cannot be read" not in caplog.text


def assert_rebuilt(root, versions, caplog, tables, bad_row):
    """Spoil the rows of these tables, and check that one start of the daemon mends them."""
    rewrite_rows(root / ".shardfeed", lambda name, row: bad_row if name in tables else row)
    with Jobs(root) as jobs:
        jobs.run()
        assert (jobs.versions, jobs.problems) == (versions, "")
    assert set(re.findall(r"in its table (\w+) cannot be read", caplog.text)) == set(tables)
    assert "catalog is damaged" not in caplog.text
    caplog.clear()
    with Jobs(root):
        assert caplog.text == ""


@pytest.mark.parametrize("table", TABLES)
def test_a_row_that_does_not_decode_is_rebuilt_alone(root, versions, caplog, table):
    assert_rebuilt(root, versions, caplog, [table], {"result": 7, "stamp": 7})


@pytest.mark.parametrize(
    "bad_row", [[], [1], [1] * 9, "text", None, {1: 2}, b"\xc1", b"\x93\x01"], ids=repr
)
def test_no_table_takes_a_malformed_row_for_a_record(root, versions, caplog, bad_row):
    assert_rebuilt(root, versions, caplog, TABLES, bad_row)


def test_a_set_whose_files_are_gone_outlives_other_rows(root, versions):
    for file in root.path.glob("*v6*"):
        file.unlink()
    rewrite_rows(root / ".shardfeed", lambda name, row: b"\xc1" if name == "shards" else row)
    with Jobs(root) as jobs:
        jobs.run()
        assert jobs.versions == versions

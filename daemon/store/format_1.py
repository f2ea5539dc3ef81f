"""The catalog's rows in a state folder of format 1, which lists each record's fields by position.

These rows hold the last good builds of inputs that may since have gone, so they must still be read.
This file describes that format, and so does not change when the jobs do.
"""

import json
from collections.abc import Callable
from typing import Any

Row = dict[str, Any]
_ROW_FIELDS = {
    "objects": "stamp used",
    "shards": "fingerprint settings shard head problems unfinished",
    "corpus": "key shards tokens built",
    "val": "key joined_pieces sources documents tokens built stamps",
    "bpe": "fingerprint rejection result built stamp",
    "sets": "fingerprint rejection result stamps left_behind built",
}


def named_rows(table: str, key: str, fields: tuple[Any, ...]) -> dict[str, Row | None]:
    """Convert a row into today's rows, by their tables. A row that cannot be read becomes None."""
    try:
        return _CONVERTERS[table](key, _named(_ROW_FIELDS[table], fields))
    except (LookupError, TypeError, ValueError):
        return {table: None}


def _named(names: str, fields: tuple[Any, ...] | None) -> Any:
    return fields and dict(zip(names.split(), fields, strict=False))


def _fingerprint(files: Any, settings: tuple[Any, ...]) -> tuple[Any, str]:
    return files, json.dumps(settings)


def _written(key: str, stamps: tuple[Any, ...]) -> Row:
    return {"fingerprint": ((), key), "result": {"key": key, "stamps": stamps}}


def _shard(name: str, row: Row) -> dict[str, Row | None]:
    errors = [problem for problem in row["problems"] if "error" in problem[:1]]
    result = {
        "shard": row["shard"],
        "head": _named("piece documents dtype separator", row["head"]),
        "warnings": () if errors else row["problems"],
        "unfinished": row["unfinished"],
    }
    files = row["fingerprint"]
    fingerprint = files and _fingerprint(files, row["settings"])
    rejection = errors[0] if errors else None
    return {"shards": {"fingerprint": fingerprint, "result": result, "rejection": rejection}}


def _val(name: str, row: Row) -> dict[str, Row | None]:
    return {
        "val": {"result": row, "built": row["built"]},
        "val_outputs": _written(row["key"], row["stamps"]),
    }


def _bpe(name: str, row: Row) -> dict[str, Row | None]:
    if result := _named("key content settings tokens merges added_ids warnings", row["result"]):
        result["settings"] = _named("source special_tokens entries", result["settings"])
    record = {**row, "result": result}
    if row["fingerprint"]:
        settings, files = row["fingerprint"]
        record["fingerprint"] = _fingerprint(files, settings)
    if result and row["stamp"]:
        return {"bpe": record, "bpe_outputs": _written(result["key"], (row["stamp"],))}
    return {"bpe": record}


def _set(name: str, row: Row) -> dict[str, Row | None]:
    snapshot = _named("key samples width warnings", row["result"])
    result = {"snapshot": snapshot, "stamps": row["stamps"], "left_behind": row["left_behind"]}
    record = {**row, "result": result if snapshot else None}
    if row["rejection"]:
        record["fingerprint"] = None  # a later release reads more kinds of file, so it tries again
    elif row["fingerprint"]:
        settings, stamps = row["fingerprint"]
        files = f"{name}_tokenize.txt", f"cal_{name}_q.npz", f"cal_{name}_d.npz"
        record["fingerprint"] = _fingerprint(tuple(zip(files, stamps, strict=True)), settings)
    return {"sets": record}


_CONVERTERS: dict[str, Callable[[str, Row], dict[str, Row | None]]] = {
    "objects": lambda _, row: {"objects": row},
    "shards": _shard,
    "corpus": lambda _, row: {"corpus": {"result": row, "built": row["built"]}},
    "val": _val,
    "bpe": _bpe,
    "sets": _set,
}

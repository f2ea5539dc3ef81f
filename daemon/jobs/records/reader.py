"""The records of a file of any kind, and the checks of the texts in them."""

from collections.abc import Collection, Generator, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from shardfeed.daemon.jobs.records import limits
from shardfeed.daemon.jobs.records.lines import Advance, read_lines, read_whole
from shardfeed.daemon.jobs.records.names import JSON_LINES, PLAIN_TEXT, type_of
from shardfeed.daemon.jobs.records.tables import open_table
from shardfeed.daemon.problems import InputError
from shardfeed.protocol.text import listed


class Columns(NamedTuple):
    """The columns that may hold something. A record needs at least one of them."""

    names: Sequence[str]
    key: str
    """The key of the configuration that names another."""
    hint: str = ""

    def missing_error(self, path: Path, present: Collection[str], place: str = "") -> InputError:
        *others, last = map(repr, self.names)
        wanted = f"{', '.join(others)} or {last}" if others else last
        has = f"its columns are {listed([repr(name[:80]) for name in present], 30)}"
        cause = f"it has no column {wanted}: {has if present else 'it has none at all'}"
        remedy = f"Set {self.key} to the right one, or rename that"
        return InputError(path, cause, f"{remedy}. {self.hint}" if self.hint else remedy, place)


class Records(NamedTuple):
    """Some consecutive records of a file."""

    path: Path
    records: list[dict[str, Any]]
    numbers: Sequence[int]
    place_format: str

    def place(self, index: int) -> str:
        return self.place_format.format(self.numbers[index])

    def error(self, index: int, cause: str, remedy: str) -> InputError:
        return InputError(self.path, cause, remedy, self.place(index))

    def first_value(self, index: int, columns: Columns) -> tuple[str, Any]:
        """Return the name and the value of the first of the columns that is not null, if any is."""
        record = self.records[index]
        for name in columns.names:
            if (value := record.get(name)) is not None:
                return name, value
        if record.keys().isdisjoint(columns.names):
            raise columns.missing_error(self.path, record, self.place(index))
        return "", None

    def checked_text(self, index: int, column: str, value: object) -> str:
        """Return the value, if it is a text that can be tokenized."""
        if not isinstance(value, str):
            cause = f"its {column!r} is {value!r:.60}, which is not a string"
            raise self.error(index, cause, "Write each text as a string, or name another column")
        if len(value) > limits.MAX_RECORD_CHARACTERS:
            raise limits.record_too_long(self.path, self.place(index))
        try:
            if not value.isascii():
                value.encode()
        except UnicodeEncodeError as failure:
            line = value.count("\n", 0, failure.start) + 1
            raise InputError(
                self.path,
                "its text is not valid UTF-8, or has half of a surrogate pair",
                "Save the file as UTF-8, or remove that character",
                self.place(index) or f"line {line:,}",
            ) from None
        return value


def row_place(number: int) -> str:
    return f"row {number:,} (from 0)"


def read_records(
    path: Path, columns: Columns, advance: Advance, also: Iterable[str] = ()
) -> Generator[Records, None, None]:
    """Yield the file's records, a few megabytes at a time. A table's have only `columns` and `also`.

    A plain text file is one record, with its text in the last of the columns.
    """
    file_type = type_of(path.name)
    assert file_type is not None
    if file_type.kind == PLAIN_TEXT:
        text = read_whole(path, file_type.compression, advance)
        yield Records(path, [{columns.names[-1]: text}], [0], "")
    elif file_type.kind == JSON_LINES:
        for numbers, records in read_lines(path, file_type.compression, advance):
            yield Records(path, records, numbers, "line {:,}")
    else:
        with open_table(path, file_type.kind) as table:
            present, first = table.schema.names, 0
            if not any(name in present for name in columns.names):
                raise columns.missing_error(path, present)
            wanted = [name for name in dict.fromkeys([*columns.names, *also]) if name in present]
            for piece in table.read(wanted, advance):
                rows = range(first, first := first + len(piece))
                yield Records(path, _as_dicts(path, piece, rows), rows, "row {:,} (from 0)")


def _as_dicts(path: Path, piece: Any, rows: range) -> list[dict[str, Any]]:
    try:
        return list(piece.to_pylist())
    except UnicodeDecodeError:
        if len(piece) > 1:  # reading each row by itself finds the one at fault
            for at in range(len(piece)):
                _as_dicts(path, piece.slice(at, 1), rows[at:])
        cause, remedy = "its text is not valid UTF-8", "Write the table again from decoded text"
        raise InputError(path, cause, remedy, row_place(rows[0])) from None

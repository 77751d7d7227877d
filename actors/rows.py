"""Reads rows from a spreadsheet's CSV, JSON Lines or a JSON list. Ambiguous files are refused."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

import msgspec

from callboard.actors.text_files import ENCODING_FLAG, MIB, BadFileError, read_input
from callboard.contracts.base import Json
from callboard.contracts.errors import CallboardError
from callboard.contracts.large import check_parsed_size
from callboard.contracts.values import MAX_VALUE_DEPTH, plain, well_formed_json

MAX_FILE_MIB = 256
MAX_LINES = 2_000_000
"""Above 1,048,576, since a spreadsheet may save all of its rows, even the empty ones."""
MAX_LINE_CHARACTERS = 16 * MIB
MAX_COLUMNS = 16_384
LINES_SUFFIXES = (".jsonl", ".ndjson", ".json")

_WORKBOOK_SUFFIXES = (".xlsx", ".xls", ".ods", ".numbers")
_TOTAL = re.compile(r"(grand |sub)?(totals?|sum):?", re.IGNORECASE)
_SEPARATORS = {",": "commas", ";": "semicolons", "\t": "tabs", "|": "bars"}
_ONE_LIST = "This is one JSON list. Put each item on a line of its own, or name the file .json."
_TOO_LONG = "is over the limit of 16 MiB. Put its text in a file, and let a tool read that."


class Row(NamedTuple):
    line: int
    value: Json


class _OverLimitError(BadFileError):
    """A size limit was passed, so trying another separator would not help."""


def read_rows(path: Path, encoding: str | None = None) -> list[Row]:
    """Read the file. A CSV row becomes an object of text cells. Errors give the line and cause."""
    try:
        return _read(path, encoding, ENCODING_FLAG)
    except BadFileError as error:
        raise CallboardError("bad_batch", error.about(path)) from None


def read_objects(path: Path, encoding: str | None, setting: str) -> list[Row]:
    """Read rows that each have named fields, with no space around a cell. Raises BadFileError.

    `setting` is how the user names an encoding.
    """
    rows = _read(path, encoding, setting)
    if path.suffix.lower() not in LINES_SUFFIXES:
        return [Row(line, {k: cell.strip() for k, cell in row.items()}) for line, row in rows]
    for line, value in rows:
        if not isinstance(value, dict):
            raise BadFileError(line, 'Each row must be an object, such as {"text": "Hello"}.')
    return rows


def _read(path: Path, encoding: str | None, setting: str) -> list[Row]:
    suffix = path.suffix.lower()
    if suffix in _WORKBOOK_SUFFIXES:
        raise BadFileError(None, "This is a workbook. Save the sheet as CSV UTF-8.")
    lines = _lines(read_input(path, MAX_FILE_MIB, encoding, setting), setting)
    if suffix == ".json" and (items := _json_list(lines)) is not None:
        rows = items
    else:
        rows = _json_lines(lines) if suffix in LINES_SUFFIXES else _table(lines)
    if not rows:
        raise BadFileError(None, "This file has no rows of data. Add one.")
    return rows


def _lines(text: str, setting: str) -> list[str]:
    if text.count("\n") > MAX_LINES:
        raise BadFileError(None, f"This file is over the limit of {MAX_LINES:,} lines. Split it.")
    lines = text.split("\n")
    for number, line in enumerate(lines, 1):
        if len(line) > MAX_LINE_CHARACTERS:
            raise BadFileError(number, f"This line {_TOO_LONG}")
        if "\0" in line:
            cause = f"There is a NUL character here. Remove it, or give {setting} utf-16-le."
            raise BadFileError(number, cause)
    return lines


def _json_list(lines: list[str]) -> list[Row] | None:
    """Return the items of a file that is one list, as pandas and PowerShell write it."""
    if not (first := next(filter(str.strip, lines), "").strip()).startswith("["):
        return None
    data = "\n".join(lines).encode()
    try:
        check_parsed_size(data, "The list")
        items = msgspec.json.decode(data, type=list[msgspec.Raw])
    except (CallboardError, msgspec.DecodeError, RecursionError) as error:
        if first.endswith("]"):
            return None  # It may be JSON Lines whose rows are lists. If not, that reading says why.
        at = re.search(r" \(byte (\d+)\)$", cause := str(error))
        line = data.count(b"\n", 0, int(at[1])) + 1 if at else 1
        cause = cause[: at.start()] if at else cause.rstrip(".")
        raise BadFileError(line, f"{cause}. Mend the list, or use JSON Lines.") from None
    rows, line, start, end = [], 1, 0, data.index(b"[") + 1
    for item in map(bytes, items):
        before, start = start, data.index(item, end)
        line, end = line + data.count(b"\n", before, start), start + len(item)
        rows.append(Row(line, _json_value(line, item.decode())))
    return rows


def _json_lines(lines: list[str]) -> list[Row]:
    rows = [Row(n, _json_value(n, line)) for n, line in enumerate(lines, 1) if line.strip()]
    if len(rows) == 1 and isinstance(rows[0].value, list):
        raise BadFileError(1, _ONE_LIST)
    return rows


def _json_value(number: int, line: str) -> Json:
    try:
        check_parsed_size(line.encode(), "The row")
        return plain(msgspec.json.decode(well_formed_json(line.encode())), "The row")
    except CallboardError as error:
        cause = error.message
    except RecursionError:
        cause = f"The row is nested more than {MAX_VALUE_DEPTH} levels deep. Flatten it."
    except msgspec.DecodeError as error:
        fault = "This value goes on over several lines" if line.strip() in "[{" else error
        cause = f"{fault}. Put one whole JSON value on each line: no comment, code fence or NaN."
    raise BadFileError(number, cause)


def _table(lines: list[str]) -> list[Row]:
    if re.fullmatch(r"#TYPE \S+", lines[0]):  # Windows PowerShell's Export-Csv begins with this.
        lines = ["", *lines[1:]]
    # A spreadsheet that saves the hint again may quote it, and pad it as it does any short row.
    if hint := re.fullmatch(r'(?i)("?)sep=([^"\s]|\t)\1[ ,;\t]*', lines[0]):
        return _rows(_records(["", *lines[1:]], hint[2]))
    header = next((line for line in lines if line.strip(' ,;\t|"')), "")
    if header.lstrip().startswith("{"):
        raise BadFileError(1, "This looks like JSON. If it is JSON Lines, name the file .jsonl.")
    if re.match(r"```|# \w+", header):
        raise BadFileError(1, "This is a comment or a code fence. Start with the columns' names.")
    unquoted = re.sub(r'"[^"]*"', "", header)
    separators = sorted(filter(unquoted.count, _SEPARATORS), key=unquoted.count, reverse=True)
    if not separators:
        return _single_column(lines)
    readings = _try_each(separators, lambda separator: _rows(_records(lines, separator)))
    if len(readings) > 1:
        ways = " and with ".join(_SEPARATORS[separator] for separator in readings)
        raise BadFileError(1, f"This can be read with {ways}. Say which in a first line: sep=;")
    return next(iter(readings.values()))


def _single_column(lines: list[str]) -> list[Row]:
    """Read a one-column file.

    A spreadsheet quotes only its own separator, so cells may hold others.
    """
    readings = _try_each(",;\t", lambda separator: _records(lines, separator))
    for separator, records in readings.items():
        _refuse_title(records, lines, separator)
    whole = (rows for rows in readings.values() if all(len(row.value) == 1 for row in rows))
    return _rows(next(whole, next(iter(readings.values()))))


def _try_each(separators: Iterable[str], read: Callable[[str], list[Row]]) -> dict[str, list[Row]]:
    """Return what each separator that works gives. If none works, raise the first one's error."""
    readings, faults = {}, []
    for separator in separators:
        try:
            readings[separator] = read(separator)
        except _OverLimitError:
            raise
        except BadFileError as fault:
            faults.append(fault)
    if not readings:
        raise faults[0]
    return readings


def _refuse_title(records: list[Row], lines: list[str], separator: str) -> None:
    if len(records) < 3:
        return
    first, second, third = (record.line for record in records[:3])
    if not lines[first].strip(' "') and third == second + 1:
        raise BadFileError(first, "This looks like a title. Remove it, or the empty line below it.")
    # Under a title, a table has a header and rows that are all as wide as each other.
    widths = {len(record.value) for record in records[min(4, len(records) - 2) :]}
    if len(widths) == 1 and widths != {1}:
        raise BadFileError(
            first,
            f"This line has one column, but those below have {_SEPARATORS[separator]}. "
            "If it is a title, remove it. If there is one column, put its cells in quotes.",
        )


def _records(lines: list[str], separator: str) -> list[Row]:
    """Return each line's cells, skipping lines whose cells are all empty."""
    csv.field_size_limit(MAX_LINE_CHARACTERS)
    ended = (f"{line}\n" for line in lines)
    reader = csv.reader(ended, delimiter=separator, strict=True, skipinitialspace=True)
    records, line = [], 1
    try:
        for cells in reader:
            if len(cells) > MAX_COLUMNS:
                cause = f"This row is over the limit of {MAX_COLUMNS:,} columns."
                raise _OverLimitError(line, f"{cause} If it is one cell, put it in quotes.")
            if any(map(str.strip, cells)):
                records.append(Row(line, cells))
            line = reader.line_num + 1
    except csv.Error as error:
        if "field limit" in str(error):
            cause = f"A quote here is never closed, or else a cell {_TOO_LONG}"
            raise _OverLimitError(line, cause) from None
        cure = 'Close each quote, and write a quote inside one as "".'
        raise BadFileError(line, f"The quotes do not match up ({error}). {cure}") from None
    return records


def _rows(records: list[Row]) -> list[Row]:
    if not records:
        return []
    header, *body = records
    names = [name.strip() for name in header.value]
    while not names[-1]:
        names.pop()
    if twice := [name for name, count in Counter(names).items() if name and count > 1]:
        raise BadFileError(header.line, f"Two columns are named {twice[0][:40]!r}. Rename one.")
    if (
        body
        and len(names) > 1
        and _TOTAL.fullmatch(next(filter(str.strip, body[-1].value)).strip())
    ):
        cure = "Remove it; or, if it is a real row, move it up."
        raise BadFileError(body[-1].line, f"This looks like a row of totals. {cure}")
    return [Row(line, _named(line, cells, Row(header.line, names))) for line, cells in body]


def _named(line: int, cells: list[str], header: Row) -> dict[str, str]:
    names = header.value
    if [cell.strip() for cell in cells[: len(names)]] == names:
        raise BadFileError(line, "The header is repeated here. Remove this line.")
    if len(cells) < len(names):
        cure = "Give every row every column, and remove any notes or totals."
        raise BadFileError(line, f"This row has {len(cells)} of the {len(names)} columns. {cure}")
    for index, cell in enumerate(cells):
        if cell.strip() and not (index < len(names) and names[index]):
            raise BadFileError(
                line,
                f"Column {index + 1} has {cell[:40]!r}, but no name on line {header.line}. "
                "Name it, remove any title above the header, or quote the cell that was split.",
            )
    return {name: cell for name, cell in zip(names, cells, strict=False) if name}

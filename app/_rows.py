"""Reads a batch: CSV as spreadsheets save it, or JSON Lines. What is ambiguous is refused."""

import csv
import io
import re
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import msgspec

from callboard.contracts.base import Json
from callboard.contracts.errors import CallboardError
from callboard.contracts.values import MAX_VALUE_BYTES, plain

MAX_FILE_BYTES = 256 * 2**20
MAX_ROWS = 1_000_000
_TOTAL = re.compile(r"\s*(grand |sub)?(totals?|sum):?\s*", re.IGNORECASE)
_SEPARATORS = {",": "commas", ";": "semicolons", "\t": "tabs", "|": "bars"}


class Row(NamedTuple):
    line: int
    value: Json


class _BadRowsError(Exception):
    def __init__(self, line: int, cause: str) -> None:
        self.line, self.cause = line, cause


def read_rows(path: Path) -> list[Row]:
    """A CSV row is an object of its columns' text. Raises with the line and the cause."""
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise CallboardError("too_large", f"{path} is over the limit of 256 MiB. Split it.")
        suffix = path.suffix.lower()
        if suffix in (".xlsx", ".xls", ".ods", ".numbers"):
            raise _BadRowsError(1, "This is a workbook. Save the sheet as CSV UTF-8.")
        text = path.read_text(encoding="utf-8-sig")
        if text.count("\n") > MAX_ROWS * 10:
            raise _BadRowsError(1, f"A batch may have {MAX_ROWS:,} rows. Split it.")
        rows = _json_lines(text) if suffix in (".jsonl", ".ndjson", ".json") else _table(text)
        if not 0 < len(rows) <= MAX_ROWS:
            raise _BadRowsError(
                1, f"A batch has 1 to {MAX_ROWS:,} rows, and this has {len(rows):,}."
            )
    except OSError as error:
        raise CallboardError("bad_batch", f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        message = f"{path}:{line}: This is not UTF-8 text. Save it as UTF-8 (in Excel, CSV UTF-8)."
        raise CallboardError("bad_batch", message) from None
    except _BadRowsError as error:
        raise CallboardError("bad_batch", f"{path}:{error.line}: {error.cause}") from None
    return rows


def _json_lines(text: str) -> list[Row]:
    rows = []
    for number, line in enumerate(text.split("\n"), 1):
        if not line.strip():
            continue
        try:
            rows.append(Row(number, plain(msgspec.json.decode(line), "The row")))
        except (msgspec.DecodeError, RecursionError, CallboardError) as error:
            cause = "This starts one JSON list" if line.strip() == "[" else error
            cure = "Put one whole JSON value on each line, and nothing else."
            raise _BadRowsError(number, f"{cause}. {cure}") from None
    if len(rows) == 1 and isinstance(rows[0].value, list):
        raise _BadRowsError(1, "This is one JSON list. Put each item on a line of its own.")
    return rows


def _table(text: str) -> list[Row]:
    if "\0" in text:
        raise _BadRowsError(1, "This is not UTF-8 text. Save it as UTF-8 (in Excel, CSV UTF-8).")
    if hint := re.match(r"sep=(.)\n", text):
        return _rows(_records(text[hint.end() - 1 :], hint[1]))
    header = next((line for line in text.split("\n", 1000) if line.strip(' ,;\t|"')), "")
    if header.lstrip().startswith("{"):
        raise _BadRowsError(1, "This looks like JSON. If it is JSON Lines, name the file .jsonl.")
    if re.match(r"```|# \w+", header):
        raise _BadRowsError(1, "This is a comment or a code fence. Start with the columns' names.")
    unquoted = re.sub(r'"[^"]*"', "", header)
    candidates = [separator for separator in _SEPARATORS if separator in unquoted]
    if not candidates:
        return _single_column(text)
    readings, faults = {}, []
    for separator in sorted(candidates, key=unquoted.count, reverse=True):
        try:
            readings[separator] = _rows(_records(text, separator))
        except _BadRowsError as fault:
            faults.append(fault)
    if len(readings) > 1:
        ways = " and with ".join(_SEPARATORS[separator] for separator in readings)
        raise _BadRowsError(1, f"This can be read with {ways}. Say which in a first line: sep=;")
    if not readings:
        raise faults[0]
    return next(iter(readings.values()))


def _single_column(text: str) -> list[Row]:
    """A spreadsheet quotes only its own separator, so the others may stand bare in the cells."""
    if re.match(r"\s*[^\n]+\n\s*\n\S[^\n]*\n\S", text):
        raise _BadRowsError(1, "This looks like a title. Remove it, or the empty line below it.")
    readings = {}
    for separator in ",;\t":
        try:
            readings[separator] = _records(text, separator)
        except _BadRowsError:
            if separator == "\t" and not readings:
                raise
    for separator, records in readings.items():
        widths = [len(record.value) for record in records[1:]]
        # Under a title, a table has a header and rows that are all as wide as each other.
        if len(widths) > 1 and widths[-1] > 1 and len(set(widths[-max(2, len(widths) - 3) :])) == 1:
            raise _BadRowsError(
                records[0].line,
                f"This line has one column, but those below have {_SEPARATORS[separator]}. "
                "If it is a title, remove it. If there is one column, put its cells in quotes.",
            )
    whole = [records for records in readings.values() if all(len(r.value) == 1 for r in records)]
    return _rows(whole[0] if whole else next(iter(readings.values())))


def _records(text: str, separator: str) -> list[Row]:
    """Each line's cells, leaving out lines that have nothing in any."""
    csv.field_size_limit(MAX_VALUE_BYTES)
    reader = csv.reader(io.StringIO(text), delimiter=separator, strict=True, skipinitialspace=True)
    records, line = [], 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                records.append(Row(line, cells))
            line = reader.line_num + 1
    except csv.Error as error:
        cure = 'Close each quote, and write a quote inside one as "".'
        raise _BadRowsError(line, f"The quotes do not match up ({error}). {cure}") from None
    return records


def _rows(records: list[Row]) -> list[Row]:
    if not records:
        return []
    header, *body = records
    names = [name.strip() for name in header.value]
    if twice := [name for name, count in Counter(names).items() if name and count > 1]:
        raise _BadRowsError(header.line, f"Two columns are named {twice[0]!r}. Rename one.")
    named = max(index for index, name in enumerate(names) if name) + 1
    if body and named > 1 and _TOTAL.fullmatch(next(c for c in body[-1].value if c.strip())):
        cure = "Remove it; or, if it is a real row, move it up."
        raise _BadRowsError(body[-1].line, f"This looks like a row of totals. {cure}")
    rows = []
    for line, cells in body:
        if [cell.strip() for cell in cells] == names:
            raise _BadRowsError(line, "The header is repeated here. Remove this line.")
        if len(cells) < named:
            cure = "Give every row every column, and remove any notes or totals."
            raise _BadRowsError(line, f"This row has {len(cells)} of the {named} columns. {cure}")
        for index, cell in enumerate(cells):
            if cell.strip() and not (index < named and names[index]):
                raise _BadRowsError(
                    line,
                    f"Column {index + 1} has {cell[:40]!r}, but no name on line {header.line}. "
                    "Name it, remove any title above the header, or quote the cell that was split.",
                )
        rows.append(
            Row(line, {name: cell for name, cell in zip(names, cells, strict=False) if name})
        )
    return rows

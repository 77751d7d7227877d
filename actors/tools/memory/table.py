"""Turns a file of rows into passages, and finds the rows that passages came from.

Only a row's text is stored and embedded. Its other fields are read from the file at each start,
so correcting one embeds nothing.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

from callboard.actors.rows import read_objects
from callboard.actors.text_files import BadFileError
from callboard.actors.tools.memory.notes import PASSAGE_CHARACTERS, Passage, split
from callboard.contracts.base import Json
from callboard.contracts.errors import CallboardError
from callboard.contracts.values import suggestion

DEFAULT_COLUMN = "text"
MAX_ROWS = 100_000
MAX_ROW_CHARACTERS = 20_000
Match: TypeAlias = tuple[Passage, float]


@dataclass(frozen=True, eq=False)
class Entry:
    """One row. Two rows with the same text are still two entries."""

    passages: list[Passage]
    fields: dict[str, Json]


class Table:
    def __init__(self, entries: Iterable[Entry]) -> None:
        self._entries: dict[Passage, list[Entry]] = {}
        self.most_passages = 1
        """How many of a search's matches can belong to one row."""
        for entry in entries:
            self.most_passages = max(self.most_passages, len(entry.passages))
            for passage in entry.passages:
                self._entries.setdefault(passage, []).append(entry)
        self._sources = {passage.source for passage in self._entries}

    @property
    def passages(self) -> list[Passage]:
        return list(self._entries)

    def results(self, matches: Iterable[Match]) -> Iterator[dict[str, Json]]:
        """Yield what `recall` returns. A row appears once, with its best passage."""
        seen: set[Entry] = set()
        for passage, score in matches:
            result = {"text": passage.text, "source": passage.source, "score": round(score, 3)}
            if passage.source not in self._sources:
                yield result
            # A process with another version of the file may have stored rows that ours lacks.
            for entry in self._entries.get(passage, ()):
                if entry not in seen:
                    seen.add(entry)
                    yield result | {"fields": entry.fields}


def read_entries(base: Path, file: str, column: str, encoding: str | None) -> list[Entry]:
    """Read every row, or raise. A skipped row would be deleted from the collection."""
    path, source = base / file, Path(file).as_posix()
    try:
        rows = read_objects(path, encoding, "the tool's `encoding`")
        if len(rows) > MAX_ROWS:
            raise BadFileError(None, f"This file is over the limit of {MAX_ROWS:,} rows.")
        return [_entry(row.value, row.line, column, source) for row in rows]
    except BadFileError as error:
        raise CallboardError("bad_rows", error.about(path)) from None


def _entry(row: dict[str, Json], line: int, column: str, source: str) -> Entry:
    key = column if column in row else next((k for k in row if k.lower() == column.lower()), None)
    if key is None:
        cure = "Name the one to search with the tool's `column`."
        raise BadFileError(line, f"There is no column '{column}'. {suggestion(column, row)} {cure}")
    text = row[key]
    if not isinstance(text, str) or not text.strip() or "\0" in text:
        raise BadFileError(line, f"'{key}' must be text, and not blank. Mend or remove the row.")
    if len(text) > MAX_ROW_CHARACTERS:
        limit = f"the limit of {MAX_ROW_CHARACTERS:,} characters"
        raise BadFileError(line, f"'{key}' is over {limit}. Shorten it, or make it a note.")
    pieces = [text] if len(text) <= PASSAGE_CHARACTERS else split(text)
    fields = {name: value for name, value in row.items() if name != key}
    return Entry([Passage(piece, source) for piece in pieces], fields)

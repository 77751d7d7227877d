"""Turns text, and folders of notes, into passages that are short enough to embed whole."""

import os
import re
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from callboard.contracts.errors import CallboardError
from callboard.contracts.values import digest

PASSAGE_CHARACTERS = 800
MAX_NOTE_BYTES = 16 * 2**20
_SUFFIXES = {".md", ".markdown", ".txt"}
_HEADING = re.compile(r"#{1,6} .{1,150}$", re.MULTILINE)


@dataclass(frozen=True)
class Passage:
    text: str
    source: str | None = None
    """The path of a note or of a file of rows. None for what an agent wrote."""

    @property
    def id(self) -> str:
        return digest(self.source, self.text)


def split(text: str) -> list[str]:
    """Split into passages, between paragraphs if possible. Each repeats its section's heading."""
    passages: list[str] = []
    heading, parts = "", list[str]()
    for paragraph in re.split(r"\n\s*\n|\n(?=#{1,6} )", text):
        paragraph = paragraph.strip()
        if found := _HEADING.match(paragraph):
            if parts and parts[-1] != heading:
                passages.append("\n\n".join(parts))
                parts = []
            heading, paragraph = found[0], paragraph[found.end() :].strip()
            if _length([*parts, heading]) > PASSAGE_CHARACTERS:
                passages.append("\n\n".join(parts))
                parts = []
            parts.append(heading)
        width = PASSAGE_CHARACTERS - _length([heading, ""])
        for piece in textwrap.wrap(paragraph, width, expand_tabs=False, replace_whitespace=False):
            if _length([*parts, piece]) > PASSAGE_CHARACTERS:
                passages.append("\n\n".join(parts))
                parts = [heading] if heading else []
            parts.append(piece)
    return [*passages, "\n\n".join(parts)] if parts else passages


def _length(parts: list[str]) -> int:
    return len("\n\n".join(parts))


def read_notes(base: Path, folder: str) -> list[Passage]:
    """Read every note, or raise. A skipped note would be deleted from the collection."""
    root = base / folder
    if not root.is_dir():
        raise _bad(f"There is no folder of notes at {root}. It is relative to the team file.")
    try:
        return [
            Passage(text, (Path(folder) / path.relative_to(root)).as_posix())
            for path in _files(root)
            for text in split(_text_of(path, root))
        ]
    except OSError as error:
        raise _bad(f"{error.filename} cannot be read: {error.strerror}.") from None


def _files(root: Path) -> Iterator[Path]:
    def fail(error: OSError) -> None:
        raise error

    for folder, folders, names in os.walk(root, onerror=fail):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        for name in sorted(names):
            if not name.startswith(".") and Path(name).suffix.lower() in _SUFFIXES:
                yield Path(folder, name)


def _text_of(path: Path, root: Path) -> str:
    if path.stat().st_size > MAX_NOTE_BYTES:
        raise _bad(f"{path} is over 16 MiB, the limit for a note. Split it.")
    if not path.resolve().is_relative_to(root.resolve()):
        raise _bad(f"{path} is a link that leads out of the folder of notes. Copy the file in.")
    not_text = _bad(f"{path} is not UTF-8 text. Save it as UTF-8, or move it out of the notes.")
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise not_text from None
    if "\0" in text:
        raise not_text
    return text


def _bad(message: str) -> CallboardError:
    return CallboardError("bad_notes", message)

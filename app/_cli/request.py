"""What `run` and `submit` are told about a task."""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
from cyclopts import Parameter

from callboard._tasks.submissions import Submission
from callboard._text import MIB, BadFileError, TooLargeError, read_utf8, read_utf8_stream
from callboard.contracts.errors import CallboardError
from callboard.contracts.values import MAX_VALUE_BYTES


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class TaskOptions:
    input_file: Path | None = None
    """Read the input from this file: parsed if it ends in .json, and otherwise as text."""
    flow: str = "main"
    """The flow to run."""
    id: str | None = None
    """The task's id. A known id carries on with that task, and never starts it twice."""
    session: str | None = None
    """Tasks that share a session run in order."""
    metadata: str | None = None
    """A JSON object for tools and function agents. No model sees it."""

    def read(self, text: str | None) -> Submission:
        return self.request(_input(text, self.input_file), self.id)

    def request(self, input: Any, id: str | None) -> Submission:
        metadata = None if self.metadata is None else parse_json(self.metadata, "--metadata")
        if not isinstance(metadata, dict | None):
            raise CallboardError("usage", '--metadata is a JSON object, such as {"user": 17}.')
        return Submission(input, id, self.flow, self.session, metadata)


NO_OPTIONS = TaskOptions()


def parse_json(text: str, what: str) -> Any:
    if not text.strip():
        raise CallboardError("not_json", f"{what} is empty. Give it a JSON value.")
    try:
        return msgspec.json.decode(text)
    except RecursionError:
        raise CallboardError("too_deep", f"{what} is nested too deeply. Flatten it.") from None
    except (msgspec.DecodeError, UnicodeError) as error:
        cause = str(error).removeprefix("JSON is malformed: ")
        unquoted = "invalid character" in cause or "keys must be strings" in cause
        cure = 'In JSON, text takes "double quotes".' if unquoted else "Correct it."
        raise CallboardError("not_json", f"{what} is not JSON: {cause}. {cure}") from None


def _input(text: str | None, file: Path | None) -> Any:
    if (text is None) == (file is None):
        raise CallboardError(
            "usage", "Give one input: text in quotes, - for standard input, or --input-file FILE."
        )
    if file is None:
        return _read(None) if text == "-" else text
    return parse_json(_read(file), str(file)) if file.suffix.lower() == ".json" else _read(file)


def _read(file: Path | None) -> str:
    what, limit = file or "Standard input", MAX_VALUE_BYTES // MIB
    try:
        return read_utf8(file, limit) if file else read_utf8_stream(sys.stdin.buffer, limit)
    except TooLargeError:
        cure = "Pass a file's name, and let a tool read it."
        message = f"{what} is over the limit of {limit} MiB. {cure}"
        raise CallboardError("too_large", message) from None
    except BadFileError as error:
        raise CallboardError("bad_input", error.about(what)) from None
